"""The files in `gpudoctor/frameworks/`: adding one, and switching one off."""

import json
import os
import shutil
import sys

import pytest

from gpudoctor.frameworks.registry.known import FRAMEWORKS
from gpudoctor.readers.proc.procfs import parse_environ
from tests.support.cli import gpudoctor, gpudoctor_json
from tests.support.jobs import PROJECT

NEW_LAUNCHER = """
from gpudoctor.frameworks.registry.entry import Framework, RankVariables

FRAMEWORK = Framework(
    rank_variables=(RankVariables(rank="ACME_TASK", world_size="ACME_TASKS"),),
    launch_variables=("ACME_JOB",),
    launcher_names=("acmerun",),
)
"""
LAUNCH = """
    rank_variable, size_variable = sys.argv[1:]
    RANK = "import time; print(flush=True); time.sleep(3600)"
    for rank in "54":  # Not in the order of their birth.
        told = {**os.environ, rank_variable: rank, size_variable: "8", "ACME_JOB": "7"}
        child = subprocess.Popen([sys.executable, "-c", RANK], env=told, stdout=subprocess.PIPE)
        child.stdout.readline()
        print(child.pid, flush=True)
    child.wait()
    """


def launch(jobs, name, *variables):
    """Start ranks 5 and 4 of 8. Returns the launcher's pid, and the ranks by pid."""
    launcher = jobs.start(sys.executable, jobs.script(LAUNCH, name), *variables)
    return launcher.pid, {int(launcher.stdout.readline()): rank for rank in (5, 4)}


def look(pid, folder, **environment):
    """The world size that `why-hang` finds, and the ranks by pid."""
    saved = folder / "evidence.json"
    saved.unlink(missing_ok=True)
    gpudoctor_json("why-hang", pid, "--window", "0.1", "--save", saved, env=environment)
    [job] = json.loads(saved.read_text())["jobs"]
    ranks = [member for member in job["members"] if member.get("role", "rank") == "rank"]
    return job["world_size"], {member["pid"]: member["rank"] for member in ranks}


def test_a_new_launcher_takes_one_file(jobs, tmp_path):
    pid, ranks = launch(jobs, "acmerun", "ACME_TASK", "ACME_TASKS")
    copy = shutil.copytree(f"{PROJECT}/gpudoctor", tmp_path / "copy/gpudoctor")
    assert look(pid, tmp_path, PYTHONPATH=str(copy.parent)) == (1, {pid: 0})
    (copy / "frameworks/acme.py").write_text(NEW_LAUNCHER)
    assert look(pid, tmp_path, PYTHONPATH=str(copy.parent)) == (8, ranks)


def test_a_file_can_be_switched_off(jobs, tmp_path):
    pid, ranks = launch(jobs, "horovodrun", "HOROVOD_RANK", "HOROVOD_SIZE")
    assert look(pid, tmp_path, GPUDOCTOR_WITHOUT_FRAMEWORKS="ray,vllm") == (8, ranks)
    assert look(pid, tmp_path, GPUDOCTOR_WITHOUT_FRAMEWORKS="horovod") == (1, {pid: 0})


def test_a_log_is_still_read_with_every_file_switched_off():
    log = "step 1 loss 2\ntorch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n"
    report = gpudoctor_json(
        "explain", "-", input=log, env={"GPUDOCTOR_WITHOUT_FRAMEWORKS": ",".join(FRAMEWORKS)}
    )
    assert report["cause"] == "cuda-oom"


@pytest.mark.parametrize(
    "command", [("why-hang", os.getpid()), ("explain", "-"), ("fds",)], ids=lambda one: one[0]
)
def test_a_misspelt_name_is_refused(command):
    done = gpudoctor(*command, env={"GPUDOCTOR_WITHOUT_FRAMEWORKS": "troch"})
    assert done.returncode == 2 and "'troch'" in done.stderr and "torchrun" in done.stderr


def test_only_variables_that_a_file_names_are_kept():
    raw = b"RANK=1\0HF_TOKEN=secret\0RANK_SECRET=1\0=odd\0CUDA_DEVICE_ORDER=PCI_BUS_ID\0SLURM_JOBID=7"
    assert parse_environ(raw) == {"RANK": "1", "SLURM_JOBID": "7"}
