"""Read each rank's scheduler counters, collector flag and counts of collectives many times a second.

It can block: use a child.
"""

import contextlib
import os
import random
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from gpudoctor.model.profile import Profile
from gpudoctor.model.stacks import CounterSample
from gpudoctor.probes.deadline import note_progress
from gpudoctor.probes.job.collector import find_collecting_flag, is_collecting
from gpudoctor.probes.proc.process_memory import Memory
from gpudoctor.probes.proc.procfs import ProcFs

_SECONDS_BETWEEN_POLLS = 0.025
_SMALLEST_MOVE = 0.002  # Counters that have moved by fewer seconds are not worth a sample.
_MOST_CALLS_A_POLL = 1000  # A count that leaps further is that of a group which has been freed.
_SECONDS_BETWEEN_CALLS = 1e-6  # Keeps the calls that one poll finds in their order.

GroupKey = tuple[str, str | None]  # Its name and backend.


class Target(NamedTuple):
    tid: int  # Of the thread that does the rank's work.
    counters: Mapping[GroupKey, int]  # Where each process group counts its collectives.
    is_rank: bool = True  # Of a worker, only the scheduler's counters are read.


class Polled(NamedTuple):
    profile: Profile
    calls: dict[GroupKey, list[tuple[int, float]]]  # As `Track.history`, to within half a poll.


class _Rank:
    def __init__(self, proc: ProcFs, pid: int, target: Target, files: contextlib.ExitStack) -> None:
        self.profile = Profile()
        self.calls: dict[GroupKey, list[tuple[int, float]]] = {group: [] for group in target.counters}
        self._counters: Mapping[GroupKey, int] = {}
        self._counts: dict[GroupKey, int] = {}
        self._schedstat = self._flag = None
        self._polled_at = time.time()
        self._collecting = False
        with contextlib.suppress(OSError):
            self._schedstat = os.open(proc.path(pid, "task", target.tid, "schedstat"), os.O_RDONLY)
            files.callback(os.close, self._schedstat)
        if not target.is_rank:
            return
        with contextlib.suppress(OSError):
            self._memory = files.enter_context(Memory(proc, pid))
            self._counters = target.counters
            self._flag = find_collecting_flag(self._memory)
        if self._flag:
            self.profile.collections = []

    def poll(self, now: float, is_last: bool) -> None:
        with contextlib.suppress(OSError):  # It has exited.
            for group, address in self._counters.items():
                self._note_calls(group, self._memory.unpack("I", address)[0], now)
            if self._schedstat is not None:
                self._count(os.pread(self._schedstat, 128, 0), now, is_last)
            if self._flag:
                self._note_collection(is_collecting(self._memory, self._flag), now)
        self._polled_at = now

    def _note_calls(self, group: GroupKey, count: int, now: float) -> None:
        before, self._counts[group] = self._counts.get(group, count), count
        if count - before <= _MOST_CALLS_A_POLL:
            halfway = (self._polled_at + now) / 2
            numbers = enumerate(range(before + 1, count + 1))
            self.calls[group] += ((seq, halfway + place * _SECONDS_BETWEEN_CALLS) for place, seq in numbers)

    def _count(self, schedstat: bytes, now: float, is_last: bool) -> None:
        ran, queued, slices = map(int, schedstat.split())
        counters = self.profile.counters
        sample = CounterSample(round(now, 4), round(ran / 1e9, 4), round(queued / 1e9, 4), slices)
        moved = sample.ran + sample.queued - counters[-1].ran - counters[-1].queued if counters else 0.0
        if slices and (is_last or not counters or moved >= _SMALLEST_MOVE):  # Some kernels keep no counts.
            counters.append(sample)

    def _note_collection(self, collecting: bool, now: float) -> None:
        """Take a change to have come halfway between two polls."""
        collections = self.profile.collections
        assert collections is not None
        halfway = round((self._polled_at + now) / 2, 4)
        if self._collecting:
            collections[-1] = (collections[-1][0], round(now, 4) if collecting else halfway)
        elif collecting:
            collections.append((halfway, round(now, 4)))
        self._collecting = collecting


def poll_ranks(
    proc: ProcFs, targets: Mapping[int, Target], until: float, on_poll: Callable[[], object]
) -> dict[int, Polled]:
    """Poll until the monotonic time `until`. Both mappings are by pid."""
    with contextlib.ExitStack() as files:
        ranks = {}
        for pid, target in targets.items():
            ranks[pid] = _Rank(proc, pid, target, files)
            note_progress()
        while True:
            # One time for all, so that ranks which arrive together do not seem to be apart.
            now, left = time.time(), until - time.monotonic()
            for rank in ranks.values():
                rank.poll(now, is_last=left <= 0)
            if left <= 0:
                return {pid: Polled(rank.profile, rank.calls) for pid, rank in ranks.items()}
            note_progress()
            on_poll()
            # A fixed interval could keep time with the job's steps, and always miss the same part of them.
            time.sleep(min(left, _SECONDS_BETWEEN_POLLS * random.uniform(0.5, 1.5)))
