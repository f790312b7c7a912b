"""Every rank's DataLoader worker waits for a slow store."""

import time

from torch.utils.data import DataLoader

from gpudoctor.demo.programs.loop import paced_steps


class Images:
    def __len__(self) -> int:
        return 1_000_000

    def __getitem__(self, index: int) -> int:
        time.sleep(0.1)
        return index


batches = iter(DataLoader(Images(), batch_size=4, num_workers=1))
for _ in paced_steps():
    next(batches)
