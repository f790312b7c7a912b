"""`gpudoctor` alone, on real processes."""

import json
import os
import sys

from tests.cli.test_generated import validate
from tests.support.cli import gpudoctor, gpudoctor_json, wait_until
from tests.support.jobs import TORCHRUN, Jobs
from tests.support.sandbox import go_offline, sandboxed
from tests.support.sleeper import LINE, sleeper
from tests.support.stub_nvml import GIB, StubNvml, client

NARROW = {"COLUMNS": "80"}
TRAINING = """
    for step in range(10**9):
        print(f"step {step} loss {2.5 if step < 5 else float(sys.argv[1])}", flush=True)
        time.sleep(0.02)
"""


def start_training(folder, name, loss):
    jobs, log = Jobs(folder), folder / f"{name}.log"
    rank = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "TORCHELASTIC_RUN_ID": name}
    with log.open("w") as output:
        job = jobs.start(sys.executable, jobs.script(TRAINING, f"{name}.py"), loss, env=rank, stdout=output)
    wait_until(lambda: "step 30 " in log.read_text())
    return job.pid


@sandboxed
def test_with_no_job_and_no_gpu_it_says_so():
    for name in ("nvidia0", "nvidia1", "nvidiactl", "nvidia-uvm", "nvidia-caps/nvidia-cap1"):
        os.unlink(f"/dev/{name}")
    done = gpudoctor(env=NARROW)
    assert "no training job is running on this node, and there is no GPU" in " ".join(done.stdout.split())
    assert done.returncode == ("[host-oom]" in done.stdout)  # The kernel's log is that of the whole machine.


@sandboxed
def test_each_job_gets_a_row_and_each_fault_a_command(tmp_path):
    good, bad = start_training(tmp_path, "good", "1.5"), start_training(tmp_path, "bad", "nan")
    gpus = [{"compute": [client(good, 60 * GIB)], "utilisation": 97}, {"error": 15}]  # NVML_ERROR_GPU_IS_LOST
    nvml = StubNvml(tmp_path).env(*gpus)
    with sleeper(tmp_path) as stuck:
        glance = gpudoctor_json(env=nvml)
    validate(glance, "glance")
    jobs = {job["pid"]: job for job in glance["jobs"]}
    assert list(jobs) == [bad, stuck, good]
    assert [job["report"]["verdict"] for job in jobs.values()] == ["progressing", "hung", "progressing"]
    assert jobs[good]["step_seconds"] >= 0.015 and jobs[good]["gpu_busy"] in (0.97, None)
    assert "host" in {pool["pool"] for pool in jobs[good]["headroom"]}
    found = [(one["code"], one["command"]) for one in glance["findings"] if one["code"] != "host-oom"]
    assert found[:2] == [
        ("gpu-hardware", "gpudoctor check"),
        ("loss-nan", "gpudoctor causes loss-nan"),
    ]
    assert ("sleep", f"gpudoctor why-hang {stuck} --window 30") in found
    assert glance["verdict"] == "problem"


@sandboxed
def test_a_pid_narrows_it_to_one_job_which_it_does_not_clear(tmp_path):
    good = start_training(tmp_path, "good", "1.5")
    with sleeper(tmp_path):
        done = gpudoctor(good, env=NARROW)
    assert done.returncode == 0 and "sleeper" not in done.stdout
    assert f"gpudoctor why-slow {good}" in done.stdout and f"gpudoctor why-oom {good}" in done.stdout


@sandboxed
def test_on_other_nodes_the_advice_repeats_the_way_in(tmp_path):
    way_in = ["--hosts", "n1", "--exec", "env NODE={host}"]
    with sleeper(tmp_path):
        done = gpudoctor(*way_in, "--json")
    glance = json.loads(done.stdout)
    [job], [stall] = glance["jobs"], [one for one in glance["findings"] if one["job"]]
    assert stall["severity"] == "warning" and job["hosts"] == ["n1"] and job["headroom"]
    assert f"sleeper.py:{LINE}" in stall["evidence"][0]
    assert stall["command"] == "gpudoctor why-hang --hosts n1 --exec 'env NODE={host}' --window 30"
    assert {check["host"] for check in glance["checks"]} == {"n1"}


@sandboxed
def test_a_launcher_that_cannot_reach_its_master_is_a_job(tmp_path):
    go_offline()
    jobs = Jobs(tmp_path)
    nodes = ["--nnodes=2", "--node-rank=1", "--master-addr=127.0.0.1", "--master-port=29511"]
    launcher = jobs.start(*TORCHRUN, *nodes, jobs.script(""))

    def start_in_trouble():
        return [job for job in gpudoctor_json()["jobs"] if job["report"]["verdict"] == "hung"]

    [job] = wait_until(start_in_trouble, seconds=300)
    assert job["pid"] == launcher.pid and "127.0.0.1:29511" in job["report"]["headline"]


def test_a_node_that_does_not_answer_is_not_cleared():
    done = gpudoctor("--hosts", "n1", "--exec", "false {host}")
    assert done.returncode == 3 and "could be seen" in done.stdout and "Not seen" in done.stdout
