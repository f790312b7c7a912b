"""Rank 2 takes three times as long over its batches."""

import time

from gpudoctor.demo.programs.loop import RANK, paced_steps


def augment() -> None:
    time.sleep(0.3 if RANK == 2 else 0.1)


for _ in paced_steps():
    augment()
