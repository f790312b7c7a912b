"""The signals that a supervising process passes on to its job, each exactly once."""

from __future__ import annotations

import contextlib
import os
import signal
import time

_STOPS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_NOTICES = (signal.SIGUSR1, signal.SIGUSR2)
_SI_KERNEL = 0x80
_SECONDS_TO_ECHO = 2.0

# Slurm and torchrun send SIGKILL 30 s after SIGTERM, and the clean-up must fit in as well.
SECONDS_TO_STOP = 20.0


class Signals:
    """Takes over this process's signals; they are then acted on only inside `wait`."""

    def __init__(self, forwarder: int | None = None) -> None:
        """`forwarder` is a parent in our process group that passes its own signals on to us."""
        self._forwarder = forwarder
        self._latest: dict[int, tuple[bool, float]] = {}  # Whether each was forwarded, and when it came.
        self.stop: int | None = None  # The first signal that told us to stop.
        self.stop_was_typed = False
        self.stop_by = float("inf")
        self.passed_on: set[int] = set()
        # A job shares our process group only where it needs the terminal. Elsewhere a signal to the group
        # would reach it twice.
        self.shares_group = _has_terminal()

        wanted = [*_STOPS, *_NOTICES, signal.SIGCHLD]
        if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # Under nohup.
            wanted.remove(signal.SIGHUP)
        self._strays: list[int] = []
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
        # Threads that started before us do not block them. What they catch comes through this handler.
        self._handlers = {
            signum: signal.signal(signum, lambda caught, _: self._strays.append(caught)) for signum in wanted
        }

    def restore(self) -> None:
        """Put everything back, in a child."""
        for signum, handler in self._handlers.items():
            signal.signal(signum, signal.SIG_DFL if handler is None else handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def enter_job(self) -> None:
        """Prepare the child that becomes the job."""
        if not self.shares_group:
            os.setpgid(0, 0)
        self.restore()

    def wait(self, seconds: float, job: int | None = None) -> None:
        """Sleep until a signal comes or a child ends. `job` is a child that has not been collected."""
        info = signal.sigtimedwait(self._handlers, max(0.0, seconds))
        # Python returns a meaningless record if we were stopped and continued past the deadline.
        while info and info.si_signo in self._handlers:
            typed = info.si_code == _SI_KERNEL and info.si_signo in (signal.SIGINT, signal.SIGQUIT)
            if not self._is_echo(info.si_signo, info.si_pid):
                self._act(info.si_signo, typed, job)
            info = signal.sigtimedwait(self._handlers, 0)
        while self._strays:
            self._act(self._strays.pop(0), False, job)

    def sleep(self, seconds: float) -> None:
        """Sleep for `seconds`, or until told to stop."""
        until = time.monotonic() + seconds
        self.wait(0)
        while not self.stop and time.monotonic() < until:
            self.wait(min(0.5, until - time.monotonic()))

    def _is_echo(self, signum: int, sender: int) -> bool:
        """Whether it is the second copy of a signal to our group, which comes directly and by the forwarder."""
        forwarded, now = sender == self._forwarder, time.monotonic()
        was_forwarded, then = self._latest.pop(signum, (forwarded, now))
        if was_forwarded != forwarded and now - then < _SECONDS_TO_ECHO:
            return True
        self._latest[signum] = forwarded, now
        return False

    def _act(self, signum: int, typed: bool, job: int | None) -> None:
        if signum == signal.SIGCHLD:
            return
        if signum in _STOPS:
            self.stop_was_typed = typed and (self.stop is None or self.stop_was_typed)
            self.stop = self.stop or signum
            self.stop_by = min(self.stop_by, time.monotonic() + SECONDS_TO_STOP)
        self.passed_on.add(signum)
        if job is None or typed:  # The terminal sends Ctrl-C to the job itself.
            return
        with contextlib.suppress(PermissionError):  # As when the job is sudo.
            # A shell does not hand SIGINT on: it expects its children to have been sent it too.
            whole_group = signum == signal.SIGINT and os.getpgid(job) == job
            os.kill(-job if whole_group else job, signum)


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True
