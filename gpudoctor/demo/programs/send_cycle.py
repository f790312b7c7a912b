"""Every rank of an mp.spawn job sends before it receives."""

import torch
import torch.distributed as dist

from gpudoctor.demo.programs.loop import ready

RANKS = 3


def pass_round(rank: int) -> None:
    dist.init_process_group("gloo", store=dist.FileStore("store", RANKS), rank=rank, world_size=RANKS)
    dist.barrier()
    ready(rank)
    dist.send(torch.ones(64), (rank + 1) % RANKS)
    dist.recv(torch.ones(64), (rank - 1) % RANKS)


if __name__ == "__main__":
    torch.multiprocessing.spawn(pass_round, nprocs=RANKS)
