"""Rank 1 is pinned to a CPU that three other processes keep busy."""

import os
import subprocess
import time

from gpudoctor.demo.programs.loop import RANK, paced_steps


def launch_kernels() -> None:
    until = time.thread_time() + 0.05
    while time.thread_time() < until:
        pass


*spare, crowded = sorted(os.sched_getaffinity(0))
os.sched_setaffinity(0, [crowded] if RANK == 1 or not spare else spare)
if RANK == 1:
    neighbours = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(3)]
for _ in paced_steps():
    launch_kernels()
