"""How the monitors of all ranks agree to start, restart and finish.

They meet in the launch's own store, which outlives every attempt. Each attempt is a round, opened by
rank 0, with keys of its own:

    joined    how many other ranks have ended their last attempt and are ready
    go        the attempt's number and port, once all have joined
    failed    the first failure; whoever sees it ends its own child and joins the next round
    done      how many ranks have finished
    left      how many monitors have gone for good; after the first, nobody restarts

Nothing here waits inside the store, so that a monitor keeps acting on signals.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import socket
import time
from collections.abc import Callable

from .attempts import AGENT_STORE, connect, hosts_store
from .signals import Signals

_SECONDS_BETWEEN_POLLS = 0.05
_SECONDS_TO_JOIN = 1800.0
_SECONDS_TO_LEAVE = 10.0


class Disbanded(Exception):
    """The ranks cannot start another attempt together."""


class Solo:
    """The team of a job that has one process."""

    def __init__(self) -> None:
        self.who = "the job"
        self.speaks = True  # One monitor reports for all.
        self.environment: dict[str, str] = {}  # For the current attempt.
        self._failure: str | None = None

    def start(self, number: int, signals: Signals) -> int:
        """Wait until every rank is ready, and return the attempt's agreed number."""
        self._failure = None
        return number

    def fail(self, how: str) -> None:
        self._failure = self._failure or f"{self.who} {how}"

    def failure(self) -> str | None:
        """The first failure of any rank in this attempt."""
        return self._failure

    def finish(self, signals: Signals) -> None:
        """Wait until the other ranks have finished too, or one has failed."""

    def leave(self) -> None:
        """Tell the others that there will be no further attempt."""


class Team(Solo):
    def __init__(self) -> None:
        super().__init__()
        self._rank, self._size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self.who = f"rank {self._rank}"
        self.speaks = self._rank == 0
        self._round = 0
        self._store_lost = False
        self._reservation: socket.socket | None = None
        self._store = connect(_SECONDS_TO_JOIN)
        # A forked child must never destroy it: that would stop our server, or wait for its thread.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._store))

    def start(self, number: int, signals: Signals) -> int:
        try:
            if self._rank == 0:
                self._lead(number, signals)
            else:
                self._follow(signals)
            agreed, port = self._read("go").split()
        except RuntimeError as error:  # The base of all that torch's stores raise.
            raise Disbanded("the launch's store is gone") from error
        # A store of the attempt's own, so that a plain `init_process_group()` meets no stale key.
        self.environment = {"MASTER_PORT": port, AGENT_STORE: "False"}
        return super().start(int(agreed), signals)

    def fail(self, how: str) -> None:
        super().fail(how)
        with contextlib.suppress(RuntimeError):
            self._publish("failed", f"{self.who} {how}")

    def failure(self) -> str | None:
        try:
            if not self._store_lost and self._count("failed"):
                return self._read("failed")
        except RuntimeError:  # That is no reason to end a child that works.
            self._store_lost = True  # torch would log every further try.
        return super().failure()

    def finish(self, signals: Signals) -> None:
        with contextlib.suppress(RuntimeError):
            self._count("done", add=1)
            while not (
                self._count("done") == self._size or self._count("left") or self.failure() or signals.stop
            ):
                signals.sleep(_SECONDS_BETWEEN_POLLS)

    def leave(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._count("left", add=1)
            until = time.monotonic() + _SECONDS_TO_LEAVE
            while hosts_store() and self._count("left") < self._size and time.monotonic() < until:
                time.sleep(_SECONDS_BETWEEN_POLLS)

    def _lead(self, number: int, signals: Signals) -> None:
        joined = f"gpudoctor/{self._store.add('gpudoctor/round', 1)}/joined"
        self._until(lambda: self._store.add(joined, 0) == self._size - 1, signals)
        self._round = self._store.add("gpudoctor/round", 0)
        self._publish("go", f"{number} {self._reserve_port()}")

    def _follow(self, signals: Signals) -> None:
        joined = 0

        def called() -> bool:
            nonlocal joined
            latest = self._store.add("gpudoctor/round", 0)
            if self._store.add(f"gpudoctor/{latest}/go", 0):
                # A round that began without us is over, or left from before torchrun restarted us all.
                return bool(latest == joined)
            if latest != joined:
                self._store.add(f"gpudoctor/{latest}/joined", 1)
                joined = latest
            return False

        self._until(called, signals)
        self._round = joined

    def _until(self, ready: Callable[[], bool], signals: Signals) -> None:
        give_up = time.monotonic() + _SECONDS_TO_JOIN
        while not ready():
            if signals.stop:
                raise Disbanded("we were told to stop")
            if self._round and self._count("left"):
                raise Disbanded("another rank has left for good")
            if time.monotonic() > give_up:
                raise Disbanded(f"not every rank reached fork_and_monitor() within {_SECONDS_TO_JOIN:.0f} s")
            signals.sleep(_SECONDS_BETWEEN_POLLS)

    def _reserve_port(self) -> int:
        """Bound but not listening: the kernel gives it to nobody else, yet our child can serve on it."""
        reservation = socket.socket()
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("", 0))
        if self._reservation:
            self._reservation.close()
        self._reservation = reservation
        return int(reservation.getsockname()[1])

    def _count(self, name: str, add: int = 0) -> int:
        return int(self._store.add(f"gpudoctor/{self._round}/{name}", add))

    def _publish(self, name: str, text: str) -> None:
        """Set a text, unless one is there. Its counter says when it can be read without waiting."""
        self._store.compare_set(f"gpudoctor/{self._round}/{name}/text", "", text)
        self._count(name, add=1)

    def _read(self, name: str) -> str:
        return str(self._store.get(f"gpudoctor/{self._round}/{name}/text").decode())
