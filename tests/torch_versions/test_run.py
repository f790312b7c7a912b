"""`run` and `explain` on each torch's own timeouts, log lines and dumps."""

import json

import pytest

from tests.support.cli import GPUDOCTOR
from tests.support.logs import TIMED_OUT, answer_of, explain
from tests.torch_versions.launch import has_nccl2
from tests.torch_versions.stage import Stage

pytestmark = pytest.mark.compat

# After a timeout torch waits for its dumps: 2.5 for eight minutes, and later releases for one.
ABORT_SOON = {"TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": "15", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "4000"}


def supervise(jobs, torch, scene, *options, **variables):
    """Play the scene under `run` until that gives up, and return the attempt's folder."""
    run = [GPUDOCTOR, "run", "--max-restarts=0", "--evidence=evidence", *options, "--"]
    stage = Stage(jobs, torch, under=run, **variables)
    stage.begin(scene)
    assert stage.status() != 0, stage.log()
    return jobs.folder / "evidence/attempt-0"


def verdict_in(attempt):
    report = json.loads((attempt / "report.json").read_text())
    return report["verdict"], report["cause"], report["culprit_ranks"]


def test_a_job_that_times_out(torch, jobs):
    attempt = supervise(jobs, torch, "timeout", **ABORT_SOON)
    verdict, cause, culprits = verdict_in(attempt)
    # `run` knows that the rank slept only if it happened to look in time.
    assert (verdict, culprits) == (TIMED_OUT, [1]) and cause in ("collective-timeout", "sleep")
    # The launcher may end the second victim before it has spoken or dumped, which leaves the culprit in doubt.
    verdict, cause, culprits = answer_of(explain(attempt / "output.log"))
    assert (verdict, cause) == (TIMED_OUT, "collective-timeout") and culprits in ([1], [])
    verdict, cause, culprits = answer_of(explain(attempt / "recorder"))
    assert (verdict, cause) == ("hung", "collective-wait") and culprits in ([1], [])


def test_a_job_that_is_ended_before_its_timeout(torch, jobs):
    attempt = supervise(jobs, torch, "transitive", "--hang-after=10")
    assert verdict_in(attempt) == ("hung", "sleep", [2])
    [job] = json.loads((attempt / "evidence.json").read_text())["jobs"]
    assert {track["rank"] for track in job["tracks"] if track["source"] == "recorder"} == {0, 1, 2}
    if not has_nccl2(torch):  # That one cannot be asked for a dump.
        assert answer_of(explain(attempt / "recorder")) == ("hung", "collective-wait", [2])
