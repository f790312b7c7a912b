"""Three ranks make each kind of call, and write what they received to results-RANK.json."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

RANK = int(os.environ["RANK"])
RANKS = 3
DEVICE = torch.device("cuda", RANK)


def tensor(*values):
    return torch.tensor(values, device=DEVICE)


def collectives():
    total = torch.full((2,), RANK + 0.5, device=DEVICE)
    largest, sent, at_root = tensor(RANK), tensor(RANK), tensor(RANK)
    gathered, share, swapped = tensor(0, 0, 0), tensor(0), tensor(0, 0, 0)
    dist.all_reduce(total)
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    dist.broadcast(sent, src=1)
    dist.reduce(at_root, dst=0)
    dist.all_gather_into_tensor(gathered, tensor(RANK))
    dist.reduce_scatter_tensor(share, tensor(1, 2, 3))
    dist.all_to_all_single(swapped, tensor(10 * RANK, 10 * RANK + 1, 10 * RANK + 2))
    dist.barrier()
    received = {
        "all_reduce": total,
        "maximum": largest,
        "broadcast": sent,
        "reduce": at_root,
        "all_gather": gathered,
        "reduce_scatter": share,
        "all_to_all": swapped,
    }
    return {name: values.tolist() for name, values in received.items()}


def sub_group():
    outer = dist.new_group([0, 2])
    total = tensor(RANK + 1)
    if RANK != 1:
        dist.all_reduce(total, group=outer)
    return {"sub_group": total.tolist()}


def transfers():
    message = tensor(RANK)
    if RANK == 2:
        dist.send(message, dst=0)
    if RANK == 0:
        dist.recv(message, src=2)
    # Every rank sends first, which would be a deadlock outside a batch.
    from_previous = tensor(-1)
    ring = [
        dist.P2POp(dist.isend, tensor(RANK), (RANK + 1) % RANKS),
        dist.P2POp(dist.irecv, from_previous, (RANK - 1) % RANKS),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    return {"send": message.tolist(), "ring": from_previous.tolist()}


def objects():
    gathered, sent = [None] * RANKS, [{"from": RANK}]
    dist.all_gather_object(gathered, "ab" * RANK)
    dist.broadcast_object_list(sent, src=2)
    return {"all_gather_object": gathered, "broadcast_object": sent}


def training():
    layer = torch.nn.Linear(4, 4)
    model = torch.nn.parallel.DistributedDataParallel(layer.to(DEVICE))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    losses = []
    for _ in range(3):
        loss = model(torch.randn(8, 4).pin_memory().to(DEVICE, non_blocking=True)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return {"ddp_steps": len(losses)}


torch.cuda.set_device(DEVICE)
# With a device named, torch makes its communicator at once, and splits it for sub-groups.
dist.init_process_group("nccl", device_id=DEVICE if sys.argv[1] == "eager" else None)
results = {**collectives(), **sub_group(), **transfers(), **objects(), **training()}
dist.destroy_process_group()
Path(f"results-{RANK}.json").write_text(json.dumps(results))
