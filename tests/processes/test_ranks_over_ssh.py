"""Which processes on another node `run` takes for its own. DeepSpeed starts them over ssh, outside Slurm."""

import pytest

from gpudoctor.act.remote_agent import _belongs
from gpudoctor.model.cluster import Sweep
from tests.processes.test_jobs import process


@pytest.mark.parametrize(
    ("variables", "is_ours"),
    [
        ({"GPUDOCTOR_SUPERVISOR": "10 500"}, True),
        ({"GPUDOCTOR_SUPERVISOR": "10 500", "SLURM_JOB_ID": 8}, False),
        ({"GPUDOCTOR_SUPERVISOR": "11 500"}, False),
        ({}, False),
    ],
)
def test_a_process_in_no_slurm_job_is_ours_only_with_our_mark(variables, is_ours):
    assert _belongs(Sweep(slurm_job="7", supervisor="10 500"), process(20, 1, **variables), {}) is is_ours
