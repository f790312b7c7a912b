"""Record each pool and each process's share of it through a window. Each function is for a child of its own."""

import contextlib
import mmap
import os
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence

from gpudoctor.model.curves import Curve, Point, merged, rise_of, thinned
from gpudoctor.model.memory import Allocator, Pool, Share
from gpudoctor.probes.job.memory.allocator import Counters, DeviceCounters, find_counters
from gpudoctor.probes.job.memory.host import (
    HostLimit,
    read_resident,
    read_shared,
    read_shm,
    read_shm_held,
    tightest_limit,
)
from gpudoctor.probes.job.memory.malloc import Torn, find_malloc
from gpudoctor.probes.proc.process_memory import Memory
from gpudoctor.probes.proc.procfs import ProcFs
from gpudoctor.probes.window import Window

POINTS = 40  # In a curve.
_FEW_POINTS = 8  # In one that only has to show whether it moved.
_SMALLEST_RISE = 1 << 19
_SECONDS_BETWEEN_NOTES = 0.25
_SECONDS_A_PROCESS = 0.002  # Between readings of the host. One reading takes a twentieth of that.
_SHARED_ROUNDS = 6
_REST_AFTER_PAGE_TABLES = 3  # Times as long as walking them took.
_REST_AFTER_MAPS = 10
_FEWEST_POINTS_FOR_A_FLOOR = POINTS // 3


class Recording:
    """A curve that is being made."""

    def __init__(self, window: Window) -> None:
        self.curve: Curve = []
        self._window = window
        self._stretch = -1

    def add(self, value: int) -> None:
        point = Point(round(time.time(), 3), value, value)
        stretch = int(self._window.elapsed / self._window.seconds * POINTS)
        if stretch != self._stretch:
            self.curve.append(point)
        elif not self.curve[-1].low <= value <= self.curve[-1].high:
            self.curve[-1] = merged((self.curve[-1], point))
        self._stretch = stretch

    def in_brief(self) -> Curve:
        return [*thinned(self.curve[:-1], _FEW_POINTS), *self.curve[-1:]]

    def finished(self) -> Curve:
        """In full only if it rose: a large job has thousands of processes, and most stand still."""
        return self.curve if rise_of(self.curve) >= _SMALLEST_RISE else self.in_brief()


class Suspects:
    """Memory in which the gauges tell another child, as they go, whose memory rises and so is worth a search."""

    def __init__(self, pids: Sequence[int]) -> None:
        self._slots = {
            key: slot for slot, key in enumerate((pid, gauge) for pid in pids for gauge in range(3))
        }
        self._rises = memoryview(mmap.mmap(-1, 8 * max(1, len(self._slots)))).cast("q")
        self._due = 0.0

    def is_due(self) -> bool:
        if time.monotonic() < self._due:
            return False
        self._due = time.monotonic() + _SECONDS_BETWEEN_NOTES
        return True

    def note(self, gauge: int, curves: Mapping[int, Sequence[Curve]]) -> None:
        for pid, own in curves.items():
            self._rises[self._slots[pid, gauge]] = max(map(rise_of, own), default=0)

    def likeliest(self) -> list[int]:
        rises = sorted(((self._rises[slot], pid) for (pid, _), slot in self._slots.items()), reverse=True)
        return list(dict.fromkeys(pid for rise, pid in rises if rise >= _SMALLEST_RISE))


def watch_host(proc: ProcFs, pids: Sequence[int], window: Window, every: float) -> list[Pool]:
    """One pool for each limit that some of the processes will meet first."""
    by_cgroup: dict[bytes | None, HostLimit] = {}
    under: dict[HostLimit, list[int]] = defaultdict(list)
    for pid in pids:
        if (cgroup := proc.read(pid, "cgroup")) not in by_cgroup:
            by_cgroup[cgroup] = tightest_limit(proc, pid)
        under[by_cgroup[cgroup]].append(pid)
    used = {limit: Recording(window) for limit in under}
    own = {pid: (Recording(window), Recording(window), Recording(window)) for pid in pids}
    for _ in window.ticks(max(every, _SECONDS_A_PROCESS * len(pids))):
        readings = {pid: resident for pid in pids if (resident := read_resident(proc, pid))}
        for limit, recording in used.items():
            if not recording.curve or any(pid in readings for pid in under[limit]):
                recording.add(limit.used(proc))
        for pid, resident in readings.items():
            for recording, value in zip(own[pid], resident, strict=True):
                recording.add(value)
    shares = {
        pid: Share(pid=pid, held=held.finished(), peak=peak.finished(), mapped=mapped.in_brief())
        for pid, (held, peak, mapped) in own.items()
    }
    return [
        Pool(
            kind="host",
            cgroup=limit.cgroup,
            limit=limit.size,
            used=recording.curve,
            shares=[shares[pid] for pid in under[limit] if shares[pid].held],
            shmem=limit.shmem(proc),
            swap=limit.swap(proc),
        )
        for limit, recording in used.items()
    ]


class _MallocGauge:
    def __init__(self, proc: ProcFs, pid: int, window: Window, stack: contextlib.ExitStack) -> None:
        self._proc, self._pid = proc, pid
        self.in_use, self.kept = Recording(window), Recording(window)
        self._malloc = None
        with contextlib.suppress(OSError):
            pagemap = os.open(proc.path(pid, "pagemap"), os.O_RDONLY)
            stack.callback(os.close, pagemap)
            self._malloc = find_malloc(proc, pid, stack.enter_context(Memory(proc, pid)), pagemap)

    def read(self) -> None:
        with contextlib.suppress(OSError, Torn):
            before = read_resident(self._proc, self._pid)
            kept = self._malloc.kept() if self._malloc else 0
            after = read_resident(self._proc, self._pid)
            if before and after:
                # A chunk that went back to the kernel meanwhile must not be taken off twice.
                self.in_use.add(max(before.anonymous, after.anonymous) - kept)
                self.kept.add(kept)

    @property
    def has_a_floor(self) -> bool:
        return self._malloc is not None and len(self.in_use.curve) >= _FEWEST_POINTS_FOR_A_FLOOR


