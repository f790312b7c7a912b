"""Constructed evidence of pipelines and of actors, in shapes that are hard to stage."""

import pytest

from gpudoctor.diagnose.verdict.judge import judge
from gpudoctor.model.collectives import Call, Track
from gpudoctor.model.evidence import Evidence, Member
from gpudoctor.model.stacks import CounterSample, Frame, Resource, Syscall, Thread

PACKAGES = "/env/site-packages"
BARRIER = Frame("barrier", f"{PACKAGES}/torch/distributed/distributed_c10d.py", 1)
BATCH = Frame("_wait_batch_p2p", f"{PACKAGES}/torch/distributed/pipelining/schedules.py", 1)
GET = Frame("Worker.get_objects", f"{PACKAGES}/ray/_private/worker.py", 1)
MAIN_LOOP = Frame("Worker.main_loop", f"{PACKAGES}/ray/_private/worker.py", 2)
EVENT_LOOP = Frame("BaseEventLoop._run_once", "/usr/lib/python3.12/asyncio/base_events.py", 1)


def ours(function="<module>"):
    return Frame(function, "/job/train.py", 7)


def thread(*frames, main=True, call="futex", **fields):
    still = [CounterSample(0.0), CounterSample(2.0)]
    return Thread(main=main, frames=list(frames), syscall=Syscall(call), counters=still, **fields)


def rank(number, *frames, **fields):
    return Member(rank=number, pid=100 + number, communicates=True, threads=[thread(*frames, **fields)])


def actor(pid, *frames, **fields):
    return Member(role="other", pid=pid, threads=[thread(*frames, MAIN_LOOP, **fields)])


def raylet(**fields):
    return Member(role="launcher", pid=2, listens=True, threads=[thread(call="epoll_wait")], **fields)


def outcome(members, tracks=()):
    size = sum(member.role == "rank" for member in members)
    report = judge(Evidence(window=2.0, world_size=size, members=members, tracks=list(tracks)))
    return report.verdict, report.cause, report.culprit_ranks, report.chain[-1].pid


def at(number, seq, done):
    return Track(
        source="recorder", rank=number, group="0", enqueued=seq, calls=[Call(seq, "barrier", done=done)]
    )


@pytest.mark.parametrize("earlier", [0, 5])
@pytest.mark.parametrize("top", [[BATCH], []], ids=["schedule", "handle"])
def test_a_stage_that_left_the_pipeline_for_a_collective_is_the_minority(top, earlier):
    stages = [rank(number, *top, ours(), source="request.wait()") for number in (0, 2)]
    tracks = [at(1, earlier + 1, done=False), *(at(number, earlier, True) for number in (0, 2) if earlier)]
    assert outcome([*stages, rank(1, BARRIER, ours())], tracks)[:3] == ("hung", "collective-mismatch", [1])


def test_stages_that_all_wait_for_transfers_from_lines_of_their_own_are_no_mismatch():
    stages = [rank(number, BATCH, Frame("<module>", "/job/train.py", number + 1)) for number in range(3)]
    assert outcome(stages)[:3] == ("hung", "collective-wait", [])


def stuck_actor(pid):
    return actor(pid, ours("Reader.read"), call="read", resource=Resource(kind="file", name="/data/x"))


@pytest.mark.parametrize(("has_more_nodes", "verdict"), [(False, "hung"), (True, "unclear")])
def test_a_call_may_be_running_on_another_node(has_more_nodes, verdict):
    members = [rank(0, GET, ours()), stuck_actor(7), raylet(has_remote_peer=has_more_nodes)]
    assert outcome(members) == (verdict, "file-io", [0], 7)


def test_a_call_that_no_worker_runs_may_be_queued():
    assert outcome([rank(0, GET, ours()), actor(7), raylet()])[0] == "unclear"


@pytest.mark.parametrize(("has_event_loop", "verdict"), [(False, "hung"), (True, "unclear")])
def test_actors_that_all_wait_are_stuck_unless_a_coroutine_may_be_running(has_event_loop, verdict):
    spare = actor(9)
    spare.threads += [thread(EVENT_LOOP, main=False, call="epoll_wait")] * has_event_loop
    callers = [actor(pid, GET, ours("Peer.exchange")) for pid in (7, 8)]
    assert outcome([rank(0, GET, ours()), *callers, spare, raylet()])[0] == verdict


def test_the_line_says_which_of_two_stuck_actors_is_awaited():
    other = actor(6, ours("Saver.save"), call="write", resource=Resource(kind="file", name="/out/x"))
    driver = rank(0, GET, ours(), source="ray.get(source.read.remote())")
    assert outcome([driver, other, stuck_actor(7), raylet()])[-1] == 7


def test_ranks_between_two_calls_are_not_blamed_for_what_their_driver_waits_for():
    driver = Member(role="launcher", pid=1, threads=[thread(GET, ours())])
    members = [rank(0, MAIN_LOOP), rank(1, MAIN_LOOP), driver, stuck_actor(7), raylet()]
    assert outcome(members) == ("hung", "file-io", [], 7)


def test_ranks_that_all_wait_in_a_library_that_we_do_not_know_get_their_line_and_no_cause():
    members = [rank(number, Frame("sync", f"{PACKAGES}/acme/sync.py", 1), ours()) for number in (0, 1)]
    assert outcome(members) == ("hung", None, [], 100)


@pytest.mark.parametrize(("job_key", "verdict"), [(None, "unclear"), ("localhost|29500", "hung")])
def test_a_lone_process_in_a_collective_has_unseen_peers_unless_its_launcher_says_otherwise(job_key, verdict):
    evidence = Evidence(window=2.0, world_size=1, job_key=job_key, members=[rank(0, BARRIER, ours())])
    assert judge(evidence).verdict == verdict


def test_the_ports_that_jax_processes_open_for_each_other_do_not_make_a_server():
    gather = Frame("process_allgather", f"{PACKAGES}/jax/experimental/multihost_utils.py", 1)
    stacks = [gather, gather, Frame("Queue.get", "/usr/lib/python3.12/queue.py", 1)]
    members = [
        Member(rank=number, pid=100 + number, listens=True, threads=[thread(top, ours())])
        for number, top in enumerate(stacks)
    ]
    assert outcome(members)[:3] == ("hung", "lock-wait", [2])
