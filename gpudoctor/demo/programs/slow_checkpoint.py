"""Rank 0 writes a checkpoint to slow storage at every fifth step."""

import time

import torch

from gpudoctor.demo.programs.loop import RANK, paced_steps


class SlowFile:
    def write(self, data: bytes) -> int:
        time.sleep(len(data) / 2e6)
        return len(data)

    def flush(self) -> None:
        pass


weights = torch.ones(250_000)
for step in paced_steps():
    if RANK == 0 and step % 5 == 0:
        torch.save(weights, SlowFile())
