"""What `gpudoctor run` costs a healthy job, and how soon it has a hung one training again."""

import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.measure import GPUDOCTOR, show

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
ROUNDS = 3
SECONDS_PER_LOOK = 32  # At the default pace.
HEALTHY_SECONDS = SECONDS_PER_LOOK + 4
TIMEOUT, HANG_AFTER = 30, 24  # They stand for NCCL's 600 s and our default, which falls just before it.

JOB = """
import datetime, os, signal, sys, time
import gpudoctor, torch, torch.distributed as dist

mode, seconds = sys.argv[1], float(sys.argv[2])
rank, first = int(os.environ["RANK"]), gpudoctor.attempt() == 0
# Without a store of its own, an attempt that torchrun has restarted reads its predecessor's addresses.
dist.init_process_group(
    "gloo", store=gpudoctor.attempt_store(), rank=rank, world_size=2, timeout=datetime.timedelta(seconds=seconds)
)
model, start, steps = torch.nn.Linear(512, 512), time.time(), 0
go_on = torch.ones(1)
while go_on:
    model(torch.ones(256, 512)).sum().backward()
    steps += 1
    if mode != "healthy" and rank == 1:
        print("stopped" if first else "resumed", time.time(), flush=True)
        if first and mode == "deaf":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if first:
            time.sleep(9999)
    go_on[0] = mode == "healthy" and time.time() - start < seconds
    dist.all_reduce(go_on, dist.ReduceOp.MIN)
if rank == 0:
    print("pace", (time.time() - start) / steps)
dist.barrier()
dist.destroy_process_group()
"""


def figures(folder: Path, *command: object) -> dict[str, float]:
    done = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return {name: float(value) for name, value in re.findall(r"(stopped|resumed|pace) (\S+)", done.stdout)}


def slowdown(folder: Path) -> None:
    job = [*TORCHRUN, "job.py", "healthy", HEALTHY_SECONDS]
    bare, supervised = [], []
    for _ in range(ROUNDS):
        bare.append(figures(folder, *job)["pace"])
        supervised.append(figures(folder, GPUDOCTOR, "run", "--", *job)["pace"])
    percent = 100 * (statistics.median(supervised) / statistics.median(bare) - 1)
    noise = 100 * (max(bare) / min(bare) - 1)
    show(
        "slowdown of a healthy job's steps",
        percent,
        "%",
        at_most=2,
        detail=f"bare runs differ by {noise:.1f}%",
    )


def own_cpu(folder: Path) -> None:
    """The most that looking can take from a job that uses every core. Unlike the slowdown, it is steady."""

    def used() -> float:
        helpers = [one for one in supervisor.children() if one.name() in ("gpudoctor-watch", "output-relay")]
        return sum(sum(one.cpu_times()[:4]) for one in (supervisor, *helpers))

    command = [GPUDOCTOR, "run", "--", *TORCHRUN, "job.py", "healthy", "999"]
    with psutil.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as supervisor:
        time.sleep(1.3 * SECONDS_PER_LOOK)
        before = used()
        time.sleep(SECONDS_PER_LOOK)
        share = (used() - before) / (SECONDS_PER_LOOK)
        supervisor.terminate()
    show("CPU that supervision uses, of one core", 100 * share, "%")


def recovery(folder: Path, mode: str, what: str) -> None:
    job = ["job.py", mode, TIMEOUT]
    theirs = figures(folder, *TORCHRUN, "--max-restarts", 1, *job)
    ours = figures(folder, GPUDOCTOR, "run", "--hang-after", HANG_AFTER, "--", *TORCHRUN, *job)
    slow, quick = (run["resumed"] - run["stopped"] for run in (theirs, ours))
    detail = f"{quick:.1f} s against {slow:.1f} s, timeout {TIMEOUT} s, --hang-after {HANG_AFTER}"
    show(f"{what} to training again, beside torchrun", quick / slow, detail=detail)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "job.py").write_text(JOB)
        slowdown(folder)
        own_cpu(folder)
        recovery(folder, "hang", "hang")
        recovery(folder, "deaf", "hang that ignores SIGTERM")


if __name__ == "__main__":
    main()
