"""Nothing is wrong: rank 0 evaluates alone for ten minutes while the other waits."""

import time

import torch

from gpudoctor.demo.programs.loop import train


def evaluate() -> None:
    model, end = torch.nn.Linear(64, 64), time.monotonic() + 600
    while time.monotonic() < end:
        model(torch.randn(4096, 64))


train(evaluate, culprit=0)
