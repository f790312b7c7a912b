"""Real slurmd, sshd and torchrun on two nodes."""

import json
import re
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.cli import GPUDOCTOR, wait_until
from tests.support.cluster import Cluster, require_cluster

pytestmark = pytest.mark.cluster

TORCHRUN = (
    f"{sys.executable} -m torch.distributed.run --nnodes=2 --node-rank=$SLURM_NODEID --master-addr=node1"
)
HANGS_ON_RANK_3 = """\
import os
from gpudoctor.demo.programs.loop import train

def write_metrics():
    os.mkfifo("metrics")
    open("metrics", "w")

train(write_metrics, culprit=3)
"""
HANGS_ONCE = """\
import os, subprocess
import torch.distributed as dist
from gpudoctor.demo.programs.loop import RANK, join

join()
if RANK == 1 and os.environ["GPUDOCTOR_ATTEMPT"] == "0":
    subprocess.run("setsid sleep 4242 >/dev/null 2>&1 &", shell=True)  # Slurm loses track of it.
    os.mkfifo("data")
    open("data")
dist.barrier()
dist.destroy_process_group()
"""
SPAWNS_ITS_RANKS = """\
import os
import torch.distributed as dist
import torch.multiprocessing as mp

def work(seat):
    place = 2 * int(os.environ["SLURM_NODEID"]) + seat
    dist.init_process_group("gloo", rank=place, world_size=4)
    open(f"ready-{place}", "w").close()
    if place == 3:
        os.mkfifo("data")
        open("data")
    dist.barrier()

if __name__ == "__main__":
    os.environ.update(MASTER_ADDR="node1", MASTER_PORT="29511")
    mp.start_processes(work, nprocs=2, start_method="fork")
"""


@pytest.fixture(scope="module")
def cluster():
    require_cluster()
    with tempfile.TemporaryDirectory(prefix="cluster-") as folder:
        nodes = Cluster(folder)
        try:
            nodes.start()
            yield nodes
        finally:
            nodes.stop()


def submit(cluster, program, script, *options, **shape):
    folder = Path(tempfile.mkdtemp(dir=cluster.folder))
    (folder / "train.py").write_text(program)
    return cluster.submit(folder, script, *options, **shape), folder


def await_hang(folder, fifo):
    wait_until(lambda: len(list(folder.glob("ready-*"))) == 4 and (folder / fifo).exists(), 200)


def ask(cluster, *arguments, host="login"):
    done = cluster.gpudoctor(*arguments, "--json", host=host)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


def steps_started(cluster, job):
    """Slurm numbers a job's steps in order, so a new one's number says."""
    return int(cluster.shell("login", f"srun --jobid={job} --overlap -N1 -n1 printenv SLURM_STEP_ID"))


def assert_rank_3_is_blamed(report):
    end = report["chain"][-1]
    assert (report["verdict"], report["cause"], report["culprit_ranks"]) == ("hung", "file-io", [3])
    assert (end["host"], Path(end["file"]).name, end["line"]) == ("node2", "train.py", 6)
    assert (report["ranks_seen"], report["gaps"], report["other_jobs"]) == (4, [], [])


@pytest.fixture(scope="class")
def job(cluster):
    job, folder = submit(cluster, HANGS_ON_RANK_3, f"srun sh -c '{TORCHRUN} --nproc-per-node=2 train.py'")
    await_hang(folder, "metrics")
    yield job
    cluster.cancel(job)


