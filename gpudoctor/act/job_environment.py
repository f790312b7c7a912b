"""The environment that arms one attempt for diagnosis. What the user has set always stands."""

import contextlib
import os
import time

from gpudoctor import injob
from gpudoctor.injob import arming
from gpudoctor.injob.attempts import ATTEMPT, MONITORED
from gpudoctor.injob.kernel import start_ticks
from gpudoctor.probes.deadline import NoAnswer, in_child

_BOOT = os.path.join(os.path.dirname(injob.__file__), "boot")
_SECONDS_TO_DUMP = 15.0
_SECONDS_TO_SETTLE = 0.3


def armed_environment(
    number: int, folder: str | None, scratch: str | None, guard_forks: bool
) -> dict[str, str]:
    variables = _environment_at_start()
    for name in (MONITORED, arming.CRASH_FOLDER, arming.TRIGGER_FOLDER):
        variables.pop(name, None)
    variables[ATTEMPT] = str(number)
    variables[arming.SUPERVISOR] = supervisor_mark()
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [_BOOT, variables.get("PYTHONPATH")]))
    if guard_forks:
        variables[arming.GUARD_FORKS] = "1"

    recorder = {"TORCH_FR_BUFFER_SIZE": "2000", "TORCH_NCCL_DUMP_ON_TIMEOUT": "1"}
    if folder:
        variables[arming.CRASH_FOLDER] = f"{folder}/stacks"
        recorder["TORCH_FR_DUMP_TEMP_FILE"] = f"{folder}/recorder/rank_"
    for name, value in recorder.items():
        if arming.OLD_NAMES.get(name, name) not in variables:
            variables.setdefault(name, value)
    if scratch and folder and variables.get("TORCH_FR_DUMP_TEMP_FILE", "").startswith(folder):
        variables[arming.TRIGGER_FOLDER] = scratch
    return variables


def supervisor_mark() -> str:
    """Every process of our attempts carries this in its environment, on whichever node it runs."""
    return f"{os.getpid()} {start_ticks()}"


def request_recorder_dumps(folder: str, scratch: str) -> None:
    """Have NCCL ranks write their flight recorders now: we end them before the watchdog would ask."""
    with contextlib.suppress(OSError, NoAnswer):
        pipes = [name for name in os.listdir(scratch) if name.endswith(".pipe")]
        if asked := [name.removesuffix(".pipe") for name in pipes if _poke(f"{scratch}/{name}")]:
            in_child(lambda: _await_files([f"{folder}/recorder/{name}" for name in asked]), _SECONDS_TO_DUMP)


def _poke(pipe: str) -> bool:
    try:
        fd = os.open(pipe, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    except OSError:  # Its rank has ended.
        return False
    with open(fd, "wb", buffering=0) as file:
        return bool(file.write(b"1\n"))


def _await_files(paths: list[str]) -> None:
    """There is no acknowledgement, so wait until all are there and have stopped growing."""
    before: list[int] = []
    while (sizes := [os.path.getsize(path) if os.path.exists(path) else 0 for path in paths]) != before or (
        0 in sizes
    ):
        before = sizes
        time.sleep(_SECONDS_TO_SETTLE)


def _environment_at_start() -> dict[str, str]:
    """Not `os.environ`: under the C locale, Python has added LC_CTYPE to that."""
    with open("/proc/self/environ", "rb") as file:
        entries = [os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0")]
    return {name: value for name, equals, value in entries if name and equals}
