"""Three ranks play one scene after another, so that a single job serves many tests.

usage: scenes.py TIMEOUT_SECONDS. Scene N begins when the file scene-N names it. A rank writes in-N-RANK on
reaching its place, and stays there until the file end-N exists. All but the last two scenes can be ended.
"""

import datetime
import itertools
import os
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
DEVICE = torch.device("cuda", RANK)
LONG = datetime.timedelta(hours=1)


def wait_for_file(name):
    while not Path(name).exists():
        time.sleep(0.1)


def ones(*shape, dtype=torch.float32):
    return torch.ones(*shape, dtype=dtype, device=DEVICE)


def reduce(group=None):
    loss = ones(1)
    dist.all_reduce(loss, group=group)
    return loss.item()


class Scenes:
    def __init__(self):
        self.number = 0
        self.left, self.right = dist.new_group([0, 1], timeout=LONG), dist.new_group([1, 2], timeout=LONG)
        self.first, self.second = dist.new_group(timeout=LONG), dist.new_group(timeout=LONG)
        self.hasty = dist.new_group(timeout=LONG)
        self.gloo = dist.new_group(backend="gloo", timeout=LONG)
        for group in (None, self.first, self.second, self.hasty):
            reduce(group)
        if RANK != 2:
            reduce(self.left)
        if RANK != 0:
            reduce(self.right)

    def arrive(self):
        Path(f"in-{self.number}-{RANK}").touch()

    def stay(self):
        wait_for_file(f"end-{self.number}")

    def has_ended(self, group=None, device=DEVICE):
        """Whether rank 0 has seen the scene's end."""
        flag = torch.tensor([int(RANK == 0 and Path(f"end-{self.number}").exists())], device=device)
        dist.all_reduce(flag, group=group)
        return flag.item()

    def healthy(self):
        self.arrive()
        while not self.has_ended():
            time.sleep(0.02)

    def healthy_on_gloo(self):
        self.arrive()
        while not self.has_ended(self.gloo, "cpu"):
            time.sleep(0.02)

    def pipeline(self):
        """Only sends and receives, and the middle rank makes twice as many."""
        self.arrive()
        ended = False
        while not ended:
            flag = torch.tensor([int(Path(f"end-{self.number}").exists())], device=DEVICE)
            if RANK > 0:
                dist.recv(flag, src=RANK - 1)
            if RANK < RANKS - 1:
                dist.send(flag, dst=RANK + 1)
            ended = flag.item()
            time.sleep(0.02)

    def batches(self):
        """Ranks 0 and 1 exchange some batches, so the ranks' counts of transfers differ."""
        for _ in range(3 if RANK != 2 else 0):
            swap = [dist.P2POp(dist.isend, ones(1), 1 - RANK), dist.P2POp(dist.irecv, ones(1), 1 - RANK)]
            for work in dist.batch_isend_irecv(swap):
                work.wait()
        self.late()

    def late(self):
        self.arrive()
        if RANK == 1:
            self.stay()
        reduce()

    def late_on_gloo(self):
        self.arrive()
        if RANK == 1:
            self.stay()
        dist.all_reduce(torch.ones(1), group=self.gloo)

    def transitive(self):
        """Rank 0 waits for rank 1, which waits for rank 2 in another group."""
        self.arrive()
        if RANK == 2:
            self.stay()
        if RANK != 0:
            reduce(self.right)
        if RANK != 2:
            reduce(self.left)

    def swapped(self):
        """Rank 1 uses two groups in the other order. A thread ends the deadlock by making the second call."""
        early, late = (self.second, self.first) if RANK == 1 else (self.first, self.second)
        rescue = threading.Thread(target=self.rescue, args=(late,))
        rescue.start()
        self.arrive()
        reduce(early)
        rescue.join()

    def rescue(self, group):
        self.stay()
        torch.cuda.set_device(DEVICE)
        with torch.cuda.stream(torch.cuda.Stream()):
            reduce(group)

    def varied(self):
        """Calls of many kinds and shapes, then a dump for comparison while rank 1 is late."""
        dist.all_reduce(ones(2, 3, dtype=torch.bfloat16))
        dist.broadcast(ones(1, 2, 1, 2, 1, 2, 1, 2, 3), src=1)  # More sizes than an entry has room for.
        dist.all_gather_into_tensor(ones(6), ones(2))
        dist.reduce_scatter_tensor(ones(2), ones(6))
        dist.all_reduce(torch.ones(5, dtype=torch.int64), group=self.gloo)
        dist.barrier()
        if RANK != 1:
            dist.all_reduce(ones(4, 5), async_op=True)
        self.arrive()
        self.stay()
        dump_recorders()
        if RANK == 1:
            dist.all_reduce(ones(4, 5))
        torch.cuda.synchronize()

    def mismatch(self):
        self.arrive()
        loss = ones(1)
        if RANK == 1:
            dist.broadcast(loss, src=0)
        else:
            dist.all_reduce(loss)
        loss.item()

    def timeout(self):
        """Shortened only now, since a rank that starts slowly would use it up."""
        short = datetime.timedelta(seconds=float(sys.argv[1]))
        dist.distributed_c10d._set_pg_timeout(short, self.hasty)
        self.arrive()
        if RANK == 1:
            time.sleep(3600)
        reduce(self.hasty)


def dump_recorders():
    """Write torch's own dump of each backend's recorder, without the stack traces that make it slow."""
    c10d = torch._C._distributed_c10d
    if torch.__version__ >= "2.15":
        gpu = c10d._dump_fr_trace(includeStackTraces=False, backend="nccl2")
    else:
        gpu = c10d._dump_nccl_trace(includeStackTraces=False)
    Path(f"gpu-dump-{RANK}").write_bytes(gpu)
    if hasattr(c10d, "_dump_fr_trace"):
        Path(f"gloo-dump-{RANK}").write_bytes(c10d._dump_fr_trace(includeStackTraces=False))


def main():
    torch.cuda.set_device(DEVICE)
    dist.init_process_group("nccl", timeout=LONG)
    scenes = Scenes()
    Path(f"ready-{RANK}").write_text(str(os.getpid()))
    for scenes.number in itertools.count():
        wait_for_file(f"scene-{scenes.number}")
        getattr(scenes, Path(f"scene-{scenes.number}").read_text())()
        Path(f"out-{scenes.number}-{RANK}").touch()


main()
