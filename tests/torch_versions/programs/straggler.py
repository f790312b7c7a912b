"""Three ranks reduce a loss at each step, and rank 1 comes 0.2 s late."""

import itertools
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

RANK = int(os.environ["RANK"])


def augment():
    time.sleep(0.3 if RANK == 1 else 0.1)


torch.cuda.set_device(RANK)
dist.init_process_group("nccl")
for step in itertools.count():
    augment()
    loss = torch.ones(1, device="cuda")
    dist.all_reduce(loss)
    loss.item()
    if step == 0:
        Path(f"ready-{RANK}").write_text(str(os.getpid()))
