"""Let gpudoctor ask for this process's stacks with a signal, where ptrace is forbidden.

Nothing in /proc proves that a signal is safe to send, so the process says so in a marker: a file whose
first line names the process and the signal. Dumps are appended to the same file. The process keeps it
locked, so a marker loses its force when the process exits, calls exec or closes the descriptor.
"""

from __future__ import annotations

import contextlib
import faulthandler
import fcntl
import os
import signal
import stat
import time

from .descriptors import move_out_of_reach
from .kernel import start_ticks, taken_signals

BASES = ("/tmp", "/dev/shm")  # Not TMPDIR: the reader must find them without trusting an environment.
FOLDER_PREFIX = "gpudoctor-stacks-"
SWEEP_STAMP = "last-sweep"
SIGNALS = range(signal.SIGRTMIN + 5, signal.SIGRTMAX - 4)  # Libraries take theirs from either end.

_SECONDS_BEFORE_STALE = 60
_SECONDS_BETWEEN_SWEEPS = 60


def marker_name(pid: int, ticks: int) -> str:
    return f"{pid}-{ticks}"


def marker_line(pid: int, ticks: int, signum: int) -> bytes:
    return f"gpudoctor-stacks 1 pid={pid} start={ticks} signal={signum}\n".encode()


def enable_stack_dumps() -> bool:
    """Let `gpudoctor why-hang --faulthandler` read the stacks of this process and of those it forks.

    It registers faulthandler on an unused real-time signal and leaves a marker under /tmp or /dev/shm.
    Returns False if there is no free signal or nowhere to write. Calling it again is harmless.
    """
    try:
        taken = taken_signals()
        free = [signum for signum in SIGNALS if not taken >> (signum - 1) & 1]
        if not free:
            return False
        marker = _Marker(free[0])
    except BlockingIOError:  # We hold the lock already.
        return True
    except OSError:
        return False
    import atexit

    os.register_at_fork(after_in_child=marker.renew)
    atexit.register(marker.remove)
    return True


class _Marker:
    def __init__(self, signum: int) -> None:
        self._signum = signum
        self._open()

    def renew(self) -> None:
        """Trade the parent's marker for one of our own, or for none."""
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(self._fd), self._identity):  # The job may have reused the number.
                os.close(self._fd)
        try:
            self._open()
        except OSError:
            faulthandler.unregister(self._signum)

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            if self._pid == os.getpid():
                os.unlink(self._path)

    def _open(self) -> None:
        *others, last = BASES
        for base in others:
            try:
                return self._open_under(base)
            except BlockingIOError:
                raise
            except OSError:
                continue
        return self._open_under(last)

    def _open_under(self, base: str) -> None:
        folder = _private_folder(base)
        if _claim_sweep(folder):
            _remove_stale(folder)
        pid, ticks = os.getpid(), start_ticks()
        path = os.path.join(folder, marker_name(pid, ticks))
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.ftruncate(fd, 0)  # What we were before an exec may have written here.
            os.write(fd, marker_line(pid, ticks, self._signum))
        except OSError:
            os.close(fd)
            raise
        fd = move_out_of_reach(fd)
        faulthandler.register(self._signum, fd, all_threads=True)
        self._pid, self._path, self._fd, self._identity = pid, path, fd, os.fstat(fd)


def _private_folder(base: str) -> str:
    folder = f"{base}/{FOLDER_PREFIX}{os.geteuid()}"
    with contextlib.suppress(FileExistsError):
        os.mkdir(folder, 0o700)
    found = os.lstat(folder)
    ours = stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid() and not found.st_mode & 0o022
    if not ours or os.path.islink(base):
        raise PermissionError(f"{folder} is not a private folder")
    return folder


def _claim_sweep(folder: str) -> bool:
    """Whether it is our turn to tidy up. If all did, each new process would pay for all before it."""
    stamp = os.path.join(folder, SWEEP_STAMP)
    with contextlib.suppress(FileNotFoundError):
        if abs(time.time() - os.lstat(stamp).st_mtime) < _SECONDS_BETWEEN_SWEEPS:
            return False
    os.close(os.open(stamp, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600))
    os.utime(stamp)
    return True


def _remove_stale(folder: str) -> None:
    """Forked workers and killed processes run no exit handlers, so others tidy up after them."""
    for name in os.listdir(folder):
        path = os.path.join(folder, name)
        with contextlib.suppress(OSError):
            if time.time() - os.lstat(path).st_mtime > _SECONDS_BEFORE_STALE:
                with open(path, "rb", buffering=0) as file:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    os.unlink(path)
