"""A process that holds 2 GiB on the card, and waits for a forked DataLoader worker that is stuck.

Usage: trainer.py [unnamed | guard_forks | close_gpu_fds]. Workers are unnamed in torch before 2.5.
"""

import ctypes
import sys
import time

import card
import torch

import gpudoctor

PR_SET_NAME = 15


class Stuck(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        if "unnamed" in sys.argv:
            ctypes.CDLL(None).prctl(PR_SET_NAME, b"python")
        card.note_fork()
        card.ready("worker")
        time.sleep(600)


if "guard_forks" in sys.argv:
    gpudoctor.guard_forks()
card.start(allocate=2 << 30)
prepare = gpudoctor.close_gpu_fds if "close_gpu_fds" in sys.argv else None
list(
    torch.utils.data.DataLoader(
        Stuck(), num_workers=1, multiprocessing_context="fork", worker_init_fn=prepare
    )
)
