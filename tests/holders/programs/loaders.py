"""A trainer that opens a GPU, prints its pid and its DataLoader worker's, and waits for a batch for ever.

Usage: loaders.py fork|spawn|forkserver [--unnamed], the flag being for torch before it named its workers.
"""

import ctypes
import os
import sys
import time

import torch


class Stuck(torch.utils.data.Dataset):
    def __init__(self, method, unnamed):
        self.method = method
        self.unnamed = unnamed

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if index > 0:
            time.sleep(1000)
        return os.getpid()

    def prepare(self, _):
        if self.method != "fork":  # It inherited nothing, so it decodes on the GPU instead.
            os.open("/dev/nvidia0", os.O_RDWR)
        if self.unnamed:
            ctypes.CDLL(None).prctl(15, b"python")


if __name__ == "__main__":
    os.open("/dev/nvidia0", os.O_RDWR)
    data = Stuck(sys.argv[1], "--unnamed" in sys.argv)
    loader = torch.utils.data.DataLoader(
        data, num_workers=1, multiprocessing_context=data.method, worker_init_fn=data.prepare
    )
    for batch in loader:
        print(os.getpid(), batch.item(), flush=True)
