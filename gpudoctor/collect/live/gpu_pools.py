"""Join what NVML and torch's allocators say about the GPUs of a job."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from gpudoctor.diagnose.holders.visible_devices import order_is_known, visible_gpus
from gpudoctor.model.curves import Curve
from gpudoctor.model.gpus import Driver, Gpu
from gpudoctor.model.memory import Allocator, Pool, Share, Stranger
from gpudoctor.model.process import Process
from gpudoctor.probes.gpu.nvml import SECONDS, read_driver
from gpudoctor.probes.gpu.nvml_memory import memory_readings
from gpudoctor.probes.job.memory.gauges import Recording
from gpudoctor.probes.window import Window

_MOST_STRANGERS = 4


class GpuCurves(NamedTuple):
    driver: Driver  # As the look began.
    used: dict[int, Curve]  # By GPU.
    held: dict[tuple[int, int], Curve]  # By GPU and pid.


def watch_gpu_memory(pids: Collection[int], window: Window, every: float) -> GpuCurves:
    """It can block: use a child."""
    driver = read_driver(SECONDS)
    sound = [gpu for gpu in driver.gpus if not gpu.fault]
    # In a container NVML may know the job by other pids, and then any GPU may be its.
    watched = [gpu for gpu in sound if _lists_any(gpu, pids)] or sound
    used: dict[int, Recording] = defaultdict(lambda: Recording(window))
    held: dict[tuple[int, int], Recording] = defaultdict(lambda: Recording(window))
    for gpu in memory_readings([gpu.index for gpu in watched], window, every) if watched else ():
        if gpu.memory_used is not None:
            used[gpu.index].add(gpu.memory_used)
        for client in gpu.clients or ():
            if client.pid in pids and client.memory is not None:
                held[gpu.index, client.pid].add(client.memory)
    return GpuCurves(
        driver,
        {index: recording.finished() for index, recording in used.items()},
        {key: recording.finished() for key, recording in held.items()},
    )


def gpu_pools(
    processes: Mapping[int, Process], curves: GpuCurves, allocators: Mapping[int, Mapping[int, Allocator]]
) -> list[Pool]:
    """A pool for each GPU on which one of a job's processes has memory."""
    shares: dict[int, dict[int, Share]] = defaultdict(dict)
    for (index, pid), held in curves.held.items():
        if pid in processes:
            shares[index][pid] = Share(pid=pid, held=held)
    for pid in allocators.keys() & processes.keys():
        for ordinal, allocator in allocators[pid].items():
            if (card := _index_of(ordinal, processes[pid], curves.driver.gpus)) is not None:
                shares[card].setdefault(pid, Share(pid=pid)).allocator = allocator
    if not shares and curves.driver.gpus:  # Nothing ties the job to a card, so torch's figures stand alone.
        return gpu_pools(processes, GpuCurves(Driver(state="absent"), {}, {}), allocators)
    gpus = {gpu.index: gpu for gpu in curves.driver.gpus}
    pools = []
    for index, own in sorted(shares.items()):
        pool = Pool(kind="gpu", gpu=index, shares=list(own.values()))
        # Under MIG, the card's figures are not those of the job's slice.
        if (gpu := gpus.get(index)) and not gpu.instances and index in curves.used:
            pool.limit, pool.used = gpu.memory_total, curves.used[index]
            if all(share.held for share in pool.shares):  # Or one of the "strangers" is the job itself.
                pool.strangers = _strangers(gpu, processes)
        pools.append(pool)
    return pools


def mark_orphans(pools: Collection[Pool]) -> None:
    """Ask `fds` which of the GPUs' other holders are orphans."""
    from gpudoctor.collect.node.holders import find_holders
    from gpudoctor.model.holders import Selection

    holders = {holder.pid: holder for holder in find_holders(Selection()).holders}
    for stranger in (stranger for pool in pools for stranger in pool.strangers):
        if holder := holders.get(stranger.pid):
            stranger.orphan = holder.orphan


def _lists_any(gpu: Gpu, pids: Collection[int]) -> bool:
    return any(client.pid in pids for client in gpu.clients or ())


def _index_of(ordinal: int, process: Process, gpus: list[Gpu]) -> int | None:
    """NVML's index for a process's `cuda:ordinal`, if that can be told. Without NVML, the ordinal has to do."""
    listed = [gpu.index for gpu in gpus if _lists_any(gpu, [process.pid])]
    if len(listed) == 1:  # This also holds for a job that set CUDA_VISIBLE_DEVICES after it had started.
        return listed[0]
    setting = (process.environment or {}).get("CUDA_VISIBLE_DEVICES")
    if not order_is_known(setting, gpus):
        return None
    visible = visible_gpus(setting, gpus or [Gpu(index=index) for index in range(64)])
    return visible[ordinal] if ordinal < len(visible) else ordinal


def _strangers(gpu: Gpu, own: Collection[int]) -> list[Stranger]:
    others = [
        Stranger(pid=one.pid, held=one.memory)
        for one in gpu.clients or ()
        if one.memory and one.pid not in own
    ]
    return sorted(others, key=lambda one: -one.held)[:_MOST_STRANGERS]
