"""Where a supervised job runs. The supervisor looks at a job and clears up after it only through a site."""

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol

from gpudoctor.injob.children import Children
from gpudoctor.injob.signals import Signals
from gpudoctor.model.evidence import Evidence
from gpudoctor.model.gpus import Driver, Gpu
from gpudoctor.model.supervision import Notice
from gpudoctor.model.wording import listing, size
from gpudoctor.probes.nvml import read_driver
from gpudoctor.probes.procfs import ProcFs

if TYPE_CHECKING:
    from gpudoctor.collect.live import Look

_SECONDS_FOR_MEMORY = 30.0
_MEMORY_SLACK = 256 << 20  # Less than the smallest context.


class Site(Protocol):
    def look(self, job: int, how: "Look") -> list[Evidence]:
        """One look at everything that the process `job` has started. It is called in a helper process."""

    def clear_up(self) -> str | None:
        """End every process of the attempt. Returns why no other attempt can run here, if so."""

    def await_gpus(self) -> Iterator[Notice]:
        """Wait until the memory of the last attempt has been given back."""


class ThisNode:
    def __init__(self, children: Children, signals: Signals) -> None:
        self._children = children
        self._signals = signals
        self._at_start = {gpu.index: gpu for gpu in read_driver().gpus}

    def look(self, job: int, how: "Look") -> list[Evidence]:
        from gpudoctor.collect.live import observe

        return observe(job, how)

    def clear_up(self) -> str | None:
        if left := self._children.end_all(self._signals):
            return f"pid {listing(left)} survived SIGKILL and may still hold a GPU"
        return None if self._signals.stop else self._broken_gpu(read_driver())

    def await_gpus(self) -> Iterator[Notice]:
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

    def _memory_held(self) -> str:
        amounts = {gpu.index: self._still_held(gpu) for gpu in read_driver().gpus}
        return listing(f"{size(held)} on GPU {index}" for index, held in amounts.items() if held)

    def _broken_gpu(self, driver: Driver) -> str | None:
        """One that was broken before the job began is somebody else's, unless there is no other."""
        broken = {gpu.index: need for gpu in driver.gpus if (need := _need(gpu))}
        for index, need in broken.items():
            if len(broken) == len(driver.gpus) or not _need(self._at_start.get(index, Gpu(index=index))):
                return f"GPU {index} is not fit for another attempt: {need}"
        return None

    def _still_held(self, gpu: Gpu) -> int:
        """What is in use beyond the start, and belongs to no live process."""
        before = self._at_start.get(gpu.index)
        if before is None or gpu.memory_used is None or before.memory_used is None:
            return 0
        neighbours = sum(client.memory or 0 for client in gpu.clients or () if ProcFs().process(client.pid))
        held = gpu.memory_used - max(before.memory_used, neighbours)
        return held if held > _MEMORY_SLACK else 0


def _need(gpu: Gpu) -> str | None:
    return gpu.recovery or ("reset it" if gpu.fault in ("lost", "reset-required") else None)
