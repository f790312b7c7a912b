"""Hangs that people write with real frameworks. Each is judged again as if its framework were unknown."""

import json
import re
from typing import NamedTuple

import pytest

from gpudoctor.demo.launch import torchrun
from tests.support.cli import gpudoctor_json, wait_until
from tests.support.sandbox import OFFLINE, sandboxed

PRELUDE = """
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_HOME="hf", RAY_USAGE_STATS_ENABLED="0")
    def stall():
        os.mkfifo("shard"); ready(); open("shard")
    """
GROUP = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    """
JAX = """
    import subprocess
    if len(sys.argv) == 1:  # Not in the order of their numbers.
        processes = [subprocess.Popen([sys.executable, __file__, "--id", str(n)]) for n in (2, 0, 1)]
        sys.exit([one.wait() for one in processes])

    import jax, numpy
    from jax.experimental import multihost_utils
    from jax.sharding import Mesh, NamedSharding, PartitionSpec
    jax.distributed.initialize("127.0.0.1:29611", 3, int(sys.argv[2]), coordinator_bind_address=os.environ.get("BIND"))
    """
RAY = """
    import ray
    for tries_left in reversed(range(4)):  # On a loaded machine, Ray gives up on its own agent after 15 s.
        try:
            ray.init(num_cpus=2, object_store_memory=10**8, include_dashboard=False,
                     _node_ip_address="127.0.0.1", _temp_dir="/dev/shm/ray")
            break
        except Exception:
            if not tries_left: raise
    folder = os.getcwd()
    """


class Hang(NamedTuple):
    framework: str  # The file that knows it.
    ranks: int  # For torchrun to start, or 0 for a program that starts its own.
    cause: str
    culprits: list[int]
    says: str  # A regular expression for the chain and the finding.
    source: str


HANGS = {
    "datasets.map": Hang(
        "hugging_face", 0, "file-io", [0], '"function": "stall"',
        """
    import datasets
    def decode(row): return stall() if row["id"] == 7 else row
    datasets.Dataset.from_dict({"id": range(10)}).map(decode, num_proc=2)
    """),
    "joblib": Hang(
        "loky", 0, "file-io", [0], '"function": "stall"',
        """
    import joblib
    def decode(number): return stall() if number == 7 else number
    joblib.Parallel(2)(joblib.delayed(decode)(number) for number in range(10))
    """),
    "pipeline stage": Hang(
        "torch", 3, "file-io", [1], "send/recv",
        GROUP + """
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
    stage = PipelineStage(torch.nn.Linear(4, 4), rank, 3, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, n_microbatches=2, loss_fn=torch.nn.MSELoss())
    for step in range(9):
        if (rank, step) == (1, 2): stall()
        schedule.step(*[torch.randn(4, 4)] * (rank == 0), target=torch.randn(4, 4) if rank == 2 else None)
    """),
    "unused parameters": Hang(
        "torch", 3, "collective-mismatch", [1], "find_unused_parameters",
        GROUP + """
    class Model(torch.nn.ModuleList):
        def forward(self, x, both): return self[0](x) + self[1](x) if both else self[0](x)
    model = torch.nn.parallel.DistributedDataParallel(Model(torch.nn.Linear(4, 4) for _ in "ab"))
    for step in range(9):
        model(torch.randn(4), (rank, step) != (1, 3)).sum().backward()
        if (rank, step) == (1, 3): ready()
        dist.barrier()
    """),
    "FSDP gathers its state on one rank": Hang(
        "torch", 2, "collective-mismatch", [0], "every rank",
        GROUP + """
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
    from torch.distributed.fsdp import fully_shard
    model = fully_shard(torch.nn.Linear(4, 4), mesh=dist.init_device_mesh("cpu", (2,)))
    def save():
        if rank != 0:
            return
        ready(); get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    save()
    dist.barrier()
    """),
    "DeepSpeed saves on one rank": Hang(
        "deepspeed", 2, "collective-mismatch", [0], "every rank",
        """
    import deepspeed, torch
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes minutes to build.
    deepspeed.init_distributed("gloo")
    model = torch.nn.Linear(8, 8)
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": 2, "reduce_bucket_size": 100}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
    for step in range(9):
        engine.backward(engine(torch.randn(2, 8)).sum()); engine.step()
        if step == 2 and engine.global_rank == 0:
            ready(); engine.save_checkpoint("saved")
    """),
    "Lightning logs on one rank": Hang(
        "lightning", 0, "collective-mismatch", [0], "sync_dist",
        """
    import lightning, torch
    class Model(lightning.LightningModule):
        def __init__(self): super().__init__(); self.layer = torch.nn.Linear(4, 1)
        def configure_optimizers(self): return torch.optim.SGD(self.parameters(), lr=0.0)
        def training_step(self, batch, number):
            if self.trainer.is_global_zero and number == 2:
                ready(); self.log("number", 2.0, sync_dist=True)
            return self.layer(batch).sum()
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", logger=False)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(32, 4)))
    """),
    "Trainer evaluates on one rank": Hang(
        "hugging_face", 2, "collective-mismatch", [0], "every rank",
        """
    import torch, transformers
    class Model(torch.nn.Linear):
        def forward(self, x, labels): return {"loss": (super().forward(x) - labels).sum()}
    data = [{"x": torch.randn(4), "labels": torch.zeros(1)}] * 16
    settings = transformers.TrainingArguments("out", use_cpu=True, ddp_backend="gloo", report_to="none")
    trainer = transformers.Trainer(Model(4, 1), settings, eval_dataset=data)
    if trainer.is_world_process_zero():
        ready(); trainer.evaluate()
    trainer.accelerator.wait_for_everyone()
    """),
    "a JAX process is late, and the coordinator is on the loopback": Hang(
        "jax", 0, "file-io", [1], "shard",
        '    os.environ["BIND"] = "127.0.0.1:29611"' + JAX + """
    for step in range(9):
        if (jax.process_index(), step) == (1, 2): stall()
        multihost_utils.process_allgather(numpy.ones(2))
    """),
    "a JAX process has raised": Hang(
        "jax", 0, "shutdown-wait", [2], "traceback",
        JAX + """
    mesh = Mesh(numpy.array(jax.devices()), ("data",))
    total = jax.jit(lambda x: x.sum(), out_shardings=NamedSharding(mesh, PartitionSpec()))
    for step in range(9):
        x = jax.make_array_from_process_local_data(NamedSharding(mesh, PartitionSpec("data")), numpy.ones(2))
        if (jax.process_index(), step) == (2, 2):
            ready(); raise ValueError("bad batch")
        total(x).block_until_ready()
    """),
    "Ray actors wait for each other": Hang(
        "ray", 0, "ipc-wait", [0], "cycle: ray::Learner.train . ray::Player.play . ray::Learner.train",
        RAY + """
    @ray.remote
    class Learner:
        def weights(self): return 1
        def train(self, player):
            ray.get(player.play.remote(ray.get_runtime_context().current_actor))
    @ray.remote
    class Player:
        def play(self, learner):
            os.chdir(folder); ready()
            ray.get(learner.weights.remote())
    ray.get(Learner.remote().train.remote(Player.remote()))
    """),
    "a Ray actor without a GPU holds up a rank": Hang(
        "ray", 0, "file-io", [1], "ray::Reward.score.*shard",
        RAY + """
    @ray.remote(max_concurrency=2)
    class Reward:
        def score(self):
            os.chdir(folder); stall()
    @ray.remote
    class Trainer:
        def train(self, rank, reward):
            import torch.distributed as dist
            os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_PORT="29500")
            dist.init_process_group("gloo")
            if rank == 1:
                ray.get(reward.score.remote())
            dist.barrier()
    reward, trainers = Reward.remote(), [Trainer.remote(), Trainer.remote()]
    ray.get([trainer.train.remote(rank, reward) for rank, trainer in enumerate(trainers)])
    """),
}  # fmt: skip


def outcome(report):
    return report["verdict"], report["cause"], report["culprit_ranks"]


@pytest.mark.compat
@pytest.mark.parametrize("name", HANGS)
@sandboxed
def test_a_hang_is_named_and_without_the_frameworks_file_nothing_wrong_is_said(start, python, name):
    hang = HANGS[name]
    launcher = torchrun(hang.ranks)[1:] if hang.ranks else []
    pid = start(PRELUDE + hang.source, launcher=[*OFFLINE, python, *launcher])
    right = ("hung", hang.cause, hang.culprits)

    # The other ranks may still be on their way to the place where they will wait.
    report = wait_until(lambda: (look := gpudoctor_json("why-hang", pid))["verdict"] == "hung" and look)
    assert outcome(report) == right
    assert re.search(hang.says, json.dumps([report["chain"], report["findings"][0]], ensure_ascii=False))
    assert not report.get("other_jobs")

    blind = gpudoctor_json("why-hang", pid, env={"GPUDOCTOR_WITHOUT_FRAMEWORKS": hang.framework})
    assert blind["verdict"] == "unclear" or outcome(blind) == right, outcome(blind)
