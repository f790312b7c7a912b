"""Entries whose numbers mean different things in different releases of torch."""

import pytest

from tests.explain.test_recorder import entry, pending, write_dumps
from tests.support.logs import answer_of, explain


def batch(collective, transfer, peer, state="completed"):
    """As torch 2.5 and 2.8 record one: only the closing entry completes, and it is not marked as a transfer."""
    send = pending(collective, f"send 0->{peer}", is_p2p=True, p2p_seq_id=transfer)
    return [send, entry(collective, "coalesced", state, p2p_seq_id=transfer)]


def test_a_batch_is_not_taken_for_the_collective_before_it(tmp_path):
    ranks = [batch(1, 1, peer=1), batch(1, 1, peer=0), []]
    assert answer_of(explain(write_dumps(tmp_path, ranks))) == ("healthy", None, [])


def test_an_unfinished_batch_waits_for_its_peer(tmp_path):
    ranks = [batch(1, 1, peer=2, state="scheduled"), [], []]
    assert answer_of(explain(write_dumps(tmp_path, ranks))) == ("hung", "collective-wait", [2])


def test_ranks_are_not_compared_where_batches_count_as_collectives(tmp_path):
    ranks = [[*batch(2, 0, peer=1), pending(3)], [*batch(2, 0, peer=0), pending(3)], [pending(2)]]
    report = explain(write_dumps(tmp_path, ranks))
    assert answer_of(report) == ("hung", "collective-wait", [])
    assert not any("fabric" in line for line in report.findings[0].inferred)


def test_a_group_that_was_made_again_counts_from_1(tmp_path):
    def again(*entries):
        return [entry(2), entry(3), *({**one, "pg_id": 1} for one in entries)]

    ranks = [again(entry(1), pending(2)), again(entry(1)), again(entry(1), pending(2))]
    assert answer_of(explain(write_dumps(tmp_path, ranks))) == ("hung", "collective-wait", [1])


@pytest.mark.parametrize(
    ("retired", "answer"), [(True, ("healthy", None, [])), (False, ("hung", "collective-wait", [1]))]
)
def test_gloo_retires_a_transfer_without_changing_its_state(retired, answer, tmp_path):
    def on_gloo(one, name, retired):
        return {**one, "profiling_name": f"gloo:{name}", "pg_id": 1, "retired": retired}

    first = on_gloo(pending(1), "all_reduce", retired=True)
    send = on_gloo(pending(1, is_p2p=True, p2p_seq_id=1), "send 0->1", retired)
    assert answer_of(explain(write_dumps(tmp_path, [[first, send], [first]]))) == answer
