"""Record the memory of a node's jobs through one window, at a cost that they do not notice."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from gpudoctor.collect.live.gpu_pools import GpuCurves, gpu_pools, mark_orphans, watch_gpu_memory
from gpudoctor.collect.live.heaps import Heaps, search_heaps
from gpudoctor.model.curves import Curve, latest
from gpudoctor.model.findings import Gap
from gpudoctor.model.gpus import NO_NVML, Driver
from gpudoctor.model.job import Job
from gpudoctor.model.memory import ALLOCATOR, MemoryLook, NodeMemory, Pool, Stranger
from gpudoctor.model.process import Process
from gpudoctor.model.wording import listing
from gpudoctor.probes.deadline import map_in_children
from gpudoctor.probes.gpu.nvml import SECONDS
from gpudoctor.probes.job.memory.gauges import (
    Suspects,
    watch_allocators,
    watch_host,
    watch_malloc,
    watch_sharing,
    watch_shm,
)
from gpudoctor.probes.job.memory.host import read_resident, tightest_limit
from gpudoctor.probes.job.pyspy import Denied, NoStacks
from gpudoctor.probes.memory_limits import MIB
from gpudoctor.probes.proc.permissions import ptrace_fix
from gpudoctor.probes.proc.procfs import ProcFs
from gpudoctor.probes.window import Window

# What the children take of their own.
BYTES_TO_WATCH: dict[MemoryLook, int] = {"curves": 24 * MIB, "glance": 24 * MIB, "holders": 96 * MIB}
_SECONDS_TO_STALL = 2 * SECONDS + 2
_WORTH_NAMING = 0.05  # Of a pool.
_MOST_STRANGERS = 4
_OBJECTS = "the Python objects"
_LOOK_AGAIN = "look again"
_UNKNOWN_ALLOCATOR = (
    "its counters were not found, as with the cudaMallocAsync backend or a pluggable allocator"
)
_SMALLEST_CONTEXT = 1 << 30  # A process with less of a GPU than this may have no tensor there.


class _Pace(NamedTuple):
    """Seconds between two readings."""

    host: float
    allocator: float  # A step's trough may last only a moment.
    nvml: float


_PACES: dict[MemoryLook, _Pace] = {
    "holders": _Pace(0.08, 0.01, 0.25),
    "glance": _Pace(0.08, 0.01, 0.25),
    "curves": _Pace(0.5, 0.05, 2.0),
}


class JobMemory(NamedTuple):
    memory: NodeMemory
    gaps: list[Gap]


def watch_memory(
    proc: ProcFs,
    jobs: Sequence[Job],
    table: Mapping[int, Process],
    look: MemoryLook,
    seconds: float,
    on_progress: Callable[[float], None] | None,
) -> list[JobMemory]:
    """Each source has a child of its own, so that a read which blocks costs only its part of the evidence."""
    pids = list(dict.fromkeys(pid for job in jobs for pid in job.places))
    window = Window(
        seconds, lambda: any(read_resident(proc, pid) for job in jobs for pid in job.ranks or pids)
    )
    pace, suspects = _PACES[look], Suspects(pids)
    # A forked process has a copy of its parent's allocator, but cannot use the GPU if its parent did.
    ranks = {pid for job in jobs for pid in job.ranks}
    on_gpus = [pid for pid in pids if table[pid].has_framework and (pid in ranks or not table[pid].forked)]
    tasks: dict[object, Callable[[], object]] = {}
    if on_gpus:
        tasks["gpus"] = partial(watch_gpu_memory, set(pids), window, pace.nvml)
        tasks["allocators"] = partial(watch_allocators, proc, on_gpus, window, pace.allocator, suspects)
    for number, job in enumerate(jobs):
        own = list(dict.fromkeys([*job.ranks, *job.places]))
        tasks["host", number] = partial(watch_host, proc, own, window, pace.host)
        tasks["shm", number] = partial(watch_shm, proc, own, window, pace.host, suspects)
    pythons = [pid for pid in pids if table[pid].python]
    if look != "curves":
        # Apart, so that a hundred workers do not thin out the curves of the ranks.
        for of_ranks in {pid in ranks for pid in pythons}:
            some = [pid for pid in pythons if (pid in ranks) == of_ranks]
            tasks["malloc", of_ranks] = partial(watch_malloc, proc, some, window, pace.host, suspects)
    if look == "holders":
        tasks["heaps"] = partial(search_heaps, proc, pythons, ranks, window, suspects)
        if relatives := _relatives_by_fork(pids, table):
            tasks["sharing"] = partial(watch_sharing, proc, relatives, window)
    if on_progress:
        tasks["progress"] = partial(_show_progress, window, on_progress)
    answers = map_in_children(lambda task: task(), list(tasks.values()), _SECONDS_TO_STALL, width=len(tasks))
    readings = _Readings(proc, table, dict(zip(tasks, answers, strict=True)))
    found = [readings.of(job, number) for number, job in enumerate(jobs)]
    if look == "holders":
        _name_strangers(proc, table, [pool for one in found for pool in one.memory.pools])
    return found


def _show_progress(window: Window, on_progress: Callable[[float], None]) -> None:
    for _ in window.ticks(0.1):
        on_progress(window.elapsed / window.seconds)


class _Readings:
    """What the children gave, for all of the node's jobs."""

    def __init__(self, proc: ProcFs, table: Mapping[int, Process], answers: dict[object, Any]) -> None:
        self._proc, self._table, self._answers = proc, table, answers
        self._gaps: list[Gap] = []
        self._gpus: GpuCurves = self._answer(
            "gpus", "the GPUs' memory", GpuCurves(Driver(state="failed"), {}, {})
        )
        self._allocators = self._answer("allocators", ALLOCATOR, {})
        self._heaps: Heaps = self._answer("heaps", _OBJECTS, Heaps([], [], {}, {}))
        self._mallocs: dict[int, tuple[Curve, Curve]] = {}
        for of_ranks in (True, False):
            self._mallocs |= self._answer(("malloc", of_ranks), "what malloc keeps", {})
        self._sharing = self._answer("sharing", "what the workers share with their ranks", {})

    def of(self, job: Job, number: int) -> JobMemory:
        processes = {pid: self._table[pid] for pid in job.places}
        allocators = {pid: found for pid, found in self._allocators.items() if isinstance(found, dict)}
        on_gpus = gpu_pools(processes, self._gpus, allocators)
        pools: list[Pool] = [
            *on_gpus,
            *self._answer(("host", number), "the host's memory", []),
            *self._answer(("shm", number), "/dev/shm", []),
        ]
        for pool in pools:
            for share in pool.shares:
                share.age = (
                    round(process.age or 0.0, 1) if (process := self._proc.process(share.pid)) else None
                )
                share.loading = self._heaps.loading.get(share.pid)
                if pool.kind == "host":
                    share.shared = self._sharing.get(share.pid, [])
                    share.in_use, share.kept = self._mallocs.get(share.pid, ([], []))
        memory = NodeMemory(
            pools=pools,
            containers=[one for one in self._heaps.containers if one.pid in processes],
            searched=[pid for pid in self._heaps.searched if pid in processes],
        )
        return JobMemory(memory, [*self._gaps, *self._gpu_gaps(on_gpus), *self._process_gaps(job, on_gpus)])

    def _answer(self, task: object, what: str, otherwise: Any) -> Any:
        answer = self._answers.get(task, otherwise)
        if isinstance(answer, Exception):
            self._gaps.append(Gap(what, str(answer) or repr(answer), _LOOK_AGAIN))
            return otherwise
        return answer

    def _gpu_gaps(self, pools: Sequence[Pool]) -> list[Gap]:
        driver = self._gpus.driver
        if driver.state == "absent":
            return [NO_NVML] if pools else []
        if driver.gaps or all(pool.limit for pool in pools):
            return driver.gaps
        return [Gap("the size of the job's GPUs", "NVML gives none for a MIG slice", "see `nvidia-smi -L`")]

    def _process_gaps(self, job: Job, on_gpus: Sequence[Pool]) -> list[Gap]:
        failures = [
            (ALLOCATOR, pid, one) for pid, one in self._allocators.items() if isinstance(one, Exception)
        ]
        for pid, error in self._heaps.failures.items():
            failures.append(("the local variables" if isinstance(error, NoStacks) else _OBJECTS, pid, error))
        lost: dict[tuple[str, str, str], list[int]] = defaultdict(list)
        for what, pid, error in failures:
            if pid in job.places and read_resident(self._proc, pid):
                if isinstance(error, PermissionError | Denied):
                    lost[
                        what, "reading its memory is not permitted", ptrace_fix(self._proc, for_stacks=False)
                    ].append(pid)
                else:
                    lost[what, str(error), "upgrade gpudoctor, or use memray"].append(pid)
        for share in (share for pool in on_gpus for share in pool.shares):
            if self._allocators.get(share.pid) == {} and latest(share.held) > _SMALLEST_CONTEXT:
                lost[ALLOCATOR, _UNKNOWN_ALLOCATOR, "print torch.cuda.memory_summary()"].append(share.pid)
        return [
            Gap(f"{what} of pid {listing(pids, 4)}", why, fix, what)
            for (what, why, fix), pids in lost.items()
        ]


