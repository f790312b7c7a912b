"""A straggler under torch's real NCCL backends. The oldest has its recorder off, so its counters are polled."""

import pytest

from tests.support.cli import gpudoctor_json
from tests.support.pretend_gpu import Node
from tests.torch_versions.launch import Launch, release

pytestmark = pytest.mark.compat


def test_a_straggler(either_torch, jobs, tmp_path):
    launch = Launch(jobs, either_torch, Node(either_torch, tmp_path), "straggler.py")
    report = gpudoctor_json("why-slow", launch.ready_ranks()[0], "--window", 6)

    assert (report["verdict"], report["cause"], report["culprit_ranks"]) == ("slow", "slow-rank", [1])
    assert report["hot_spots"][0]["function"] == "augment"
    assert report["lost_share"] * report["step_seconds"] == pytest.approx(0.2, abs=0.06)
    source = "flight recorder" if release(either_torch) >= (2, 11) else "counters"
    assert report["findings"][0]["evidence"][-1].endswith(source)
