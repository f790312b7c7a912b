"""`contexts` on a real torch job with several pretend GPUs, which no single card can show."""

import pytest

from tests.support.cli import gpudoctor, gpudoctor_json
from tests.support.pretend_gpu import Node
from tests.support.sandbox import sandboxed
from tests.torch_versions.launch import Launch

pytestmark = pytest.mark.compat

BARE_CONTEXT = 518 << 20


def start(torch, jobs, nvml, manner, **variables):
    """Return the ranks' pids, and the variables under which NVML shows their contexts."""
    node = Node(torch, jobs.folder, gpus=4, spin=False)
    node.add_device_nodes()
    ranks = Launch(jobs, torch, node, "placement.py", manner, **variables).ready_ranks()
    return ranks, nvml.env(*node.nvml_gpus())


def placement(result):
    """Return each rank's pid, own GPU and stray GPUs."""
    return [
        (row["pid"], row["own_gpu"], [context["gpu"] for context in row["contexts"] if context["stray"]])
        for row in result["processes"]
    ]


@sandboxed
def test_ranks_that_touch_gpu_0_before_choosing_their_own(newest_torch, jobs, nvml):
    ranks, env = start(newest_torch, jobs, nvml, "careless")
    result = gpudoctor_json("contexts", env=env)
    assert placement(result) == [(ranks[0], 0, []), (ranks[1], 1, [0]), (ranks[2], 2, [0])]
    assert result["wasted_memory"] == 2 * BARE_CONTEXT
    assert [finding["code"] for finding in result["findings"]] == ["stray-context"]

    done = gpudoctor("contexts", ranks[0], env=env)
    assert done.returncode == 1
    assert "2 stray contexts on GPU 0" in done.stdout


@sandboxed
def test_the_stray_contexts_are_on_the_first_visible_gpu(newest_torch, jobs, nvml):
    ranks, env = start(newest_torch, jobs, nvml, "careless", CUDA_VISIBLE_DEVICES="3,1,2")
    result = gpudoctor_json("contexts", env=env)
    assert placement(result) == [(ranks[0], 3, []), (ranks[1], 1, [3]), (ranks[2], 2, [3])]


@sandboxed
def test_ranks_that_choose_their_gpu_first(newest_torch, jobs, nvml):
    ranks, env = start(newest_torch, jobs, nvml, "careful")
    result = gpudoctor_json("contexts", env=env)
    assert placement(result) == [(ranks[0], 0, []), (ranks[1], 1, []), (ranks[2], 2, [])]
    assert (result["findings"], result["complete"]) == ([], True)
    assert gpudoctor("contexts", env=env).returncode == 0
