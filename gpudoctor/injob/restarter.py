"""The parent's side of `fork_and_monitor`."""

from __future__ import annotations

import contextlib
import mmap
import os
import signal
import sys
import time
from types import CodeType, TracebackType
from typing import NoReturn

from . import kernel
from .attempts import ATTEMPT, MONITORED, attempt, missing_variables
from .children import Children, back_off, describe_end, exit_status
from .signals import Signals
from .team import Disbanded, Solo, Team

_NAME = b"gpudoctor-mon"
_SECONDS_BETWEEN_POLLS = 0.1
_SECONDS_FOR_EXIT_HANDLERS = 5.0


class Restarter:
    def __init__(self, max_restarts: int, restart_delay: float, clean_exit_codes: frozenset[int]) -> None:
        self._max_restarts = max_restarts
        self._restart_delay = restart_delay
        self._clean_exit_codes = clean_exit_codes - {0}
        self._team = Solo() if missing_variables() or int(os.environ["WORLD_SIZE"]) == 1 else Team()
        self._children = Children()
        self._signals = Signals()
        self._raised = mmap.mmap(-1, 1)  # Shared with the child, which sets it on an uncaught exception.
        self._status = 1
        with open("/proc/self/comm", "rb") as file:
            self._name = file.read().rstrip(b"\n")

    def run(self) -> None:
        """Returns only in a child."""
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()  # Or every child would print it again.
        kernel.prctl(kernel.PR_SET_NAME, _NAME)
        first = attempt() * (self._max_restarts + 1)
        for restarts in range(self._max_restarts + 1):
            number = self._agree_on(first + restarts)
            if restarts:
                self._say(f"starting attempt {number}")
            if self._fork(number) == 0:
                return
            failure = f"attempt {number} failed: {self._outcome()}"
            if restarts == self._max_restarts:
                self._say(f"{failure}; giving up after {restarts} restart{'' if restarts == 1 else 's'}")
                break
            delay = back_off(self._restart_delay, restarts)
            self._say(f"{failure}; restarting in {delay:g} s")
            self._signals.sleep(delay)
        self._exit()

    def _agree_on(self, number: int) -> int:
        if self._signals.stop:
            self._exit()
        try:
            return self._team.start(number, self._signals)
        except Disbanded as reason:
            _write(f"{self._team.who} cannot start attempt {number}: {reason}")
            self._exit()

    def _fork(self, number: int) -> int:
        self._raised[0] = 0
        monitor = os.getpid()
        pid = os.fork()
        if pid:
            self._children.started(pid)
            return pid
        # To the launcher we are the rank, so killing us must end the training too.
        kernel.prctl(kernel.PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != monitor:
            os._exit(1)
        kernel.prctl(kernel.PR_SET_NAME, self._name)
        os.environ.update({ATTEMPT: str(number), MONITORED: "1", **self._team.environment})
        _flag_uncaught_exceptions(self._raised)
        self._signals.enter_job()
        return 0

    def _outcome(self) -> str:
        """See the attempt to its end. Returns the failure to restart for, or exits."""
        self._wait_for_child()
        returncode = self._children.returncode
        if returncode is not None and not self._signals.stop:
            self._status = exit_status(returncode)
            self._report(returncode)
        left = self._children.end_all(self._signals)
        self._status = 1 if self._children.returncode is None else exit_status(self._children.returncode)
        failure = None if self._signals.stop else self._team.failure()
        if failure is None:
            self._exit()
        self._status = self._status or 1
        if left:
            _write(f"{self._team.who} cannot restart: pid {left[0]} survives SIGKILL and may hold a GPU")
            self._exit()
        return failure

    def _report(self, returncode: int) -> None:
        """Tell the team how our child ended. If the job is done, exit: what it left may be a last upload."""
        if returncode in self._clean_exit_codes:
            self._exit()
        if returncode:
            self._team.fail("raised an exception" if self._raised[0] else describe_end(returncode))
            return
        self._team.finish(self._signals)
        if not self._signals.stop and self._team.failure() is None:
            self._exit()

    def _wait_for_child(self) -> None:
        while self._children.job and not (self._signals.stop or self._raised[0] or self._team.failure()):
            self._pause()
        patience = time.monotonic()
        if self._raised[0] and not self._signals.stop:
            # Its peers need not wait while it exits, which can hang on a thread or a communicator.
            self._team.fail("raised an exception")
            patience += _SECONDS_FOR_EXIT_HANDLERS
        while self._children.job and time.monotonic() < (
            self._signals.stop_by if self._signals.stop else patience
        ):
            self._pause()

    def _pause(self) -> None:
        self._signals.wait(_SECONDS_BETWEEN_POLLS, self._children.job)
        self._children.collect()

    def _say(self, message: str) -> None:
        if self._team.speaks:
            _write(message)

    def _exit(self) -> NoReturn:
        self._team.leave()
        os._exit(self._status)  # The script's exit handlers belong to the child.


def _flag_uncaught_exceptions(flag: mmap.mmap) -> None:
    previous, rank, script = sys.excepthook, os.getpid(), _outermost_code()

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        previous(kind, error, traceback)
        if os.getpid() == rank and _died_of_an_exception(script):
            flag[0] = 1

    sys.excepthook = hook


def _died_of_an_exception(script: CodeType) -> bool:
    """Whether an exception has ended the main program. Jobs also call the hook for ones that they handle."""
    if sys.flags.inspect:  # A prompt follows.
        return False
    # The interpreter sets this before it calls the hook. So does an embedded console, within the script.
    last = getattr(sys, "last_traceback", None)
    return last is not None and last.tb_frame.f_code is script and _outermost_code() is not script


def _outermost_code() -> CodeType:
    """The code at the bottom of this thread's stack. Keeping its frame would keep the job's globals."""
    frame = sys._getframe()
    while frame.f_back:
        frame = frame.f_back
    return frame.f_code


def _write(message: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"gpudoctor: {message}\n".encode())
