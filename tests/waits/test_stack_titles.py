"""What `stacks` calls the owners of its stacks."""

import pytest

from gpudoctor.diagnose.waits.merge_stacks import merge_stacks
from gpudoctor.render.stacks import title_of
from tests.corpus.looks import read_answers


@pytest.mark.parametrize(
    ("look", "titles"),
    [
        ("plain/lock_copied_by_fork", {"the process", "1 child of the process"}),
        ("demo/endless_poll", {"rank 1"}),
    ],
)
def test_only_a_job_of_several_processes_has_ranks(look, titles):
    stacks = merge_stacks(read_answers()[look].evidence())
    assert titles <= {title_of(group, stacks) for group in stacks.groups}
