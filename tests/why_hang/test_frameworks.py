"""The stalled worker under real frameworks and launchers, which `make test-compat` installs."""

import shutil
import sys

import psutil
import pytest

from gpudoctor.demo.launch import torchrun
from tests.support.cli import gpudoctor_json
from tests.support.sandbox import OFFLINE, sandboxed

DATASET = """
    import torch, torch.distributed as dist

    class Samples(torch.utils.data.Dataset):
        def __len__(self): return 10000
        def __getitem__(self, index):
            self.served = getattr(self, "served", 0) + 1
            if self.rank == 1 and self.served == 12:
                ready(); time.sleep(3600)
            return {"x": torch.randn(8)}
    """
LIGHTNING = """
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self): super().__init__(); self.layer = torch.nn.Linear(8, 1)
        def training_step(self, batch, _): return self.layer(batch["x"]).sum()
        def configure_optimizers(self): return torch.optim.SGD(self.parameters(), lr=0.0)
        def train_dataloader(self):
            data = Samples(); data.rank = self.global_rank
            return torch.utils.data.DataLoader(data, num_workers=1)

    lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", logger=False).fit(Model())
    """
HUGGING_FACE = """
    import transformers

    class Model(torch.nn.Linear):
        def forward(self, x): return {"loss": super().forward(x).sum()}

    data = Samples(); data.rank = int(os.environ["RANK"])
    settings = transformers.TrainingArguments(
        "out", use_cpu=True, ddp_backend="gloo", dataloader_num_workers=1, per_device_train_batch_size=1
    )
    transformers.Trainer(Model(8, 1), settings, train_dataset=data).train()
    """
LOOP = """
    def loop(rank):
        dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
        data = Samples(); data.rank = rank
        for batch in torch.utils.data.DataLoader(data, num_workers=1, multiprocessing_context="fork"):
            dist.all_reduce(batch["x"])
    """
TITLED = """
    def worker(rank):
        import setproctitle
        setproctitle.setproctitle(f"VLLM::Worker_TP{rank}")
        loop(rank)

    if __name__ == "__main__":
        workers = [torch.multiprocessing.get_context("spawn").Process(target=worker, args=[n]) for n in (1, 0)]
        [one.start() for one in workers], [one.join() for one in workers]
    """
RAY = """
    import ray

    @ray.remote(num_cpus=0)
    class Worker:
        def train(self, rank, folder):
            os.chdir(folder)
            os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_PORT="29500")  # As Ray Train does.
            loop(rank)

    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    ray.init(num_cpus=1, include_dashboard=False, _node_ip_address="127.0.0.1", _temp_dir="/dev/shm/ray")
    workers = [Worker.remote() for _ in range(2)]
    ray.get([worker.train.remote(rank, os.getcwd()) for rank, worker in zip((1, 0), workers)])
    """


def assert_blames_the_worker(launcher):
    newest = max(psutil.Process(launcher).children(recursive=True), key=lambda process: process.pid)
    for pid in (launcher, newest.pid):
        report = gpudoctor_json("why-hang", pid)
        assert (report["verdict"], report["cause"], report["culprit_ranks"]) == (
            "hung",
            "dataloader-wait",
            [1],
        )
        assert (report["ranks_seen"], report["world_size"]) == (2, 2)
        assert report["chain"][-1]["function"] == "__getitem__"


@pytest.mark.compat
@pytest.mark.parametrize("kind", ["lightning", "trainer", "titles", "ray"])
@sandboxed
def test_a_framework(start, python, kind):
    source, arguments = {
        "lightning": (LIGHTNING, []),
        "trainer": (HUGGING_FACE, torchrun(2)[1:]),
        "titles": (LOOP + TITLED, []),
        "ray": (LOOP + RAY, []),
    }[kind]
    assert_blames_the_worker(start(DATASET + source, launcher=[*OFFLINE, python, *arguments]))


@pytest.mark.compat
@pytest.mark.skipif(not shutil.which("mpirun"), reason="no Open MPI")
@sandboxed
def test_mpirun(start):
    launcher = [*OFFLINE, "mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2", sys.executable]
    assert_blames_the_worker(
        start(DATASET + LOOP + "loop(int(os.environ['OMPI_COMM_WORLD_RANK']))", launcher=launcher)
    )
