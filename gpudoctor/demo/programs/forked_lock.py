"""A DataLoader worker was forked while a lock was held, and nothing in it can release its copy."""

import threading

from torch.utils.data import DataLoader

from gpudoctor.demo.programs.loop import FAULT_STEP, RANK, train

cache_lock = threading.Lock()


class Cached:
    def __len__(self) -> int:
        return 1000

    def __getitem__(self, index: int) -> int:
        if (RANK, index) == (1, FAULT_STEP):
            cache_lock.acquire()
        return index


with cache_lock:
    batches = iter(DataLoader(Cached(), num_workers=1, multiprocessing_context="fork"))
train(batches=batches)
