"""Real jobs whose culprit and victims both wait deep inside libraries."""

import os
import signal

from gpudoctor.demo.launch import torchrun
from tests.support.cli import gpudoctor_json, wait_until

# An installed library that we know nothing of.
LIBRARY = """
import threading, time

def nap(*_):
    time.sleep(3600)

def take_lock(*_):
    lock = threading.Lock()
    lock.acquire(), lock.acquire()
"""
# Rank 1 commits each fault in turn, and SIGUSR2 releases it.
PIPELINE = """
    import contextlib, signal, torch, torch.distributed as dist
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    sys.path.append(sys.argv[1])
    import novel

    def commit(name, fault):
        if rank == 1:
            with contextlib.suppress(KeyboardInterrupt):
                ready(name)
                fault()

    class Batches(torch.utils.data.DataLoader):
        def __iter__(self):
            batches = super().__iter__()
            batches._next_data = lambda: commit("loader", novel.nap)
            return batches

    def step():
        schedule.step(target=torch.ones(2, 4)) if rank else schedule.step(torch.ones(2, 4))

    signal.signal(signal.SIGUSR2, signal.default_int_handler)
    dist.init_process_group("gloo")
    rank, model = dist.get_rank(), torch.nn.Linear(4, 4)
    stage = PipelineStage(model, rank, 2, torch.device("cpu"))
    schedule = Schedule1F1B(stage, n_microbatches=2, loss_fn=torch.nn.functional.mse_loss)
    step()
    commit("lock", novel.take_lock)
    step()
    next(iter(Batches([0])))
    step()
    if rank == 1:
        model.weight.register_hook(novel.nap)
        ready("hook")
    step()
    """


def test_faults_inside_libraries_in_a_pipeline(start, tmp_path):
    packages = tmp_path / "site-packages"
    packages.mkdir()
    (packages / "novel.py").write_text(LIBRARY)
    launcher = start(PIPELINE, str(packages), launcher=torchrun(2))

    for fault, cause in [("lock", "lock-wait"), ("loader", "dataloader-wait"), ("hook", "sleep")]:
        wait_until((tmp_path / "job" / f"ready-{fault}").exists)
        report = report_once_still(launcher)
        assert (report["verdict"], report["cause"], report["culprit_ranks"]) == ("hung", cause, [1])
        victim, *_, culprit = report["chain"]
        assert (victim["ranks"], victim["victim"]) == ([0], True)
        os.kill(culprit["pid"], signal.SIGUSR2)


def report_once_still(launcher):
    """A rank says that it is ready just before its fault, and the other may not have caught up yet."""
    for _ in range(5):
        report = gpudoctor_json("why-hang", launcher, "--window", "0.5")
        if report["verdict"] == "hung":
            break
    return report
