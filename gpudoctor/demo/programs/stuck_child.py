"""A rank runs a command that never ends."""

import subprocess

from gpudoctor.demo.programs.loop import train


def upload_logs() -> None:
    subprocess.run(["sh", "-c", "sleep 3600; echo done"], capture_output=True)


train(upload_logs)
