"""Rank 0 waits for rank 1 in one group, which waits for the sleeping rank 2 in another."""

import time

import torch
import torch.distributed as dist

from gpudoctor.demo.programs.loop import FAULT_STEP, RANK, join, ready

join()
groups = [
    (ranks, dist.new_group(ranks, group_desc=name)) for name, ranks in (("tensor", [1, 2]), ("data", [0, 1]))
]
for step in range(1000):
    if step == FAULT_STEP:
        ready()
        if RANK == 2:
            time.sleep(3600)
    for ranks, group in groups:
        if RANK in ranks:
            dist.all_reduce(torch.ones(64), group=group)
