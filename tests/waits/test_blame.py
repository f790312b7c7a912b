"""The engine on constructed evidence: the shapes that are hard to stage with real processes."""

import ast

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from gpudoctor.collect.live.collectives import add_first_reading
from gpudoctor.diagnose.ranks.graph import dead_ends
from gpudoctor.diagnose.verdict.judge import judge
from gpudoctor.diagnose.waits.activity import activity_of
from gpudoctor.model.collectives import Call, Track
from gpudoctor.model.evidence import Evidence, Member, Node
from gpudoctor.model.stacks import CounterSample, Frame, Resource, Syscall, Thread
from gpudoctor.model.wording import rank_list
from gpudoctor.readers.stacks.rank_tests import rank_test_around

C10D = "/env/site-packages/torch/distributed/distributed_c10d.py"


def counted(**rise):
    return [CounterSample(0.0), CounterSample(2.0, **rise)]


def rank(number, call="futex", op=None, resource=None, host="a", **facts):
    frames = [*([Frame(op, C10D, 1)] if op else []), Frame("main", "/job/train.py", 7)]
    thread = Thread(
        main=True, frames=frames, syscall=Syscall(call), counters=counted(), resource=resource, facts=facts
    )
    return Member(rank=number, pid=100 + number, host=host, state="S", threads=[thread])


def at(number, seq, op="all_reduce", group="0", done=False, **call):
    return Track(
        source="recorder", rank=number, group=group, enqueued=seq, calls=[Call(seq, op, done=done, **call)]
    )


def live(members, tracks=(), world_size=None, **more):
    size = world_size or len(members)
    return judge(Evidence(window=2.0, world_size=size, members=members, tracks=list(tracks), **more))


def outcome(report):
    return report.verdict, report.cause, report.culprit_ranks


def test_the_majority_is_blamed_when_most_ranks_are_stuck_on_storage():
    shard = Resource(kind="file", name="/data/x", mount="/data", filesystem="nfs4")
    report = live([rank(0, op="all_reduce"), *(rank(n, "read", resource=shard) for n in (1, 2, 3))])
    assert outcome(report) == ("hung", "file-io", [1, 2, 3])
    assert "wait on /data" in " ".join(report.findings[0].inferred)


@pytest.mark.parametrize("counted", [True, False])
@pytest.mark.parametrize(("ops", "culprits"), [("aab", [2]), ("ab", []), ("aabb", []), ("aaabb", [3, 4])])
def test_a_mismatch_blames_the_minority_and_a_tie_nobody(ops, culprits, counted):
    names = [{"a": "all_reduce", "b": "barrier"}[letter] for letter in ops]
    tracks = [at(n, 9, op) for n, op in enumerate(names)] if counted else []
    report = live([rank(n, op=op) for n, op in enumerate(names)], tracks)
    assert outcome(report) == ("hung", "collective-mismatch", culprits)


def test_unseen_ranks_could_turn_a_minority_into_the_majority():
    members = [rank(0, op="barrier"), rank(1, op="all_reduce"), rank(2, op="all_reduce")]
    report = live(members, [at(0, 9, "barrier"), at(1, 9), at(2, 9)], world_size=8)
    assert (report.cause, report.culprit_ranks) == ("collective-mismatch", [])


def test_sizes_that_differ_are_a_mismatch():
    tracks = [at(n, 4, shape=shape) for n, shape in enumerate(["3 elements", "4 elements", "3 elements"])]
    assert outcome(live([rank(n, op="all_reduce") for n in range(3)], tracks)) == (
        "hung",
        "collective-mismatch",
        [1],
    )


def test_swapped_groups_with_identical_stacks():
    tracks = [at(n, 9, group="1", done=n == 1) for n in (0, 2)] + [at(1, 8, group="1", done=True)]
    tracks += [at(n, 8, group="2", done=True) for n in (0, 2)] + [at(1, 9, group="2")]
    assert outcome(live([rank(n, op="all_reduce") for n in range(3)], tracks)) == (
        "hung",
        "collective-mismatch",
        [1],
    )