def watch_malloc(
    proc: ProcFs, pids: Sequence[int], window: Window, every: float, suspects: Suspects
) -> dict[int, tuple[Curve, Curve]]:
    """For each process whose malloc can be read, what it has in use and what malloc keeps."""
    with contextlib.ExitStack() as stack:
        gauges = {pid: _MallocGauge(proc, pid, window, stack) for pid in pids}
        due = 0.0
        for _ in window.ticks(every):
            if window.elapsed < due:
                continue
            began = time.process_time()
            for gauge in gauges.values():
                gauge.read()
            due = window.elapsed + _REST_AFTER_PAGE_TABLES * (time.process_time() - began)
            if suspects.is_due():
                suspects.note(0, {pid: [gauge.in_use.curve] for pid, gauge in gauges.items()})
    return {
        pid: (one.in_use.finished(), one.kept.in_brief()) for pid, one in gauges.items() if one.has_a_floor
    }


def watch_sharing(proc: ProcFs, pids: Sequence[int], window: Window) -> dict[int, Curve]:
    """How much each process shares with its relatives. RSS does not show a fork copying its parent's pages."""
    curves: dict[int, Curve] = defaultdict(list)
    due = cost = 0.0
    for _ in window.ticks(_SECONDS_BETWEEN_NOTES):
        if window.elapsed < due or (due and window.left < cost):
            continue
        began = window.elapsed
        for pid in pids:
            if window.left and (shared := read_shared(proc, pid)) is not None:
                curves[pid].append(Point(round(time.time(), 3), shared, shared))
        cost = window.elapsed - began
        due = began + max(window.seconds / _SHARED_ROUNDS, (1 + _REST_AFTER_PAGE_TABLES) * cost)
    return dict(curves)


def watch_shm(
    proc: ProcFs, pids: Sequence[int], window: Window, every: float, suspects: Suspects
) -> list[Pool]:
    """The /dev/shm of the first process, if it has one."""
    used, held = Recording(window), {pid: Recording(window) for pid in pids}
    size, due, last_use, sizes = 0, 0.0, 0, dict.fromkeys(pids, 0)
    for _ in window.ticks(every):
        try:
            size, use = read_shm(proc, pids[0])
        except OSError:
            break
        used.add(use)
        if window.elapsed < due:
            continue
        if use != last_use:  # Otherwise nobody's share is worth reading again.
            began, last_use = window.elapsed, use
            sizes = {pid: read_shm_held(proc, pid) for pid in pids}
            due = window.elapsed + _REST_AFTER_MAPS * (window.elapsed - began)
        for pid, recording in held.items():
            recording.add(sizes[pid])
        if suspects.is_due():
            suspects.note(1, {pid: [recording.curve] for pid, recording in held.items()})
    shares = [
        Share(pid=pid, held=one.finished()) for pid, one in held.items() if any(p.high for p in one.curve)
    ]
    return [Pool(kind="shm", limit=size or None, used=used.finished(), shares=shares)] if used.curve else []


class _AllocatorGauge:
    def __init__(self, memory: Memory, device: DeviceCounters, window: Window) -> None:
        self._memory, self._device = memory, device
        self._first: Counters | None = None
        self._last: Counters | None = None
        self.tensors, self.peak, self._reserved, self._split = (Recording(window) for _ in range(4))

    def read(self) -> None:
        with contextlib.suppress(OSError):  # The process has exited.
            if counters := self._device.read(self._memory):
                self._first, self._last = self._first or counters, counters
                self.tensors.add(counters.tensors)
                self.peak.add(counters.peak)
                self._reserved.add(counters.reserved)
                self._split.add(counters.split)

    def finished(self) -> Allocator | None:
        if not (self._first and self._last):
            return None
        return Allocator(
            tensors=self.tensors.curve,
            peak=self.peak.finished(),
            reserved=self._reserved.finished(),
            split=self._split.in_brief(),
            retries=self._last.retries,
            failures=self._last.failures,
            troubled=(self._last.retries, self._last.failures) != (self._first.retries, self._first.failures),
        )


def watch_allocators(
    proc: ProcFs, pids: Sequence[int], window: Window, every: float, suspects: Suspects
) -> dict[int, dict[int, Allocator] | OSError]:
    """For each process with a CUDA build of torch, the allocator of each device by its ordinal."""
    gauges: dict[int, dict[int, _AllocatorGauge]] = {}
    errors: dict[int, OSError] = {}
    with contextlib.ExitStack() as stack:
        for pid in pids:
            try:
                memory = stack.enter_context(Memory(proc, pid))
                if (devices := find_counters(memory)) is not None:
                    gauges[pid] = {one.ordinal: _AllocatorGauge(memory, one, window) for one in devices}
            except OSError as error:
                errors[pid] = error
        every_gauge = [gauge for own in gauges.values() for gauge in own.values()]
        for _ in window.ticks(every) if every_gauge else ():
            for gauge in every_gauge:
                gauge.read()
            if suspects.is_due():
                curves = {
                    pid: [recording.curve for one in own.values() for recording in (one.tensors, one.peak)]
                    for pid, own in gauges.items()
                }
                suspects.note(2, curves)
    allocators = {
        pid: {ordinal: found for ordinal, gauge in own.items() if (found := gauge.finished())}
        for pid, own in gauges.items()
    }
    return {**allocators, **errors}
