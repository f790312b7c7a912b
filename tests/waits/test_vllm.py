"""Looks at a real vLLM server, replayed. tests/data/vllm/README.md says how they were made."""

import re

import pytest
from msgspec.structs import replace

from gpudoctor.diagnose.verdict.judge import judge
from gpudoctor.readers.saved import read_saved
from tests.support.cli import DATA, gpudoctor_json

LOOKS = {
    "idle": ("unclear", None, []),
    "busy": ("progressing", None, []),
    "worker-blocked": ("hung", "file-io", [1]),
    "worker-stopped": ("hung", "stopped", [1]),
    "worker-raised": ("hung", "ipc-wait", [1]),
    "call-to-workers-blocked": ("hung", "file-io", [0, 1]),
}


def load(name):
    [evidence] = read_saved((DATA / "vllm" / f"{name}.json").read_bytes())
    return evidence


def engine_of(evidence):
    return next(member for member in evidence.members if "EngineCore" in member.command)


@pytest.mark.parametrize("name", LOOKS)
def test_each_look_gets_its_verdict(name):
    report = judge(load(name))
    assert (report.verdict, report.cause, report.culprit_ranks) == LOOKS[name]
    assert (report.state == "idle") == name.endswith("idle")


@pytest.mark.parametrize("name", LOOKS)
def test_without_knowing_vllm_it_is_right_or_unclear(name):
    file = DATA / "vllm" / f"{name}.json"
    report = gpudoctor_json("explain", file, env={"GPUDOCTOR_WITHOUT_FRAMEWORKS": "vllm"})
    verdict, _, culprits = LOOKS[name]
    assert report["verdict"] in (verdict, "unclear")
    assert set(report["culprit_ranks"]) <= set(culprits)


def test_the_chain_leads_from_the_engine_to_the_worker_that_it_waits_for():
    evidence = load("worker-raised")
    report = judge(evidence)
    assert [(link.ranks, link.waits_for) for link in report.chain] == [([], [1]), ([0], [2]), ([1], [])]
    assert report.chain[0].pid == engine_of(evidence).pid
    assert "exception" in report.findings[0].inferred[0]


def test_an_engine_that_waits_for_idle_workers_has_stalled_since_we_began_to_watch():
    evidence = load("idle")
    engine_of(evidence).threads = engine_of(load("worker-raised")).threads
    report = judge(evidence)
    assert (report.verdict, report.cause, report.culprit_ranks) == ("hung", "engine-stalled", [])
    assert report.stalled_seconds == evidence.window


def test_results_show_progress_where_no_collective_can_be_read():
    evidence = load("busy")
    evidence.tracks = []
    assert judge(evidence).headline.startswith("the engine completed steps")


@pytest.mark.parametrize(
    ("op", "shape", "state"),
    [
        ("broadcast", "768 elements", "idle"),
        ("all_reduce", "1 elements", "idle"),
        ("all_reduce", "768 elements", None),
    ],
)
def test_only_ranks_that_combine_data_show_that_an_unknown_server_has_work(op, shape, state):
    evidence = load("worker-raised")
    for member in evidence.members:
        member.unanswered_seconds = None
        for thread in member.threads:
            thread.series = None
            thread.frames = [one for one in thread.frames if not re.search("vllm/v1/|torch/nn/", one.file)]
    for call in (call for track in evidence.tracks for call in track.calls if not call.done):
        call.op, call.shape = op, shape
    report = judge(evidence)
    assert (report.state, report.verdict) == (state, "unclear" if state else "hung")


def beside_a_busy_replica(name):
    """A data-parallel server: its first replica is that of `busy`, and its second, with ranks 2 and 3, of `name`."""
    server, second = load("busy"), load(name)
    engine = engine_of(second)
    for member in (one for one in second.members if one.role != "launcher"):
        member.pid += 1000
        if member is not engine:
            member.rank, member.parent = member.rank + 2, member.parent + 1000
        server.members.append(member)
    server.tracks += (replace(one, rank=one.rank + 2, group=f"b{one.group}") for one in second.tracks)
    server.groups |= {f"b{group}": [rank + 2 for rank in ranks] for group, ranks in second.groups.items()}
    server.world_size = 4
    return server, engine


@pytest.mark.parametrize("name", [name for name in LOOKS if LOOKS[name][0] == "hung"])
def test_a_busy_replica_does_not_clear_a_stuck_one(name):
    server, engine = beside_a_busy_replica(name)
    report = judge(server)
    assert report.verdict == "unclear"
    assert set(report.culprit_ranks) <= {rank + 2 for rank in LOOKS[name][2]}
    assert f"(pid {engine.pid}) finished no work" in " ".join([report.headline, *report.findings[0].evidence])


@pytest.mark.parametrize("name", ["busy", "idle"])
def test_replicas_that_work_or_rest_are_progressing(name):
    assert judge(beside_a_busy_replica(name)[0]).verdict == "progressing"