def test_a_stopped_rank_is_the_culprit_though_it_entered_the_collective():
    members = [rank(n, op="all_reduce") for n in range(3)]
    members[1].state = "T"
    report = live(members, [at(n, 9) for n in range(3)])
    assert outcome(report) == ("hung", "stopped", [1])
    assert (report.findings[0].commands, report.suspended) == (["kill -CONT 101"], False)


def test_a_rank_that_has_exited_ends_the_wait():
    report = live([rank(0, op="all_reduce")], [at(0, 9)], world_size=2, gone_ranks=[1])
    assert (report.verdict, report.culprit_ranks) == ("hung", [1])


def test_a_rank_in_teardown_waits_for_one_that_is_stuck_but_holds_up_one_in_a_collective():
    leaving = rank(0, op="destroy_process_group")
    assert outcome(live([leaving, rank(1, "nanosleep")])) == ("hung", "sleep", [1])
    assert outcome(live([leaving, rank(1, op="all_reduce")])) == ("hung", "shutdown-wait", [0])
    report = live([leaving, rank(1, op="destroy_process_group")])
    assert (report.verdict, report.cause) == ("hung", "shutdown-wait")
    assert "before the CUDA runtime unloads" in report.findings[0].remedy


def test_a_rank_that_never_joined():
    assert outcome(live([rank(0, "poll", "init_process_group"), rank(1, "nanosleep")])) == (
        "hung",
        "sleep",
        [1],
    )


def test_ranks_that_poll_or_want_a_lock_are_not_blamed_beside_one_that_is_stuck():
    stuck, polling = rank(0, "recvfrom"), rank(1, "nanosleep")
    polling.threads[0].counters, polling.threads[0].syscall.timed = counted(slices=20), True
    assert outcome(live([stuck, polling])) == ("hung", "network-io", [0])
    report = live([stuck, rank(1, "flock", resource=Resource(kind="lock", name="/cache/lock", pids=[100]))])
    assert outcome(report) == ("hung", "network-io", [0])
    assert (report.chain[0].ranks, report.chain[0].victim, report.chain[0].resource) == (
        [1],
        True,
        "/cache/lock",
    )


def test_a_rank_that_waits_for_a_key_in_the_store_is_a_victim():
    waiter = rank(0, "poll", resource=Resource(kind="socket", name="10.0.0.1:29500"))
    waiter.threads[0].source = 'store.wait(["done"])'
    assert outcome(live([waiter, rank(1, "nanosleep")])) == ("hung", "sleep", [1])


def test_culprits_with_different_causes_are_told_apart():
    report = live([rank(0, op="all_reduce"), rank(1, "flock"), rank(2, "flock"), rank(3, "recvfrom")])
    assert report.headline == "ranks 1-2 wait for a file lock, and rank 3 is stuck elsewhere"


def test_a_rank_that_enqueued_less_is_not_behind_if_it_is_in_the_call_that_all_wait_in():
    tracks = [at(n, 100) for n in range(3)]
    tracks[1].enqueued = tracks[2].enqueued = 103
    assert outcome(live([rank(n, op="all_reduce") for n in range(3)], tracks)) == (
        "hung",
        "collective-wait",
        [],
    )


def test_a_receive_leads_to_the_rank_that_does_not_send():
    members = [rank(0, op="recv", src="1"), rank(1, op="recv", src="2"), rank(2, "nanosleep")]
    assert outcome(live(members)) == ("hung", "sleep", [2])


def test_a_pause_that_the_job_often_makes_is_not_a_hang():
    tracks = [at(0, 9, age=3.0, timeout=600.0), at(1, 8, done=True, age=30.0)]
    members = [rank(0, op="all_reduce"), rank(1, "nanosleep")]
    report = live(members, tracks)
    assert (report.verdict, report.stalled_seconds, report.watchdog_seconds) == ("hung", 3.0, 597.0)
    tracks[0].history = [(7, 100.0), (8, 120.0), (9, 140.0)]
    assert live(members, tracks).verdict == "unclear"


