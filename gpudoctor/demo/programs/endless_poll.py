"""One rank polls for a file that never comes, while a telemetry thread keeps writing."""

import os
import threading
import time

from gpudoctor.demo.programs.loop import train


def send_telemetry() -> None:
    with open(os.devnull, "w", buffering=1) as sink:
        while True:
            sink.write("alive\n")
            time.sleep(0.1)


def wait_for_manifest() -> None:
    while not os.path.exists("manifest.json"):
        time.sleep(0.5)


threading.Thread(target=send_telemetry, daemon=True).start()
train(wait_for_manifest)
