"""Rank 0 prints to a log shipper that has stopped reading."""

import os
import subprocess

from gpudoctor.demo.programs.loop import train


def log_weights() -> None:
    read_end, write_end = os.pipe()
    subprocess.Popen(["sleep", "3600"], stdin=read_end)
    os.close(read_end)
    os.dup2(write_end, 1)
    print("0.0 " * 100_000, flush=True)


train(log_weights, culprit=0)
