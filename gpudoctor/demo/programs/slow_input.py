"""Nothing is wrong, though every stack sample finds the ranks waiting for a batch."""

import time

from torch.utils.data import DataLoader

from gpudoctor.demo.programs.loop import train


class Slow:
    def __len__(self) -> int:
        return 1_000_000

    def __getitem__(self, index: int) -> int:
        if index >= 80:
            time.sleep(0.3)
        return index


train(batches=DataLoader(Slow(), batch_size=16, num_workers=1))
