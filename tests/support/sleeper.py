"""The cheapest job there is: one rank of plain Python, asleep."""

import contextlib
import subprocess
import sys

LINE = 4


@contextlib.contextmanager
def sleeper(folder, python=sys.executable):
    """Yield its pid."""
    script = folder / "sleeper.py"
    script.write_text("import time\n\nprint('ready', flush=True)\ntime.sleep(3600)\n")
    rank = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "TORCHELASTIC_RUN_ID": folder.name}
    with subprocess.Popen([python, script], stdout=subprocess.PIPE, env=rank) as job:
        try:
            job.stdout.readline()
            yield job.pid
        finally:
            job.kill()
