"""One rank takes a branch with a barrier in it while the others all-reduce."""

import torch.distributed as dist

from gpudoctor.demo.programs.loop import train


def end_epoch_early() -> None:
    dist.barrier()


train(end_epoch_early, culprit=2)