def test_the_ranks_of_a_silent_node_are_suspects():
    nodes = [Node(host="a"), Node(host="b", answered=False)]
    report = live([rank(0, op="all_reduce")], [at(0, 9)], world_size=2, nodes=nodes)
    assert (report.verdict, report.culprit_ranks) == ("unclear", [1])


def test_a_pipeline_thousands_deep_fits_on_a_screen():
    members = [rank(n, op="recv", src=str(n + 1)) for n in range(3000)] + [rank(3000, "nanosleep")]
    report = live(members)
    assert report.culprit_ranks == [3000]
    assert len(report.chain) <= 5


@given(st.lists(st.tuples(st.integers(0, 7), st.integers(0, 7)), max_size=14))
def test_dead_ends_are_the_sets_that_reach_only_themselves(pairs):
    edges = {node: [to for start, to in pairs if start == node] for node in range(8)}

    def reach(start):
        found = [start]
        for node in found:
            found += [to for to in dict.fromkeys(edges[node]) if to not in found]
        return frozenset(found)

    expected = {reach(node) for node in edges if all(node in reach(other) for other in reach(node))}
    assert set(map(frozenset, dead_ends(edges, edges))) == expected


def test_rank_lists_stay_on_one_line():
    assert rank_list([0, 1, 2, *range(5, 512)]) == "ranks 0-2, 5-511 (510 ranks)"
    assert rank_list(range(0, 16384, 2)) == "ranks 0, 2, 4, ..., 16382 (8,192 ranks)"


def test_a_quick_poll_that_queues_for_a_cpu_is_not_busy():
    poll, work = counted(ran=0.01, queued=1.2, slices=600), counted(ran=0.3, queued=1.7, slices=100)
    assert (activity_of(poll).cpu_share, activity_of(work).cpu_share) == (0.005, 1.0)


def test_a_group_with_two_backends_keeps_two_counts():
    def tracks(backend, counts):
        return [replace(at(n, seq, done=seq < 9), backend=backend) for n, seq in enumerate(counts)]

    first, second = (tracks("gloo", (3, 3)) + tracks("nccl", (9, 8)) for _ in range(2))
    add_first_reading(second, first, 0.0)
    assert outcome(live([rank(0, op="all_reduce"), rank(1, "nanosleep")], second)) == ("hung", "sleep", [1])


def test_a_rank_whose_counters_were_not_read_is_not_called_still():
    unmeasured = rank(1, "nanosleep")
    unmeasured.threads[0].counters = []
    assert live([rank(0, op="all_reduce"), unmeasured]).verdict == "unclear"


def parked(number, call="futex"):
    """A rank in the C code of a library that we know nothing of."""
    member = rank(number, call)
    member.threads[0].frames.insert(0, Frame("exchange", "/env/site-packages/novel/stage.py", 1))
    return member


@pytest.mark.parametrize("call", ["futex", "clock_nanosleep"])
def test_unknown_waits_are_presumed_victims_of_a_wait_that_was_seen(call):
    report = live([parked(0, call), rank(1, "openat"), parked(2, call)])
    assert outcome(report) == ("hung", "file-io", [1])
    assert (report.chain[0].ranks, report.chain[0].victim) == ([0, 2], True)
    assert "presumably" in " ".join(report.findings[0].inferred)


def test_an_unknown_wait_that_is_behind_is_still_a_victim_of_one_that_was_seen():
    tracks = [at(0, 9), at(1, 8, done=True), at(2, 8, done=True)]
    assert outcome(live([rank(0, op="all_reduce"), rank(1, "openat"), parked(2)], tracks)) == (
        "hung",
        "file-io",
        [1],
    )


def test_an_unknown_wait_is_blamed_only_on_other_evidence():
    assert outcome(live([parked(0), parked(1)])) == ("hung", None, [])
    assert live([rank(0, op="all_reduce"), parked(1), parked(2)]).culprit_ranks == []
    assert live([rank(0, op="all_reduce"), rank(1, op="all_reduce"), parked(2)]).culprit_ranks == [2]
    assert live([parked(0), parked(1)], [at(0, 9), at(1, 8, done=True)]).culprit_ranks == [1]


