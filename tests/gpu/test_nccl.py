"""Three NCCL ranks on one card, hung and healthy. No test asks NCCL's RAS."""

import json

import pytest

from tests.gpu import settings
from tests.gpu.lab import by_key

pytestmark = pytest.mark.gpu

RANKS = [0, 1, 2]


def ranks_read_from_memory(evidence, backend):
    """Return the ranks for which saved evidence holds that backend's sequence numbers.

    They come from the flight recorder, or where that is off from the group's own counter. From torch 2.15 the
    backend "nccl" calls itself nccl2.
    """
    [job] = json.loads(evidence.read_text())["jobs"]
    tracks = [track for track in job.get("tracks", []) if track["source"] in ("recorder", "counter")]
    return sorted({track["rank"] for track in tracks if track["backend"].removesuffix("2") == backend})


def assert_collectives_were_read(report, evidence, backend=settings.BACKEND):
    assert ranks_read_from_memory(evidence, backend) == RANKS, f"{backend} was not read: {report['gaps']}"
    assert not [gap for gap in report["gaps"] if "flight recorder" in gap["what"]]


def start(lab, *arguments):
    return lab.start(lab.torchrun(len(RANKS), "ddp.py", *arguments), ready=len(RANKS)).pid


def answer(report):
    return report["verdict"], report["cause"], report["culprit_ranks"]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("worker", "dataloader-wait"), ("stop", "stopped"), ("mismatch", "collective-mismatch")],
)
def test_a_hang_gets_its_cause_and_culprit(lab, fault, cause):
    report, evidence = lab.why_hang(start(lab, fault))
    assert answer(report) == ("hung", cause, [2]), report["headline"]
    assert_collectives_were_read(report, evidence)


def test_a_hang_in_a_group_of_both_gloo_and_nccl(lab):
    report, evidence = lab.why_hang(start(lab, "worker", "--gloo-too"))
    assert answer(report) == ("hung", "dataloader-wait", [2]), report["headline"]
    assert_collectives_were_read(report, evidence)
    assert_collectives_were_read(report, evidence, "gloo")


def test_a_healthy_job_raises_no_alarm_and_outlives_our_looks(lab):
    launcher = start(lab, "none")
    contexts, check = lab.report("contexts", launcher), lab.report("check")
    lab.gpudoctor("stacks", launcher)
    report, evidence = lab.why_hang(launcher)

    assert answer(report) == ("progressing", None, []), report["headline"]
    ranks = by_key(contexts["processes"], "pid")
    for rank in RANKS:
        process = ranks[lab.announced_pid(rank)]
        assert process["rank"] == rank
        assert [(context["gpu"], context["stray"]) for context in process["contexts"]] == [(0, False)]
    checks = by_key(check["checks"], "name")
    assert (checks["jobs"]["status"], checks["memory"]["status"]) == ("ok", "ok")
    assert_collectives_were_read(report, evidence)
