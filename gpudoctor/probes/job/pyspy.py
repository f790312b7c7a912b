"""Python stacks from py-spy."""

import functools
import os
import shutil
import sys
import sysconfig

from gpudoctor.model.stacks import Thread
from gpudoctor.probes.programs import run_program
from gpudoctor.readers.proc.procfs import text
from gpudoctor.readers.stacks.pyspy_json import read_pyspy_json

SECONDS_PER_DUMP = 5.0
SECONDS_PER_NATIVE_DUMP = 15.0
_TRIES = 3
_LASTING_FAILURES = ("Permission Denied", "executable name", "python version", "Unsupported version")


class NoStacks(Exception):
    """py-spy gave nothing; the message says why."""


class Denied(NoStacks):
    """We may not read the process's memory."""


def dump_stacks(pid: int, *, native: bool = False) -> list[Thread]:
    """Every Python thread. Only `native` pauses the process."""
    # Without --full-filenames py-spy looks at the script's folder, and hangs if that is on a dead mount.
    argv = [find_pyspy(), "dump", "--json", "--full-filenames", "--pid", str(pid)]
    argv.append("--native" if native else "--nonblocking")
    seconds = SECONDS_PER_NATIVE_DUMP if native else SECONDS_PER_DUMP
    for tries_left in reversed(range(_TRIES)):
        # A running process can tear what we read, and its locals tear most easily.
        try:
            output = run_program([*argv, "-ll"] if tries_left else argv, seconds, {"RUST_BACKTRACE": "0"})
        except OSError as error:
            raise NoStacks(f"py-spy could not be started ({error.strerror})") from error
        if output.status is None:
            raise NoStacks(f"py-spy gave no answer within {seconds:g} s")
        try:
            return read_pyspy_json(output.stdout).threads
        except ValueError:
            complaint = text(output.stderr)
        if any(failure in complaint for failure in _LASTING_FAILURES):
            break
    raise failure_from(complaint)


def failure_from(complaint: str) -> NoStacks:
    """The exception for what py-spy printed when it failed."""
    if "permission denied" in complaint.lower():
        return Denied("reading its memory is not permitted")
    return NoStacks(f"py-spy said: {complaint.strip().partition(chr(10))[0].removeprefix('Error: ')[:160]}")


@functools.cache
def find_pyspy() -> str:
    # Under sudo and pipx our own scripts are not on PATH.
    own = (os.path.dirname(sys.executable), sysconfig.get_path("scripts"), os.path.dirname(sys.argv[0]))
    unpacked = getattr(sys, "_MEIPASS", "")  # The bundle's own.
    folders = filter(os.path.isabs, (unpacked, *own, *os.get_exec_path()))
    if found := shutil.which("py-spy", path=os.pathsep.join(folders)):
        return found
    raise NoStacks("py-spy is not installed beside gpudoctor")
