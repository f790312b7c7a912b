"""End everything that a job started, whatever session it moved to.

We are a subreaper and signal only our own children. Their children become ours as they die. A child's pid
cannot be reused before we collect it, so no signal can reach a stranger.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time

from .kernel import PR_SET_CHILD_SUBREAPER, prctl
from .signals import SECONDS_TO_STOP, Signals

_SECONDS_BETWEEN_ROUNDS = 0.05
_SECONDS_AFTER_SIGTERM = 3.0
_SECONDS_AFTER_SIGKILL = 60.0  # Unmapping a large process takes a while.
_SECONDS_WHEN_STOPPING = 2.0


class Children:
    def __init__(self) -> None:
        prctl(PR_SET_CHILD_SUBREAPER, 1)
        self.spared = set(_our_children())  # Not the job's: those we had before, and our helpers.
        self.job: int | None = None  # The job's first process, until it is collected.
        self.returncode: int | None = None  # How it ended, in the manner of `subprocess`.

    def started(self, job: int) -> None:
        self.job, self.returncode = job, None

    def collect(self) -> None:
        """Collect whichever children have ended, adopted ones included."""
        with contextlib.suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG):
                self.spared.discard(ended.si_pid)
                if ended.si_pid == self.job:
                    self.job = None
                    self.returncode = ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status

    def end_all(self, signals: Signals) -> list[int]:
        """SIGTERM, and SIGKILL for those that ignore it. Returns the pids that survive even that."""
        seconds = _SECONDS_AFTER_SIGTERM
        if signals.stop:
            # A wrapper script dies at once. The training below it still gets its time to save.
            seconds = max(seconds, min(signals.stop_by - time.monotonic(), SECONDS_TO_STOP))
        self._signal_until_gone(signal.SIGTERM, seconds, signals)
        return self._signal_until_gone(signal.SIGKILL, _SECONDS_AFTER_SIGKILL, signals)

    def _signal_until_gone(self, signum: int, seconds: float, signals: Signals) -> list[int]:
        start = time.monotonic()
        told: set[int] = set()
        while left := self._left():
            hurried = signals.stop and signum == signal.SIGKILL
            if time.monotonic() - start > (_SECONDS_WHEN_STOPPING if hurried else seconds):
                break
            for pid in set(left) - told:
                with contextlib.suppress(PermissionError):
                    os.kill(pid, signum)
                    if signum == signal.SIGTERM:
                        os.kill(pid, signal.SIGCONT)  # A stopped process acts on nothing else.
            told = set(left)
            signals.wait(_SECONDS_BETWEEN_ROUNDS)
        return left

    def _left(self) -> list[int]:
        self.collect()
        return [pid for pid in _our_children() if pid not in self.spared]


def exit_status(returncode: int) -> int:
    """As a shell reports it."""
    return 128 - returncode if returncode < 0 else returncode


def describe_end(returncode: int) -> str:
    if returncode >= 0:
        return f"exited with status {returncode}"
    return f"was killed by {describe_signal(-returncode)}"


def describe_signal(signum: int) -> str:
    try:
        return f"signal {signum:d} ({signal.Signals(signum).name})"
    except ValueError:  # Real-time signals have no names.
        return f"signal {signum}"


def back_off(first: float, restarts: int) -> float:
    """The pause before restart number `restarts`, counted from 0: it doubles, up to a minute."""
    return min(first * 2.0 ** min(restarts, 16), max(first, 60.0))


def _our_children() -> list[int]:
    # /proc/PID/task/TID/children is missing from many kernels.
    return [int(name) for name in os.listdir("/proc") if name.isdigit() and _is_child(int(name))]


def _is_child(pid: int) -> bool:
    try:
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
