"""The code counts three ranks, and two were launched."""

import torch.distributed as dist

from gpudoctor.demo.programs.loop import RANK, ready

ready()
dist.init_process_group("gloo", rank=RANK, world_size=3)
