"""Where a supervised job runs. The supervisor looks at a job and clears up after it only through a site."""

import os
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from gpudoctor.act.supervise.leftovers import end_orphans
from gpudoctor.collect.node.gpus import read_gpus
from gpudoctor.diagnose.processes.tree import ProcessTree
from gpudoctor.injob.children import Children
from gpudoctor.injob.signals import Signals
from gpudoctor.model.evidence import Evidence
from gpudoctor.model.gpus import Gpu
from gpudoctor.model.process import Process
from gpudoctor.model.supervision import Notice
from gpudoctor.model.wording import listing, size
from gpudoctor.probes.proc.procfs import ProcFs

if TYPE_CHECKING:
    from gpudoctor.collect.live.observe import Look

_SECONDS_FOR_MEMORY = 30.0
_MEMORY_SLACK = 256 << 20  # Less than the smallest context.


class ThisNode:
    """This node. `Allocation` widens it to many."""

    def __init__(self, children: Children, signals: Signals) -> None:
        self._children = children
        self._signals = signals
        self._at_start = self._read_gpus()

    def look(self, job: int, how: "Look") -> list[Evidence]:
        """One look at everything that the process `job` has started. It is called in a helper process."""
        return self.look_here(job, how)

    def look_here(self, job: int, how: "Look") -> list[Evidence]:
        """The same, but never beyond this node."""
        from gpudoctor.collect.live.observe import observe_targets
        from gpudoctor.collect.live.targets import add_relatives, find_targets

        proc = ProcFs()
        targets = find_targets(proc, job)
        add_relatives(targets.jobs, self._descendants(targets.table, os.getppid()))
        return observe_targets(proc, targets, how)

    def leftovers(self) -> list[Process]:
        """Return the processes that still run on this node, now that the job's first has ended."""
        self._children.collect()
        return [one for one in self._descendants(ProcFs().table(), os.getpid()) if not one.dead]

    def end_orphans(self) -> Iterator[Notice]:
        """What a success calls for in place of `clear_up`."""
        yield from end_orphans(self.leftovers)

    def ended_elsewhere(self) -> Iterator[Notice]:
        """Say what was ended, left running or out of reach on other nodes."""
        return iter(())

    def clear_up(self) -> str | None:
        """End every process of the attempt. Returns why no other attempt can run here, if so."""
        return self._end_processes() or (None if self._signals.stop else self._broken_gpu())

    def await_gpus(self) -> Iterator[Notice]:
        """Wait until the memory of the last attempt has been given back."""
        if not (held := self._memory_held()):
            return
        yield Notice(f"waiting for {held} to be given back")
        give_up = time.monotonic() + _SECONDS_FOR_MEMORY
        while not self._signals.stop and (held := self._memory_held()):
            if time.monotonic() > give_up:
                # Every process of ours has gone, so in the end it can only be a neighbour's.
                yield Notice(f"restarting although {held} is still in use; see `gpudoctor fds`")
                return
            self._signals.sleep(0.25)

    def _descendants(self, table: dict[int, Process], supervisor: int) -> Iterator[Process]:
        """Yield the attempt's processes. One that leaves its parent becomes the supervisor's child."""
        tree = ProcessTree(table)
        for child in tree.children(table[supervisor]):
            if child.pid not in self._children.spared and child.pid != os.getpid():
                yield child
                yield from tree.descendants(child)

    def _end_processes(self) -> str | None:
        left = self._children.end_all(self._signals)
        return f"pid {listing(left)} survived SIGKILL and may still hold a GPU" if left else None

    def _read_gpus(self) -> dict[str, list[Gpu]]:
        """By host. This node needs no name."""
        return {"": read_gpus()}

    def _memory_held(self) -> str:
        return listing(
            f"{size(held)} on {_name(host, gpu)}"
            for host, gpus in self._read_gpus().items()
            for gpu in gpus
            if (held := _still_held(_as_found(self._at_start.get(host, []), gpu), gpu))
        )

    def _broken_gpu(self) -> str | None:
        """Why a node's GPUs cannot take another attempt, if so."""
        for host, gpus in self._read_gpus().items():
            if obstacle := _newly_unfit(host, self._at_start.get(host, []), gpus):
                return obstacle
        return None


def _newly_unfit(host: str, at_start: list[Gpu], gpus: list[Gpu]) -> str | None:
    """A GPU that was broken before the job began is somebody else's, unless its node has no other."""
    if at_start and not gpus:
        return f"{host or 'this node'} is not fit for another attempt: NVML no longer lists any GPU"
    if len(gpus) < len(at_start):
        left = {gpu.uuid for gpu in gpus}
        for gpu in at_start:
            if not gpu.fault and gpu.uuid not in left:
                return f"{_name(host, gpu)} is not fit for another attempt: NVML no longer lists it"
    none_fit = all(_need(gpu) for gpu in gpus if gpu.fault != "denied")
    for gpu in gpus:
        before = _as_found(at_start, gpu)
        need = _need(gpu)
        if need and (none_fit or not _need(before)):
            return f"{_name(host, gpu)} is not fit for another attempt: {need}"
        if gpu.fault == "unknown-error" and before.uuid:
            return f"{_name(host, gpu)} is not fit for another attempt: NVML can no longer reach it"
    return None


def _as_found(at_start: list[Gpu], gpu: Gpu) -> Gpu:
    return next((one for one in at_start if one.index == gpu.index), Gpu(index=gpu.index))


def _still_held(before: Gpu, now: Gpu) -> int:
    """What is in use beyond the start, and belongs to no live process."""
    if now.memory_used is None or before.memory_used is None:
        return 0
    if now.memory_manager != "driver":
        return 0  # The operating system keeps pages until they are wanted, so waiting frees nothing.
    neighbours = sum(client.memory or 0 for client in now.clients or ())
    held = now.memory_used - max(before.memory_used, neighbours)
    return held if held > _MEMORY_SLACK else 0


def _need(gpu: Gpu) -> str | None:
    return gpu.recovery or ("reset it" if gpu.fault in ("lost", "reset-required") else None)


def _name(host: str, gpu: Gpu) -> str:
    return f"GPU {gpu.index} of {host}" if host else f"GPU {gpu.index}"