class TestAHungJob:
    def test_through_one_srun(self, cluster, job):
        before = steps_started(cluster, job)
        assert_rank_3_is_blamed(ask(cluster, "why-hang", "--slurm-job", job, "--window=2"))
        assert steps_started(cluster, job) == before + 2

    def test_through_ssh(self, cluster, job):
        assert_rank_3_is_blamed(ask(cluster, "why-hang", "--hosts", "node[1-2]"))

    def test_from_inside_another_step(self, cluster, job):
        variables = "SLURM_NTASKS=4 SLURM_CPUS_PER_TASK=64 SLURM_LABELIO=1 SLURM_JOB_ID=999"
        stacks = json.loads(
            cluster.shell("node1", f"{variables} {GPUDOCTOR} stacks --slurm-job {job} --json")
        )
        assert (stacks["groups"][0]["ranks"], stacks["groups"][0]["hosts"]) == ([3], ["node2"])

    def test_one_node_blames_no_victim_and_says_where_to_look(self, cluster, job):
        report = ask(cluster, "why-hang", host="node1")
        assert (report["verdict"], report["culprit_ranks"], report["chain"][-1]["ranks"]) == (
            "unclear",
            [],
            [2, 3],
        )
        assert report["findings"][0]["commands"] == [f"gpudoctor why-hang --slurm-job {job}"]

    def test_ssh_checks_host_keys(self, cluster, job):
        report = ask(cluster, "why-hang", "--hosts", "node1,10.99.0.2")
        assert "Host key verification failed" in report["gaps"][0]["why"]

    def test_a_node_whose_slurmd_is_frozen_is_reached_by_ssh(self, cluster, job):
        cluster.shell("node2", "kill -STOP $(cat /run/slurmd.pid)")
        try:
            report = ask(cluster, "why-hang", "--slurm-job", job, "--node-timeout=8")
        finally:
            cluster.shell("node2", "kill -CONT $(cat /run/slurmd.pid)")
        assert_rank_3_is_blamed(report)

    def test_a_node_that_is_cut_off_is_the_suspect(self, cluster, job):
        cluster.set_link("node2", "down")
        try:
            report = ask(cluster, "why-hang", "--slurm-job", job)
        finally:
            cluster.set_link("node2", "up")
        assert (report["verdict"], report["culprit_ranks"], report["ranks_seen"]) == ("unclear", [2, 3], 2)
        assert [gap["what"] for gap in report["gaps"]] == ["node2"]
        assert cluster.state(job) == "RUNNING"

    def test_orphans_are_reaped_and_the_job_is_left_alone(self, cluster, job):
        leak = "import os, ctypes, time; os.open('/dev/nvidia0', 2); ctypes.CDLL(None).prctl(15, b'pt_data_worker')"
        leak += "; os.fork() or time.sleep(999)"
        cluster.shell("node2", f'setsid -w {sys.executable} -c "{leak}" >/dev/null 2>&1')
        assert [one["host"] for one in ask(cluster, "fds", "--slurm-job", job)["holders"]] == ["node2"]
        targets = ask(cluster, "reap", "--yes", "--slurm-job", job)["targets"]
        assert [(one["host"], one["outcome"]) for one in targets] == [("node2", "terminated")]
        assert ask(cluster, "stacks", "--slurm-job", job)["ranks_seen"] == 4


def test_ranks_that_no_launcher_numbered(cluster):
    job, folder = submit(cluster, SPAWNS_ITS_RANKS, f"srun {sys.executable} train.py")
    try:
        await_hang(folder, "data")
        report = ask(cluster, "why-hang", "--slurm-job", job)
    finally:
        cluster.cancel(job)
    assert (report["verdict"], report["ranks_seen"], report["other_jobs"]) == ("hung", 4, [])
    assert (report["chain"][-1]["host"], report["chain"][-1]["line"]) == ("node2", 11)
    assert report["culprit_ranks"] in ([], [3])


def test_explain_finds_the_log(cluster):
    program = "open('no-such-shard')"
    job, _ = submit(
        cluster, program, f"srun -N1 -n1 {sys.executable} train.py", "--output=%x.log", "--error=%j.err"
    )
    wait_until(lambda: cluster.state(job) == "FAILED")
    report = ask(cluster, "explain", "--slurm-job", job)
    assert (report["verdict"], report["cause"]) == ("failed", "user-exception")
    assert f"explain --slurm-job {job}" in cluster.gpudoctor("why-hang", "--slurm-job", job).stderr


def test_run_diagnoses_reaps_and_restarts_inside_the_allocation(cluster):
    script = f"{GPUDOCTOR} run --hang-after 6 --evidence evidence -- srun sh -c '{TORCHRUN} train.py'"
    job, folder = submit(cluster, HANGS_ONCE, script, "--output=log")
    wait_until(lambda: cluster.state(job) in ("COMPLETED", "FAILED"), 200)
    log = (folder / "log").read_text()
    assert cluster.state(job) == "COMPLETED", log
    first, second = json.loads((folder / "evidence/attempts.json").read_text())["attempts"]
    assert (first["cause"], first["culprit_ranks"], second["verdict"]) == ("file-io", [1], "healthy")
    assert json.loads((folder / "evidence/attempt-0/report.json").read_text())["chain"][-1]["host"] == "node2"
    assert "that the attempt had left on node2" in log
    assert "sleep" not in cluster.shell("node2", "cat /proc/[0-9]*/comm || true").split()


