"""End processes without ever signalling a newcomer that was given one of their pids."""

import contextlib
import ctypes
import os
import select
import signal
import time
from collections.abc import Iterable, Iterator, Sequence

from gpudoctor.model.endings import Ending, Outcome
from gpudoctor.model.process import Process
from gpudoctor.probes.proc.procfs import ProcFs
from gpudoctor.readers.proc.procfs import parse_stat, text

# The same on every architecture. Python's own wrappers are missing from builds made against old headers.
_PIDFD_SEND_SIGNAL = 424
_PIDFD_OPEN = 434
_SECONDS_AFTER_KILL = 5.0  # Giving back a large CUDA context takes a moment.
_libc = ctypes.CDLL(None, use_errno=True)
_proc = ProcFs()


class Handle:
    """One process, held by a pidfd. Where the kernel gives none, its start time is checked at each use."""

    def __init__(self, pid: int, start_ticks: int) -> None:
        self.pid = pid
        self._start_ticks = start_ticks
        self._pidfd: int = _libc.syscall(_PIDFD_OPEN, pid, 0)
        self._found = self._now() is not None

    def close(self) -> None:
        if self._pidfd >= 0:
            os.close(self._pidfd)

    def gone(self) -> bool:
        if not self._found or self._pidfd < 0:
            return not self._found or self._now() is None
        poller = select.poll()
        poller.register(self._pidfd, select.POLLIN)
        return bool(poller.poll(0))

    def send(self, number: int) -> None:
        """Raises ProcessLookupError or PermissionError, as `os.kill` does."""
        if self.gone():
            raise ProcessLookupError(self.pid)
        if self._pidfd < 0:
            os.kill(self.pid, number)
        elif _libc.syscall(_PIDFD_SEND_SIGNAL, self._pidfd, int(number), None, 0) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def stopped(self) -> bool:
        return (process := self._now()) is not None and process.state == "T"

    def _now(self) -> Process | None:
        process = _proc.process(self.pid)
        return process if process and process.start_ticks == self._start_ticks and not process.dead else None


@contextlib.contextmanager
def pinned(identities: Iterable[tuple[int, int]]) -> Iterator[list[Handle]]:
    """Handles for (pid, start_ticks) pairs. What is read from /proc while one is not gone is about it."""
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(contextlib.closing(Handle(*identity))) for identity in identities]


def end_processes(processes: Iterable[Process], grace: float) -> list[Ending]:
    """SIGTERM, up to `grace` seconds, SIGKILL; then say what became of each."""
    with pinned((process.pid, process.start_ticks) for process in processes) as handles:
        return end_pinned(handles, grace)


def end_pinned(handles: Sequence[Handle], grace: float) -> list[Ending]:
    outcomes = {handle: _terminate(handle) for handle in handles}
    for handle in _outlast([handle for handle in handles if outcomes[handle] == "terminated"], grace):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            outcomes[handle] = "killed"
            handle.send(signal.SIGKILL)
    for handle in _outlast(
        [handle for handle in handles if outcomes[handle] == "killed"], _SECONDS_AFTER_KILL
    ):
        outcomes[handle] = "survived"
    return [
        Ending(
            pid=handle.pid, outcome=outcome, waits_on=_wait_of(handle.pid) if outcome == "survived" else None
        )
        for handle, outcome in outcomes.items()
    ]


def _terminate(handle: Handle) -> Outcome:
    try:
        handle.send(signal.SIGTERM)
    except ProcessLookupError:
        return "gone"
    except PermissionError:
        return "denied"
    if handle.stopped():  # It would not act on SIGTERM until the grace period was over.
        with contextlib.suppress(ProcessLookupError):
            handle.send(signal.SIGCONT)
    return "terminated"


def _outlast(handles: list[Handle], seconds: float) -> list[Handle]:
    """Those that are still there after `seconds`."""
    stop, pause = time.monotonic() + seconds, 0.001
    while (handles := [handle for handle in handles if not handle.gone()]) and time.monotonic() < stop:
        time.sleep(pause)
        pause = min(2 * pause, 0.05)
    return handles


def _wait_of(pid: int) -> str:
    for tid in _proc.numbers(pid, "task"):
        stat = _proc.read(pid, "task", tid, "stat")
        if stat and (state := parse_stat(stat).state) not in "ZX":
            wchan = text(_proc.read(pid, "task", tid, "wchan") or b"0")
            return f"state {state}" if wchan == "0" else f"state {state} in {wchan}"
    return "an unknown state"
