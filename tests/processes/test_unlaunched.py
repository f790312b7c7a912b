"""Process tables of jobs that no launcher holds together: JAX's, and Ray's."""

import pytest

from gpudoctor.diagnose.processes.jobs import find_jobs, jobs_of
from gpudoctor.model.process import Coordinator
from tests.processes.test_jobs import process, ranks, table


def jax(arguments, host, clients=3):
    processes = [process(10 + n, 1, f"python train.py {words}") for n, words in enumerate(arguments)]
    for one in processes:
        one.coordinator = Coordinator(pid=host, clients=clients)
    return processes


@pytest.mark.parametrize(
    ("arguments", "host", "numbers"),
    [
        (["--seed 1 --id=2", "--seed 1 --id=0", "--seed 1 --id=1"], 11, [2, 0, 1]),
        (["--port 7000", "--port 7001", "--port 7002"], 10, [0, 1, 2]),
        (["--gpu 0", "--gpu 1", "--gpu 2"], 11, [None, None, None]),
    ],
    ids=["an argument", "the order of birth", "nothing fits the coordinator"],
)
def test_processes_with_one_coordinator_are_numbered_only_on_evidence(arguments, host, numbers):
    [job] = find_jobs(table(*jax(arguments, host)))
    assert list(ranks(job).values()) == numbers


def test_the_coordinators_clients_on_other_nodes_count():
    [job] = find_jobs(table(*jax([""], host=10, clients=4)))
    assert (ranks(job), job.world_size) == ({10: 0}, 4)


def connected(pid, parent, command="python train.py", has_framework=True, **fields):
    one = process(pid, parent, command, **fields)
    one.in_actor_cluster, one.has_framework = True, has_framework
    return one


def cluster(parent):
    return [
        process(20, parent, "raylet"),
        process(21, 20, "ray::DashboardAgent"),
        connected(22, 20, "ray::Learner.train"),
        connected(23, 20, "ray::Reward.score", has_framework=False),
    ]


@pytest.mark.parametrize("started_by", [10, 1], ids=["ray.init", "ray start"])
@pytest.mark.parametrize("pointed_at", [10, 22, 23])
def test_a_driver_and_its_actors_are_one_job(started_by, pointed_at):
    processes = table(connected(10, 1, has_framework=False), *cluster(started_by))
    [job] = jobs_of(processes[pointed_at], processes)
    assert (ranks(job), set(job.places)) == ({10: 0}, {10, 20, 22, 23})


def test_actors_are_given_to_neither_of_two_drivers():
    jobs = find_jobs(table(connected(10, 1), connected(11, 1), *cluster(1)))
    assert sorted(job.ranks for job in jobs) == [[10], [11], [22]]


def test_actors_in_a_process_group_stay_the_ranks():
    variables = {"talks": True, "WORLD_SIZE": 2, "MASTER_PORT": 1}
    trainers = [connected(30 + n, 20, "ray::Trainer.fit", RANK=n, **variables) for n in (0, 1)]
    [job] = find_jobs(table(connected(10, 1), *cluster(10), *trainers))
    assert (ranks(job), job.places[10].role, job.places[23].role) == ({30: 0, 31: 1}, "launcher", "other")