@pytest.mark.parametrize("counted", [True, False])
def test_hardware_is_suspected_only_on_sequence_numbers(counted):
    tracks = [at(n, 9) for n in range(2)] if counted else []
    [finding] = live([rank(n, op="all_reduce") for n in range(2)], tracks).findings
    assert ("GPU or the fabric" in " ".join(finding.inferred), "Xid" in finding.remedy) == (counted, counted)


def test_a_group_that_one_rank_has_never_used_is_a_mismatch_and_the_source_breaks_the_tie():
    members = [rank(0, op="barrier"), rank(1, op="all_reduce")]
    tracks = [at(0, 1, "barrier"), at(0, 16, group="1", done=True), at(1, 17, group="1")]
    assert outcome(live(members, tracks)) == ("hung", "collective-mismatch", [])
    members[0].threads[0].rank_test = "if rank == 0"
    report = live(members, tracks)
    assert outcome(report) == ("hung", "collective-mismatch", [0])
    assert "`if rank == 0`" in " ".join(report.findings[0].inferred)


@pytest.mark.parametrize(
    ("test", "number", "blamed"),
    [
        ("if rank == 1", 1, True),
        ("if not (rank != 0)", 0, True),
        ("else of if rank > 0", 0, True),
        ("if RANK in {-1, 0}", 0, True),
        ("if dist.get_rank() > 0", 1, True),
        ("if args.local_rank % 2", 1, True),
        ("if rank % 2", 1, True),
        ("if rank == world_size - 1", 1, True),
        ("@rank_zero_only", 0, True),
        ("if self.rank > 0", 1, False),
        ("if config.adapter_rank", 1, False),
        ("if not (rank == 0)", 1, False),
        ("if rank == 8", 1, False),
    ],
)
def test_a_rank_that_may_be_a_matrixs_breaks_no_tie(test, number, blamed):
    members = [rank(0, op="barrier"), rank(1, op="all_reduce")]
    members[number].threads[0].rank_test = test
    assert outcome(live(members)) == ("hung", "collective-mismatch", [number] * blamed)


@pytest.mark.parametrize("op", ["barrier", "all_reduce"])
def test_without_numbers_calls_that_name_a_group_may_rightly_differ(op):
    members = [rank(0, op=op), *(rank(n, op="all_reduce", group="given") for n in (1, 2))]
    members[0].threads[0].frames[-1] = Frame("evaluate", "/job/train.py", 70)
    report = live(members)
    assert outcome(report) == ("hung", "collective-wait", [])
    assert "one process group" in " ".join(report.findings[0].inferred)
    members[0].threads[0].rank_test = "if rank == 0"
    assert outcome(live(members)) == ("hung", "collective-mismatch", [0])


@pytest.mark.parametrize(("role", "state"), [("launcher", "starting"), ("rank", None)])
def test_a_launcher_that_reads_torch_in_is_only_starting(role, state):
    importing = rank(0, "read")
    importing.role, importing.rank = role, 0 if role == "rank" else None
    importing.threads[0].counters = counted(ran=1.0, slices=50, io_bytes=10**7)
    report = live([importing])
    assert (report.verdict, report.state) == ("unclear" if state else "progressing", state)


@pytest.mark.parametrize(
    ("op", "cause"), [("all_reduce", "collective-mismatch"), ("broadcast", "collective-wait")]
)
def test_one_operation_from_different_lines(op, cause):
    members = [rank(n, op=op) for n in range(3)]
    members[2].threads[0].frames[-1] = Frame("evaluate", "/job/train.py", 70)
    assert live(members, [at(n, 9, op) for n in range(3)]).cause == cause


@pytest.mark.parametrize(
    ("line", "test"),
    [(2, None), (4, "if trainer.is_global_zero and step"), (6, "else of if trainer.is_global_zero and step"),
     (8, None), (11, None)],
)  # fmt: skip
def test_the_rank_test_around_a_line(line, test):
    source = """for step in steps:
    train()
    if trainer.is_global_zero and step:
        save()
    else:
        wait()
    if lora_rank > 8 and ranking:
        merge()
if rank == 0:
    def helper():
        work()
"""
    assert rank_test_around(ast.parse(source), line) == test
