"""Read each rank's scheduler counters and collector flag many times a second. It can block: use a child."""

import contextlib
import os
import random
import time
from collections.abc import Callable, Mapping

from gpudoctor.model.profile import Profile
from gpudoctor.model.stacks import CounterSample
from gpudoctor.probes.deadline import note_progress
from gpudoctor.probes.job.collector import find_collecting_flag, is_collecting
from gpudoctor.probes.proc.process_memory import Memory
from gpudoctor.probes.proc.procfs import ProcFs

_SECONDS_BETWEEN_POLLS = 0.025
_SMALLEST_MOVE = 0.002  # Counters that have moved by fewer seconds are not worth a sample.


class _Rank:
    def __init__(self, proc: ProcFs, pid: int, tid: int, files: contextlib.ExitStack) -> None:
        self.profile = Profile()
        self._schedstat = self._flag = None
        self._polled_at = time.time()
        self._collecting = False
        with contextlib.suppress(OSError):
            self._schedstat = os.open(proc.path(pid, "task", tid, "schedstat"), os.O_RDONLY)
            files.callback(os.close, self._schedstat)
        with contextlib.suppress(OSError):
            self._memory = files.enter_context(Memory(proc, pid))
            self._flag = find_collecting_flag(self._memory)
        if self._flag:
            self.profile.collections = []

    def poll(self, is_last: bool) -> None:
        now = time.time()
        with contextlib.suppress(OSError):  # It has exited.
            if self._schedstat is not None:
                self._count(os.pread(self._schedstat, 128, 0), now, is_last)
            if self._flag:
                self._note_collection(is_collecting(self._memory, self._flag), now)
        self._polled_at = now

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
    proc: ProcFs, threads: Mapping[int, int], until: float, on_poll: Callable[[], object]
) -> dict[int, Profile]:
    """Poll until the monotonic time `until`. `threads` has the id of the working thread of each pid."""
    with contextlib.ExitStack() as files:
        ranks = {}
        for pid, tid in threads.items():
            ranks[pid] = _Rank(proc, pid, tid, files)
            note_progress()
        while True:
            left = until - time.monotonic()
            for rank in ranks.values():
                rank.poll(is_last=left <= 0)
            if left <= 0:
                return {pid: rank.profile for pid, rank in ranks.items()}
            note_progress()
            on_poll()
            # A fixed interval could keep time with the job's steps, and always miss the same part of them.
            time.sleep(min(left, _SECONDS_BETWEEN_POLLS * random.uniform(0.5, 1.5)))
