"""One shard never opens, so one worker never delivers, so one rank never reaches the all-reduce."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from gpudoctor.demo.programs.loop import FAULT_STEP, RANK, join, ready


class Shards:
    def __init__(self, shards: list[Path]) -> None:
        self.shards = shards

    def __len__(self) -> int:
        return len(self.shards)

    def __getitem__(self, index: int) -> torch.Tensor:
        with open(self.shards[index], "rb") as shard:
            return torch.tensor(list(shard.read())).float()


def write_shards() -> list[Path]:
    shards = [Path(f"shard-{RANK}-{number:02}.bin") for number in range(16)]
    for number, shard in enumerate(shards):
        if (RANK, number) == (1, FAULT_STEP):
            os.mkfifo(shard)  # Like a file on a dead mount, it never opens.
        else:
            shard.write_bytes(bytes(range(16)))
    return shards


def get_batch(batches: Iterator[torch.Tensor]) -> torch.Tensor:
    return next(batches)


def main() -> None:
    join()
    model = DistributedDataParallel(torch.nn.Linear(16, 1))
    batches = iter(DataLoader(Shards(write_shards()), num_workers=2))
    for step in itertools.count():
        if step == FAULT_STEP:
            ready()
        model(get_batch(batches)).square().mean().backward()


main()
