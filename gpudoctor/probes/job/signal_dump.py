"""Python stacks from faulthandler, for a process that has called `enable_stack_dumps()`.

An unhandled real-time signal kills, so one is sent only on the word of a valid marker.
"""

import contextlib
import fcntl
import os
import signal
import stat
import time
from collections.abc import Iterator

from gpudoctor.injob.stack_dumps import BASES, FOLDER_PREFIX, SIGNALS, marker_line, marker_name
from gpudoctor.model.findings import Gap
from gpudoctor.model.process import Process
from gpudoctor.model.stacks import Thread
from gpudoctor.probes.deadline import NoAnswer, in_child
from gpudoctor.probes.proc.procfs import ProcFs
from gpudoctor.readers.proc.procfs import parse_status
from gpudoctor.readers.text.decoding import decode

_SECONDS_TO_ANSWER = 2.0
_SECONDS_IN_ALL = 4.0
_LARGEST_DUMP = 1 << 24
_ENABLE = "call gpudoctor.enable_stack_dumps() in the job, or start it with `gpudoctor run`"
_USE_PY_SPY = "let py-spy read it: run as root, with CAP_SYS_PTRACE in a container"


class NoDump(Exception):
    """The process was not signalled, or did not answer."""

    def __init__(self, gap: Gap) -> None:
        super().__init__(gap)
        self.gap = gap


def dump_by_signal(proc: ProcFs, process: Process) -> list[Thread]:
    """Every Python thread of a process that `ProcFs.describe` has filled in."""
    from gpudoctor.readers.stacks.text_dumps import read_stacks  # Its many patterns would slow every start.

    try:
        dump = in_child(lambda: _ask(proc, process), _SECONDS_IN_ALL)
    except (NoAnswer, OSError) as error:
        raise _no_dump(process, f"its marker could not be read ({error})", _USE_PY_SPY) from error
    threads = [thread for member in read_stacks(decode(dump)) for thread in member.threads]
    if not threads:
        raise _no_dump(process, "its answer held no stack", _USE_PY_SPY)
    for thread in threads:  # faulthandler's numbers are pthread handles, which /proc does not know.
        thread.tid, thread.main = None, False
    if not dump.endswith(b"\n...\n"):  # The oldest thread comes last, unless there were too many.
        threads[-1].tid, threads[-1].main = process.pid, True
    return threads


def _ask(proc: ProcFs, process: Process) -> bytes:
    marker, signum = _find_marker(proc, process)
    start = os.fstat(marker).st_size
    blocking = _threads_blocking(proc, process, signum)
    _send(proc, process, signum)
    give_up = time.monotonic() + _SECONDS_TO_ANSWER
    # A dump has no last line. But the signal stays blocked in the thread that writes until it is done.
    while os.fstat(marker).st_size == start or _threads_blocking(proc, process, signum) - blocking:
        if time.monotonic() > give_up:
            why = f"it did not answer signal {signum} within {_SECONDS_TO_ANSWER:g} s"
            raise _no_dump(process, why, _USE_PY_SPY)
        time.sleep(0.002)
    return os.pread(marker, _LARGEST_DUMP, start)


def _send(proc: ProcFs, process: Process, signum: int) -> None:
    """Signal through the process's own /proc folder, which cannot come to mean another process."""
    try:
        handle = os.open(proc.path(process.pid), os.O_RDONLY | os.O_DIRECTORY)
        now = proc.process(process.pid)
        if now is None or now.start_ticks != process.start_ticks:
            raise ProcessLookupError
        if now.state in "Tt":  # The signal would wait, and arrive when nobody expects it.
            raise _no_dump(process, "it is stopped, and cannot answer a signal", _USE_PY_SPY)
        if not _has(proc.read(process.pid, "status"), "SigCgt", signum):
            raise _no_dump(process, f"it no longer catches signal {signum}", _ENABLE)
        try:
            signal.pidfd_send_signal(handle, signum)
        except (OSError, AttributeError):  # Before Linux 5.1, and in some sandboxes.
            os.kill(process.pid, signum)
    except (ProcessLookupError, FileNotFoundError):
        raise _no_dump(process, "it has ended", "look again") from None
    except PermissionError:
        raise _no_dump(process, "signalling it is not permitted", "run as its owner, or as root") from None


def _find_marker(proc: ProcFs, process: Process) -> tuple[int, int]:
    """An open marker that vouches for the process, and the signal that it names."""
    pid = process.inner_pid or process.pid
    signals = {marker_line(pid, process.start_ticks, signum): signum for signum in SIGNALS}
    # Our own root serves where we share it, but may not follow the process's link to it.
    for root in (proc.path(proc.live_task(process), "root"), ""):
        for marker in _candidates(root, marker_name(pid, process.start_ticks)):
            if _belongs_to(marker, process) and _is_locked(marker):
                line, newline, _ = os.pread(marker, 256, 0).partition(b"\n")
                if signum := signals.get(line + newline):
                    return marker, signum
    raise _no_dump(process, "it has no valid marker, so it was not signalled", _ENABLE)


def _candidates(root: str, name: str) -> Iterator[int]:
    """Files of that name in any user's folder: a container may know its user by another number."""
    for base in BASES:
        with contextlib.suppress(OSError):
            parent = _open_below(os.open(root or "/", os.O_PATH), *base.split("/")[1:])
            for folder in os.listdir(parent):
                if folder.startswith(FOLDER_PREFIX):
                    with contextlib.suppress(OSError):
                        yield _open_regular(_open_below(parent, folder), name)


def _open_below(folder: int, *names: str) -> int:
    """Follow no link: in a container's files, an absolute one would lead into ours."""
    for name in names:
        folder = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
    return folder


def _open_regular(folder: int, name: str) -> int:
    """Look before opening: merely opening a device or a FIFO has effects."""
    handle = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
    if not stat.S_ISREG(os.fstat(handle).st_mode):
        raise FileNotFoundError(name)
    return os.open(f"/proc/self/fd/{handle}", os.O_RDONLY | os.O_NONBLOCK)


def _belongs_to(marker: int, process: Process) -> bool:
    found = os.fstat(marker)
    return found.st_uid == process.uid and found.st_nlink == 1 and not found.st_mode & 0o077


def _is_locked(marker: int) -> bool:
    try:
        fcntl.flock(marker, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    fcntl.flock(marker, fcntl.LOCK_UN)
    return False


def _threads_blocking(proc: ProcFs, process: Process, signum: int) -> set[int]:
    return {
        tid
        for tid in proc.numbers(process.pid, "task")
        if _has(proc.read(process.pid, "task", tid, "status"), "SigBlk", signum)
    }


def _has(status: bytes | None, mask: str, signum: int) -> bool:
    return bool(int(parse_status(status or b"").get(mask, ["0"])[0], 16) >> (signum - 1) & 1)


def _no_dump(process: Process, why: str, fix: str) -> NoDump:
    return NoDump(Gap(f"the faulthandler stacks of pid {process.pid}", why, fix, kind="faulthandler"))
