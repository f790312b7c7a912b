"""A rank wants a file lock that another program holds."""

import fcntl
import subprocess

from gpudoctor.demo.programs.loop import RANK, train


def update_index() -> None:
    with open("index.lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)


if RANK == 1:
    with open("index.lock", "w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        subprocess.Popen(["sleep", "3600"], pass_fds=[held.fileno()])
train(update_index)
