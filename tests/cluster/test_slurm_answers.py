"""What we make of Slurm's answers, in the states that a small real cluster cannot easily be put in."""

import os
from types import SimpleNamespace

import pytest

from gpudoctor.collect.cluster.fleet import Reaching, find_fleet
from gpudoctor.collect.files.slurm_logs import find_logs
from gpudoctor.diagnose.processes.slurm_jobs import job_of, jobs_of_step_daemons
from gpudoctor.model.cluster import SlurmJob
from gpudoctor.model.errors import UserError
from gpudoctor.probes.remote.routes import Srun
from gpudoctor.probes.remote.slurm import running_job
from tests.support.cli import gpudoctor_json


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.chdir(tmp_path)

    def install(program, output, check=""):
        (tmp_path / "bin" / program).write_text(f"#!/bin/sh\n{check}\nprintf '%s' '{output}'\n")
        (tmp_path / "bin" / program).chmod(0o755)

    return install


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return [str(folder / name) for name in names]


def test_a_task_of_an_array_is_known_by_its_own_number(slurm, monkeypatch):
    monkeypatch.setenv("SQUEUE_USERS", "somebody-else")
    slurm("squeue", "40_2|43|RUNNING|1000|n[08-10]\n", check='[ -z "$SQUEUE_USERS" ] || exit 0')
    job = running_job("40_2")
    assert (job.id, job.uid, job.hosts) == ("43", 1000, ["n08", "n09", "n10"])


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ("", "explain --slurm-job 40"),
        ("40|40|TIMEOUT|0|n1\n", "has ended .TIMEOUT"),
        ("40|40|PENDING|0|\n", "has not started"),
        ("40_1|41|RUNNING|0|n1\n40_2|40|RUNNING|0|n2\n", "one of 40_1 and 40_2"),
    ],
)
def test_a_job_without_one_set_of_nodes_is_explained(slurm, rows, words):
    slurm("squeue", rows)
    with pytest.raises(UserError, match=words):
        running_job("40")


@pytest.mark.parametrize(("owner", "route"), [(os.getuid(), "srun"), (os.getuid() + 1, "ssh")])
def test_another_users_job_is_reached_by_ssh(slurm, owner, route):
    slurm("squeue", f"40|40|RUNNING|{owner}|n[1-2]\n")
    assert find_fleet("40", None, None, None, Reaching()).by_hand("n1", "true").startswith(route)


def test_patterns_that_the_controller_leaves_are_filled_in(slurm, tmp_path):
    folder = tmp_path / "my [run]"
    logs = touch(folder, "llm-00040-n1.out", "llm-00040-n2.out", "40.err")
    touch(folder, "llm-00041-n1.out")
    fields = f"   WorkDir={folder}\n   StdErr=%j.err\n   StdOut={folder}/%x-%5j-%N.out\n"
    slurm("scontrol", f"JobId=40 JobName=llm\n   UserId=ada(1000)\n{fields}\n")
    assert find_logs("40") == logs


def test_older_accounting_gives_only_the_folder(slurm, tmp_path):
    logs = touch(tmp_path / "run", "logs/llm_40.err", "logs/llm_40.out")
    touch(tmp_path / "run", "logs/llm_140.out", "logs/llm_401.out", "logs/llm_40_1.out", "logs/llm_7_40.out")
    slurm("sacct", f"40|40|ada|llm|{tmp_path}/run\n", check='case "$*" in *StdOut*) exit 1;; esac')
    assert find_logs("40") == logs


def test_without_slurm_the_log_is_found_by_its_name(slurm, tmp_path):
    touch(tmp_path, "slurm-40_2.out")
    assert find_logs("40_2") == ["./slurm-40_2.out"]
    with pytest.raises(UserError, match="name the log"):
        find_logs("41")


def test_a_cgroup_named_by_sluid_is_traced_to_its_job():
    def process(uid, title, folder):
        cgroup = f"0::/system.slice/slurmstepd.scope/s5K1KKYAYG5D00/step_0/{folder}"
        return SimpleNamespace(uid=uid, command=[title], cgroup=cgroup, environment={})

    daemon, impostor = process(0, "slurmstepd: [40.0]", "slurm"), process(1000, "slurmstepd: [9.0]", "user")
    assert job_of(process(1000, "python", "user/task_0"), jobs_of_step_daemons([daemon, impostor])) == "40"


def test_a_step_serves_only_nodes_that_it_can_give_all_their_gpus():
    groups = {"a": 0, "b": 0, "c": 0, "d": 0, "e": 1, "f": 1}
    counts = {"a": 3, "b": 4, "c": 4, "d": 3, "e": 8, "f": 8}
    route = Srun(SlurmJob("40", None, list(groups), het_groups=groups), counts, takes_many=True)
    assert route.groups(list(groups)) == [["a", "d"], ["b"], ["c"], ["e", "f"]]
    assert route.by_hand("b", "true").startswith("srun --jobid=40 --overlap --het-group=0 --gpus=4 ")
    assert route.by_hand("e", "true").startswith("srun --jobid=40 --overlap --het-group=1 --gres=gpu:8 ")


def test_a_failing_scontrol_leaves_the_answers_and_casts_doubt_on_their_gpus(slurm):
    slurm("squeue", f"40|40|RUNNING|{os.getuid()}|n1\n")
    slurm("scontrol", "", check="echo controller is busy >&2; exit 1")
    slurm("srun", "", check='while [ "${1#-}" != "$1" ]; do shift; done; exec "$@"')
    found = gpudoctor_json("fds", "--slurm-job", "40", "--node-timeout", "60")
    assert (found["silent_hosts"], found["blind"]) == ([], True)
    [gap] = [gap for gap in found["gaps"] if "all of the job's GPUs" in gap["what"]]
    assert gap["why"] == "scontrol failed (controller is busy)"
