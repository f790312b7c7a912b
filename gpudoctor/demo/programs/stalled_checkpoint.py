"""Rank 0 saves a checkpoint to storage that has stalled."""

import os

import torch

from gpudoctor.demo.programs.loop import train


def save() -> None:
    os.mkfifo("step-5.pt")
    torch.save({"weights": torch.ones(64)}, "step-5.pt")


train(save, culprit=0)
