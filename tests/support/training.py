"""A small data-parallel job that checkpoints every step, resumes, and suffers the faults that it is told to.

    training.py FOLDER [--fork] [FAULT...]

Rank 1 meets the first fault in attempt 0, the second in attempt 1, and so on, each some steps later.
Rank 0 prints a digest of the final weights.
"""

import hashlib
import os
import signal
import sys
import time
from pathlib import Path

import gpudoctor

if "--fork" in sys.argv:
    gpudoctor.fork_and_monitor(restart_delay=0.05)

import torch
import torch.distributed as dist

STEPS = 12
RANK = int(os.environ["RANK"])
FAULTS = [word for word in sys.argv[2:] if not word.startswith("--")]


def fault_at(step):
    attempt = gpudoctor.attempt()
    return FAULTS[attempt] if RANK == 1 and attempt < len(FAULTS) and step == 3 * (attempt + 1) else None


class Batches(torch.utils.data.Dataset):
    def __getitem__(self, step):
        if fault_at(step) == "stuck-worker":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            time.sleep(9999)
        return step, torch.randn(4, 8, generator=torch.Generator().manual_seed(2 * step + RANK))


def suffer(fault):
    if fault == "crash":
        raise RuntimeError("a passing fault")
    if fault == "sigkill":
        os.kill(os.getpid(), signal.SIGKILL)


def main():
    dist.init_process_group("gloo")
    store = gpudoctor.attempt_store()
    assert store.add("arrived", 1) <= dist.get_world_size(), "a key survived from an earlier attempt"
    attempts = [None] * dist.get_world_size()
    dist.all_gather_object(attempts, gpudoctor.attempt())
    assert len(set(attempts)) == 1, attempts

    torch.manual_seed(0)
    model = torch.nn.Linear(8, 1)
    checkpoint = Path(sys.argv[1], "checkpoint.pt")
    saved = torch.load(checkpoint) if checkpoint.exists() else {"next": 0, "model": model.state_dict()}
    model.load_state_dict(saved["model"])
    loader = torch.utils.data.DataLoader(
        Batches(),
        batch_size=None,
        sampler=range(saved["next"], STEPS),
        num_workers=1,
        worker_init_fn=gpudoctor.close_gpu_fds,
    )
    for step, batch in loader:
        suffer(fault_at(step))
        model.zero_grad()
        model(batch).square().mean().backward()
        with torch.no_grad():
            for parameter in model.parameters():
                dist.all_reduce(parameter.grad)
                parameter.sub_(0.05 * parameter.grad)
        if RANK == 0:
            torch.save({"next": step + 1, "model": model.state_dict()}, checkpoint.with_suffix(".tmp"))
            checkpoint.with_suffix(".tmp").replace(checkpoint)
            print(f"attempt {gpudoctor.attempt()} step {step}", flush=True)
    if RANK == 0:
        print("weights", hashlib.sha256(model.weight.detach().numpy().tobytes()).hexdigest(), flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