def _relatives_by_fork(pids: Sequence[int], table: Mapping[int, Process]) -> list[int]:
    """Only these can share anonymous pages, so the others' page tables are left alone."""
    forks = [pid for pid in pids if table[pid].forked and table[pid].python]
    parents = {table[pid].parent for pid in forks}
    return [pid for pid in pids if pid in parents or pid in forks]


def _name_strangers(proc: ProcFs, table: Mapping[int, Process], pools: Sequence[Pool]) -> None:
    """Only for a pool of which the others have enough to matter."""
    crowded = [
        pool
        for pool in pools
        if pool.limit and any(one.held >= _WORTH_NAMING * pool.limit for one in pool.strangers)
    ]
    for stranger in (one for pool in pools for one in pool.strangers if one.pid in table):
        stranger.name = table[stranger.pid].name
    if crowded:
        mark_orphans(crowded)
    for pool in pools:
        if pool.kind == "host" and pool.limit:
            pool.strangers = _host_strangers(proc, table, pool, _WORTH_NAMING * pool.limit)


def _host_strangers(proc: ProcFs, table: Mapping[int, Process], pool: Pool, least: float) -> list[Stranger]:
    own = {share.pid for share in pool.shares}
    if latest(pool.used) - sum(latest(share.held) - latest(share.shared) for share in pool.shares) < least:
        return []
    residents = ((pid, read_resident(proc, pid)) for pid in table if pid not in own)
    large = sorted(
        ((one.anonymous, pid) for pid, one in residents if one and one.anonymous >= least), reverse=True
    )
    return [
        Stranger(pid=pid, name=table[pid].name, held=held)
        for held, pid in large
        if pool.cgroup is None or tightest_limit(proc, pid).cgroup == pool.cgroup
    ][:_MOST_STRANGERS]
