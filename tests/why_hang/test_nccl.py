"""Real NCCL hangs. Ranks can share one card if each claims a host of its own."""

import pytest

from gpudoctor.demo.launch import torchrun
from tests.support.cli import gpudoctor_json

pytestmark = pytest.mark.gpu

PROGRAM = """
    import itertools, signal
    rank, fault = int(os.environ["RANK"]), sys.argv[1]
    os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo")
    import torch, torch.distributed as dist

    class Data(torch.utils.data.IterableDataset):
        def __iter__(self):
            for index in itertools.count():
                if (fault, rank, index) == ("worker", 2, 5):
                    time.sleep(3600)
                yield torch.randn(8)

    torch.cuda.set_device(0)
    dist.init_process_group("nccl")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).cuda())
    batches = iter(torch.utils.data.DataLoader(Data(), num_workers=1, pin_memory=True))
    for step in itertools.count():
        if step == 5:
            ready(rank)
            if (fault, rank) == ("stop", 2):
                signal.raise_signal(signal.SIGSTOP)
            if (fault, rank) == ("mismatch", 2):
                dist.broadcast(extra := torch.zeros(1 << 20, device="cuda"), src=0)
                extra.sum().item()
        loss = model(next(batches).cuda()).sum()
        loss.backward()
        loss.item()
    """


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("worker", ("hung", "dataloader-wait", [2])),
        ("stop", ("hung", "stopped", [2])),
        ("mismatch", ("hung", "collective-mismatch", [2])),
        ("none", ("progressing", None, [])),
    ],
)
def test_three_ranks_on_one_card(start, fault, expected):
    report = gpudoctor_json("why-hang", start(PROGRAM, fault, launcher=torchrun(3), ready=3))
    assert (report["verdict"], report["cause"], report["culprit_ranks"]) == expected
