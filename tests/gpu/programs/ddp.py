"""A DistributedDataParallel job whose ranks share one card. In attempt 0 its last rank meets a fault.

With --steps it checkpoints every step, resumes, and prints a digest of its final weights.
"""

import argparse
import hashlib
import os
import signal
import time
from pathlib import Path

import card

import gpudoctor

parser = argparse.ArgumentParser()
parser.add_argument("fault", choices=["none", "worker", "stop", "mismatch", "illegal-address"])
parser.add_argument("--steps", type=int)
parser.add_argument("--gloo-too", action="store_true", help="also reduce a tensor on the CPU, in one group")
parser.add_argument("--fork", action="store_true", help="call fork_and_monitor()")
options = parser.parse_args()

RANK = int(os.environ["RANK"])
FAULT_STEP = 5
ENDLESS = 10**9
CHECKPOINT = Path("checkpoint.pt")

# NCCL lets ranks share a GPU if it takes them for different hosts.
os.environ["NCCL_HOSTID"] = f"node{RANK}"
if options.fork:
    gpudoctor.fork_and_monitor(restart_delay=0.05)

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402


def fault_at(step):
    is_last_rank = int(os.environ["WORLD_SIZE"]) == RANK + 1
    return options.fault if is_last_rank and step == FAULT_STEP and gpudoctor.attempt() == 0 else None


class Batches(torch.utils.data.Dataset):
    def __getitem__(self, step):
        if fault_at(step) == "worker":
            time.sleep(600)
        return torch.randn(4, 64, generator=torch.Generator().manual_seed(8 * step + RANK))


def suffer(fault):
    if fault == "stop":
        os.kill(os.getpid(), signal.SIGSTOP)
    if fault == "mismatch":
        statistics = torch.zeros(1 << 20, device=card.DEVICE)
        dist.broadcast(statistics, src=0)
        statistics.sum().item()
    if fault == "illegal-address":
        card.touch_illegal_address()


def backend():
    if not card.ON_CARD:
        return "gloo"
    return "cpu:gloo,cuda:nccl" if options.gloo_too else "nccl"


def train_step(model, optimizer, batch):
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def resume(layer):
    """Load the checkpoint if there is one, and return the first step to take."""
    if not CHECKPOINT.exists():
        return 0
    saved = torch.load(CHECKPOINT)
    layer.load_state_dict(saved["weights"])
    return saved["step"] + 1


def save(layer, step):
    torch.save({"step": step, "weights": layer.state_dict()}, CHECKPOINT.with_suffix(".tmp"))
    CHECKPOINT.with_suffix(".tmp").replace(CHECKPOINT)


def main():
    card.start()
    dist.init_process_group(backend())
    torch.manual_seed(0)
    layer = torch.nn.Linear(64, 64).to(card.DEVICE)
    steps = range(resume(layer), options.steps or ENDLESS)
    model = torch.nn.parallel.DistributedDataParallel(layer)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = torch.utils.data.DataLoader(
        Batches(),
        batch_size=None,
        sampler=steps,
        num_workers=2,
        pin_memory=card.ON_CARD,
        multiprocessing_context="fork",
    )
    batches = iter(loader)
    for step in steps:
        if options.gloo_too:
            dist.all_reduce(torch.ones(1))
        if step == FAULT_STEP:
            card.ready(RANK)
        suffer(fault_at(step))
        loss = train_step(model, optimizer, next(batches).to(card.DEVICE))
        if RANK == 0 and options.steps:
            save(layer, step)
        if RANK == 0 and (options.steps or step < FAULT_STEP):
            print(f"attempt {gpudoctor.attempt()} step {step} loss {loss:.4f}", flush=True)
    if RANK == 0:
        print("weights", hashlib.sha256(repr(layer.weight.tolist()).encode()).hexdigest(), flush=True)
        CHECKPOINT.unlink()
    dist.barrier()
    dist.destroy_process_group()


main()
