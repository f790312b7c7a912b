"""A build that was killed yesterday left its lock file behind."""

import os
import time
from pathlib import Path

from torch.utils.cpp_extension import load_inline

from gpudoctor.demo.programs.loop import train


def load_kernels() -> None:
    lock = Path("extensions/lock").absolute()
    lock.parent.mkdir()
    lock.touch()
    os.utime(lock, (time.time() - 86400,) * 2)
    load_inline("kernels", "int one() { return 1; }", functions=["one"], build_directory=str(lock.parent))


train(load_kernels)
