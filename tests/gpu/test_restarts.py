"""A two-rank NCCL job that is restarted must end with the weights of an undisturbed run."""

import json
import re

import pytest

from tests.gpu import settings
from tests.gpu.lab import GPUDOCTOR

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(100)]

HANG_AFTER = 10
_undisturbed = {}


def training(lab, *arguments):
    return lab.torchrun(2, "ddp.py", *arguments, "--steps=12")


def supervise(lab, fault, *options):
    """Return the finished `gpudoctor run`, and the cause and culprits of each attempt."""
    command = [*GPUDOCTOR, "run", "--evidence=evidence", "--restart-delay=0", "--max-restarts=1", *options]
    done = lab.run("run", [*command, "--", *training(lab, fault)])
    attempts = json.loads((lab.folder / "evidence/attempts.json").read_text())["attempts"]
    return done, [(attempt["cause"], attempt["culprit_ranks"]) for attempt in attempts]


def final_weights(done):
    assert done.returncode == 0, f"{done.args} failed"
    return re.search(r"^weights (\w+)", done.stdout, re.MULTILINE)[1]


def assert_recovered(lab, done):
    weights = final_weights(done)
    assert "attempt 1 step 11" in done.stdout
    assert "attempt 1 step 0" not in done.stdout, "it started again instead of resuming"
    assert lab.jobs.alive() == []
    if not _undisturbed:  # One run serves all the tests.
        _undisturbed["weights"] = final_weights(lab.run("undisturbed", training(lab, "none")))
    assert weights == _undisturbed["weights"]


def test_run_ends_a_hang_and_keeps_the_recorders(lab):
    done, attempts = supervise(lab, "worker", f"--hang-after={HANG_AFTER}")
    afterwards = lab.report("explain", "evidence")["attempts"][0]
    assert attempts == [("dataloader-wait", [1]), (None, [])]
    assert (afterwards["cause"], afterwards["culprit_ranks"]) == attempts[0]
    assert_recovered(lab, done)
    if settings.ON_CARD:  # gloo has no pipe through which to ask for a dump.
        dumps = (lab.folder / "evidence/attempt-0/recorder").iterdir()
        assert [dump.stat().st_size > 0 for dump in dumps] == [True, True]


def test_run_restarts_after_an_illegal_address(lab):
    done, attempts = supervise(lab, "illegal-address")
    assert "illegal memory access" in done.stderr
    assert attempts == [("cuda-context-corrupt", [1]), (None, [])]
    assert_recovered(lab, done)


def test_fork_and_monitor_restarts_after_an_illegal_address(lab):
    done = lab.run("job", training(lab, "illegal-address", "--fork"))
    assert "illegal memory access" in done.stderr
    assert_recovered(lab, done)
