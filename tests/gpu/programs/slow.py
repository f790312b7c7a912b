"""A DistributedDataParallel job whose ranks share one card. The file `fault` names what slows it down."""

import os
import time
from pathlib import Path

import card

RANK = int(os.environ["RANK"])
LOST_SECONDS = 0.4

# NCCL lets ranks share a GPU if it takes them for different hosts.
os.environ["NCCL_HOSTID"] = f"node{RANK}"

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402


def has_fault(name):
    return Path("fault").read_text() == name


class Batches(torch.utils.data.Dataset):
    def __getitem__(self, index):
        if has_fault("input"):
            time.sleep(LOST_SECONDS)
        return torch.randn(4, 64)


def augment():
    time.sleep(0.02 + LOST_SECONDS * (RANK == 1 and has_fault("rank")))


def main():
    card.start()
    dist.init_process_group("nccl" if card.ON_CARD else "gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64).to(card.DEVICE))
    loader = torch.utils.data.DataLoader(
        Batches(),
        batch_size=None,
        sampler=range(10**9),
        num_workers=1,
        pin_memory=card.ON_CARD,
        multiprocessing_context="fork",
    )
    for step, batch in enumerate(loader):
        augment()
        loss = model(batch.to(card.DEVICE)).square().mean()
        loss.backward()
        loss.item()
        if step == 2:
            card.ready(RANK)


main()
