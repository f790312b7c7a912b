"""The training loop that the programs share."""

import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist

FAULT_STEP = 5
KERNEL_SECONDS = 0.1
RANK = int(os.environ.get("RANK", "0"))


def ready(rank: int = RANK) -> None:
    """Tell the launcher that this rank has reached the point of the scenario."""
    Path(f"ready-{rank}").touch()


def join() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")


def train(
    fault: Callable[[], object] = lambda: None, culprit: int = 1, batches: Iterable[object] | None = None
) -> None:
    """All-reduce for ever, but have `culprit` call `fault` on the way."""
    join()
    stream = iter(itertools.count() if batches is None else batches)
    for step in itertools.count():
        if step == FAULT_STEP:
            ready()
            if culprit == RANK:
                fault()
        next(stream)
        dist.all_reduce(torch.ones(64))


def paced_steps() -> Iterator[int]:
    """Count the steps of a job that never hangs. After each, a sleep stands in for the GPU's work."""
    join()
    for step in itertools.count():
        yield step
        time.sleep(KERNEL_SECONDS)
        dist.all_reduce(torch.ones(64))
        if step == 0:
            ready()
