"""`gpudoctor fds` beside `fuser -v` and `lsof`, on 2,000 processes with 100 descriptors each. Needs root."""

import os
import socket
import subprocess
import sys
import tempfile

from benchmarks.measure import GPUDOCTOR, compare, show
from tests.support.sandbox import can_sandbox, run_in_sandbox

PROCESSES = 2000
DESCRIPTORS = 100
ONE_HOLDER_IN = 100
DEVICES = ["/dev/nvidia0", "/dev/nvidia1", "/dev/nvidiactl", "/dev/nvidia-uvm"]


def start_crowd(folder: str) -> list[int]:
    """Each process has pipes, sockets, /dev/null, files that all share and files of its own."""
    shared = []
    for number in range((DESCRIPTORS - 3 - 7) // 6):
        shared += [*os.pipe(), *(end.detach() for end in socket.socketpair())]
        shared += [os.open(os.devnull, os.O_RDONLY), os.open(f"{folder}/shard-{number}", os.O_CREAT)]
    holders = []
    for number in range(PROCESSES):
        holds = number % ONE_HOLDER_IN == 0
        own = [os.open(f"{folder}/{number}-{file}.log", os.O_CREAT) for file in range(7 - holds)]
        own += [os.open(DEVICES[0], os.O_RDWR)] if holds else []
        child = subprocess.Popen(["sleep", "infinity"], pass_fds=shared + own)
        holders += [child.pid] if holds else []
        for fd in own:
            os.close(fd)
    return holders


def measure() -> None:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        holders = start_crowd(folder)
        found = subprocess.run([GPUDOCTOR, "fds", "--pids"], capture_output=True).stdout
        assert list(map(int, found.split())) == holders
        costs = compare(
            {
                "fds": [GPUDOCTOR, "fds"],
                "drop-in": [GPUDOCTOR, "fuser", "-v", *DEVICES],
                "fuser": ["fuser", "-v", *DEVICES],
            },
            rounds=7,
        ) | compare({"lsof": ["lsof", "-nPw", *DEVICES]}, rounds=1)
    fds, fuser = costs["fds"], costs["fuser"]
    detail = f"{fds.seconds:.2f} s against {fuser.seconds:.2f} s, {len(os.sched_getaffinity(0))} cores"
    show("fds / fuser -v, wall time", fds.seconds / fuser.seconds, at_most=0.8, detail=detail)
    show("gpudoctor fuser -v / fuser -v, wall time", costs["drop-in"].seconds / fuser.seconds)
    show("fds / lsof, wall time", fds.seconds / costs["lsof"].seconds)
    show("fds, peak memory", fds.megabytes, " MB", at_most=100)


if __name__ == "__main__":
    if not can_sandbox():
        sys.exit("This benchmark needs root, to make a namespace with stand-in GPUs.")
    run_in_sandbox(measure)