@pytest.mark.parametrize(
    ("shape", "counts"),
    [
        ("-N2 --gres=gpu:4", [4, 4]),
        ("-N2 --ntasks-per-node=4 --gpus-per-task=1", [4, 4]),
        ("-N2 --gpus=8", [4, 4]),
        ("-N2 --gpus=dummy:8", [4, 4]),
        ("-N2 --gpus=7", [3, 4]),
        ("-N2 -n7 --gpus-per-task=1", [3, 4]),
        ("-w node1 -n2 --gpus-per-task=1 : -w node2 --gpus=3", [2, 3]),
    ],
)
def test_our_step_is_given_all_of_the_jobs_gpus(cluster, shape, counts):
    job, folder = submit(cluster, "", "touch started; sleep 999", shape=shape.split())
    wrapper = folder / "wrapper"
    wrapper.write_text(
        f'#!/bin/sh\necho "$SLURM_STEP_GPUS" > {folder}/gpus-$(hostname)\nexec {GPUDOCTOR} "$@"\n'
    )
    wrapper.chmod(0o755)

    def given(*hosts):
        assert (
            ask(cluster, "fds", "--slurm-job", job, "--remote-command", wrapper, *hosts)["silent_hosts"] == []
        )
        found = {path.name: len(re.findall(r"\d+", path.read_text())) for path in folder.glob("gpus-*")}
        for name in found:
            (folder / name).unlink()
        return found

    try:
        wait_until((folder / "started").exists)
        together = given()
        assert sorted(together.values()) == counts
        assert given("--hosts", "node1") | given("--hosts", "node2") == together
    finally:
        cluster.cancel(job)


HETEROGENEOUS = ("-w", "node1", "-n1", ":", "-w", "node2", "-n1")
ON_BOTH_COMPONENTS = "srun --het-group=0,1"


def test_a_heterogeneous_job_is_one_job(cluster):
    script = f"{ON_BOTH_COMPONENTS} sh -c '{TORCHRUN} --nproc-per-node=2 train.py'"
    job, folder = submit(cluster, HANGS_ON_RANK_3, script, shape=HETEROGENEOUS)
    try:
        await_hang(folder, "metrics")
        assert_rank_3_is_blamed(ask(cluster, "why-hang", "--slurm-job", job))
        for component in (f"{job}+0", f"{job}+1", int(job) + 1):
            assert ask(cluster, "stacks", "--slurm-job", component)["ranks_seen"] == 2
    finally:
        cluster.cancel(job)


def test_run_supervises_every_component(cluster):
    script = f"{GPUDOCTOR} run --hang-after 6 --evidence evidence -- {ON_BOTH_COMPONENTS} sh -c '{TORCHRUN} train.py'"
    job, folder = submit(cluster, HANGS_ONCE, script, "--output=log", shape=HETEROGENEOUS)
    wait_until(lambda: set(cluster.state(job).split()) <= {"COMPLETED", "FAILED"}, 200)  # One a component.
    first, second = json.loads((folder / "evidence/attempts.json").read_text())["attempts"]
    assert (first["cause"], first["culprit_ranks"], second["verdict"]) == ("file-io", [1], "healthy")
    assert "that the attempt had left on node2" in (folder / "log").read_text()


def test_a_rank_of_no_known_slurm_job_is_not_taken_for_no_job(cluster):
    rank = f"env -i RANK=0 WORLD_SIZE=1 {sys.executable} train.py"
    program = "import time, torch; open('started', 'w'); time.sleep(999)"
    job, folder = submit(cluster, program, f"srun -N1 -n1 {rank}")
    try:
        wait_until((folder / "started").exists, 200)
        done = cluster.gpudoctor("why-hang", "--slurm-job", job, "--json")
    finally:
        cluster.cancel(job)
    assert done.returncode == 3
    assert f"is part of Slurm job {job}" in json.loads(done.stdout)["gaps"][0]["what"]
