"""Small Python programs as real processes, in this Python and in whichever others are installed."""

import contextlib
import functools
import os
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

PROJECT = str(Path(__file__).parent.parent.parent)
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]

_MARK = "TEST_JOB"
_SECONDS_TO_END = 10


@functools.cache
def _find_python(version):
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    candidates = [*pyenv.glob(f"versions/{version}.*/bin/python"), shutil.which(f"python{version}")]
    for candidate in filter(None, candidates):
        if subprocess.run([candidate, "-c", ""], capture_output=True).returncode == 0:
            return str(candidate)
    return None


def python(version):
    return _find_python(version) or pytest.skip(f"no Python {version}")


class Jobs:
    """Starts processes in a folder, and finds all that descend from them by a variable that they inherit."""

    def __init__(self, folder):
        self.folder = folder
        self._started = []

    def script(self, source, name="job.py"):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("import os, signal, subprocess, sys, threading, time\n" + textwrap.dedent(source))
        return path

    def environment(self, **extra):
        return {**os.environ, _MARK: str(self.folder), "GPUDOCTOR_DEBUG": "1", **extra}

    def start(self, *command, env=None, **options):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        options = {**streams, "text": True, "start_new_session": True, "cwd": self.folder, **options}
        self._started.append(
            subprocess.Popen(list(map(str, command)), env=self.environment(**(env or {})), **options)
        )
        return self._started[-1]

    def run(self, *command, **options):
        child = self.start(*command, **options)
        stdout, stderr = child.communicate(timeout=240)
        return subprocess.CompletedProcess(command, child.returncode, stdout, stderr)

    def alive(self):
        return [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get(_MARK) == str(self.folder)
        ]

    def close(self):
        """Kill every process, but do not wait for ever: one can outlast SIGKILL inside a driver."""
        give_up = time.monotonic() + _SECONDS_TO_END
        while (survivors := self.alive()) and time.monotonic() < give_up:
            for process in survivors:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
                if scratch := process.info["environ"].get("GPUDOCTOR_TRIGGER_FOLDER"):
                    shutil.rmtree(scratch, ignore_errors=True)  # A killed supervisor leaves it.
        for child in self._started:
            child.kill()
            for stream in filter(None, (child.stdin, child.stdout, child.stderr)):
                stream.close()
            child.wait(_SECONDS_TO_END)


@pytest.fixture
def jobs(tmp_path):
    started = Jobs(tmp_path)
    yield started
    started.close()
