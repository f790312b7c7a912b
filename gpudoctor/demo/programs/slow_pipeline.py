"""A healthy pipeline: the last stage spends nearly all its time waiting in recv."""

import itertools
import time

import torch
import torch.distributed as dist

from gpudoctor.demo.programs.loop import RANK, join, ready

join()
activations = torch.ones(64)
for step in itertools.count():
    if RANK == 0:
        time.sleep(0.2)
        dist.send(activations, 1)
    else:
        dist.recv(activations, 0)
    if step == 1:
        ready()
