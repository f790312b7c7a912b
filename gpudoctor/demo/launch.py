"""Start a scenario as a real job, and leave nothing behind."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from gpudoctor.demo.scenarios import Scenario
from gpudoctor.model.errors import UserError
from gpudoctor.probes.bundle import own_bundle
from gpudoctor.readers.text.decoding import decode

_SECONDS_TO_START = 240
_SECONDS_TO_END = 5
_PYTHON = "python3" if own_bundle() else sys.executable  # The bundle's own cannot run a job.
_FIND_TORCH = "import importlib.util, sys; sys.exit(importlib.util.find_spec('torch') is None)"


@contextlib.contextmanager
def running(scenario: Scenario) -> Iterator[int]:
    """Yield the launcher's pid once every rank has reached the point of the scenario."""
    if not _has_torch():
        raise UserError(
            "the demo runs a real torch job, and torch is not installed",
            f"run `{_PYTHON} -m pip install torch`",
        )
    if scenario.needs_gpu and not os.path.exists("/dev/nvidiactl"):
        raise UserError(f"{scenario.name} needs an NVIDIA GPU", "pick another from `gpudoctor demo --list`")
    with tempfile.TemporaryDirectory(prefix="demo-") as folder:
        # Inside site-packages the program would count as library code.
        script = shutil.copy(scenario.program, Path(folder, "train.py"))
        if own_bundle():  # The program imports its helpers from us, and that Python has no gpudoctor.
            Path(folder, "gpudoctor").symlink_to(scenario.program.parents[2])
        launcher = torchrun(scenario.ranks) if scenario.torchrun else [_PYTHON]
        with job([*launcher, str(script)], Path(folder), scenario.ranks + scenario.helpers) as pid:
            yield pid


def _has_torch() -> bool:
    return bool(shutil.which(_PYTHON)) and subprocess.run([_PYTHON, "-c", _FIND_TORCH]).returncode == 0


def torchrun(ranks: int) -> list[str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return [
        _PYTHON,
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        f"--master-port={port}",
    ]


@contextlib.contextmanager
def job(command: Sequence[str], folder: Path, ready_files: int) -> Iterator[int]:
    """Run `command` in `folder`, and yield its pid once that holds so many files named `ready-*`."""
    variables = {"TMPDIR": str(folder), "GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
    with open(folder / "job.log", "wb") as log:
        launcher = subprocess.Popen(
            command,
            cwd=folder,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        give_up = time.monotonic() + _SECONDS_TO_START
        while len(list(folder.glob("ready-*"))) < ready_files:
            if launcher.poll() is not None or time.monotonic() > give_up:
                lines = decode((folder / "job.log").read_bytes()).splitlines()
                error = next((line for line in lines if "Error" in line), "it printed no error")
                raise UserError(
                    f"the job did not start ({error.strip()})", "check that torch works with gloo here"
                )
            time.sleep(0.05)
        yield launcher.pid
    finally:
        _end(launcher)


def _end(launcher: subprocess.Popen[bytes]) -> None:
    """Each rank has a session of its own, so signalling the launcher's group would not reach them."""
    family: set[psutil.Process] = set()
    with contextlib.suppress(psutil.NoSuchProcess):
        top = psutil.Process(launcher.pid)
        # Stop them first, so that none starts a child after we have made the list.
        while launcher.returncode is None and (found := {top, *top.children(recursive=True)} - family):
            family |= found
            for process in found:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.suspend()
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):  # A process can outlast SIGKILL inside the driver.
        launcher.wait(_SECONDS_TO_END)
    give_up = time.monotonic() + _SECONDS_TO_END
    while any(map(_lives, family)) and time.monotonic() < give_up:
        time.sleep(0.01)


def _lives(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
