"""Jobs whose threads spin, with stand-ins for CUDA's and torch's threads: real hangs end, and healthy loops do not."""

import pytest
from msgspec.structs import replace

from gpudoctor.collect.live.observe import Look, observe
from gpudoctor.diagnose.supervision.limits import StallLimits
from gpudoctor.diagnose.supervision.stall_clock import StallClock
from gpudoctor.diagnose.verdict.judge import judge
from gpudoctor.diagnose.verdict.live import seconds_worth_waiting
from gpudoctor.model.collectives import Call, Track
from gpudoctor.model.evidence import Evidence, GpuSample, Member, Node
from gpudoctor.model.stacks import CounterSample, Frame, Resource, Syscall, Thread
from gpudoctor.model.supervision import Plan
from tests.corpus.looks import read_answers
from tests.run.test_proof import start

LINE = [Frame("main", "/job/train.py", 7)]
BARRIER = Frame("barrier", "/env/site-packages/torch/distributed/distributed_c10d.py")
STUCK_AT = 1000.0


def counted(now, share):
    return [CounterSample(at, ran=share * at) for at in (now - 2, now)]


def look_at(now, holds_gil=False, spinning_since=None, spinning_ranks=(1,)):
    """Rank 0 spins in all_reduce #9, and rank 1 opens a file."""
    spins = {"syscall": Syscall("running"), "counters": counted(now, 1)}
    victim = Thread(tid=10, main=True, frames=LINE, seen_at=[now - 2, now], holds_gil=holds_gil, **spins)
    blocked = {"syscall": Syscall("openat"), "resource": Resource(kind="file", name="/data/labels")}
    threads = [[victim], [Thread(tid=11, main=True, frames=LINE, counters=counted(now, 0), **blocked)]]
    for rank in spinning_ranks if spinning_since else ():
        threads[rank].append(Thread(tid=12 + rank, spinning_seconds=now - spinning_since, **spins))
    members = [
        Member(rank=rank, pid=10 + rank, uses_gpu=True, threads=own, other_threads=counted(now, 0))
        for rank, own in enumerate(threads)
    ]
    waiting = Track(source="recorder", rank=0, group="0", enqueued=9, at=now)
    waiting.calls = [Call(9, "all_reduce", created=STUCK_AT)]
    behind = replace(
        waiting, rank=1, enqueued=8, calls=[Call(8, "all_reduce", done=True, created=STUCK_AT - 1)]
    )
    return Evidence(window=2.0, world_size=2, members=members, tracks=[waiting, behind])


@pytest.mark.parametrize(
    ("habits", "ended"),
    [
        ({}, True),
        ({"holds_gil": True}, True),
        ({"spinning_since": STUCK_AT - 600}, True),
        ({"spinning_since": STUCK_AT + 1}, False),  # It began as the job stopped, and may be its work.
        ({"spinning_since": STUCK_AT + 1, "spinning_ranks": (0, 1)}, True),
    ],
)
def test_spinning_that_is_no_work_does_not_keep_a_hang_alive(habits, ended):
    clock, limits = StallClock(), StallLimits(Plan(command=("job",)))
    for now in range(int(STUCK_AT) + 30, int(STUCK_AT) + 700, 30):
        evidence = look_at(now, **habits)
        report = judge(evidence)
        limits.note(clock.note(evidence, report, now), report)
    assert (report.verdict, report.culprit_ranks, limits.exhausted) == ("hung", [1], ended)


def test_a_native_thread_that_never_sleeps_is_listed_with_its_age(jobs):
    source = """
        import ctypes
        libc, lock = ctypes.CDLL(None), ctypes.c_int()
        libc.pthread_spin_init(ctypes.byref(lock), 0); libc.pthread_spin_lock(ctypes.byref(lock))
        libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.pthread_spin_lock, ctypes.byref(lock))
        ready(); time.sleep(3600)
        """
    [evidence] = observe(start(jobs, source).pid, Look(window=2))
    [age] = [thread.spinning_seconds for thread in evidence.members[0].threads if not thread.main]
    assert age >= evidence.window - 0.1


AUTOGRAD = """
    import ctypes
    libc, work = ctypes.CDLL(None), ctypes.create_string_buffer(64)

    @ctypes.CFUNCTYPE(None)
    def autograd():
        libc.prctl(15, b"pt_autograd_0")
        while True: libc.sem_wait(work)

    libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, autograd, None)
    ready(); time.sleep(3600)
    """


def test_the_autograd_thread_keeps_its_name_though_py_spy_lists_it(jobs):
    [evidence] = observe(start(jobs, AUTOGRAD).pid, Look(window=0.5))
    assert [thread.name for thread in evidence.members[0].threads].count("pt_autograd_0") == 1


@pytest.mark.parametrize(
    ("call", "wakes", "progressing"),
    [
        (Syscall("futex"), 20, True),
        (Syscall("futex"), 0, False),
        (Syscall("nanosleep", timed=True), 1600, False),
    ],
)
def test_an_autograd_thread_shows_steps_unless_it_only_polls(call, wakes, progressing):
    evidence = replace(look_at(2.0), world_size=1, tracks=[])
    del evidence.members[1]
    counters = [CounterSample(0.0), CounterSample(2.0, ran=0.01, slices=wakes)]
    evidence.members[0].threads.append(Thread(tid=13, name="pt_autograd_0", syscall=call, counters=counters))
    assert (judge(evidence).verdict == "progressing") == progressing


@pytest.mark.parametrize("library", [[], [BARRIER]])
@pytest.mark.parametrize(("age", "verdict"), [(3, "unclear"), (30, "hung")])
def test_a_call_that_every_rank_has_issued_may_be_queued_behind_kernels(library, age, verdict):
    evidence = look_at(STUCK_AT + age)
    victim, waiting = evidence.members[0], evidence.tracks[0]
    victim.threads[0].frames = library + LINE
    evidence.members[1], evidence.tracks[1] = replace(victim, rank=1, pid=11), replace(waiting, rank=1)
    evidence.nodes = [Node(host="a", gpu_samples=[GpuSample(0.0, 0, memory_utilisation=0, utilisation=100)])]
    assert judge(evidence).verdict == verdict
    assert (seconds_worth_waiting(evidence) > 0) == (verdict == "unclear")


@pytest.mark.parametrize(
    ("reading", "proof"), [({}, "collective"), ({"utilisation": 0}, None), ({"memory_utilisation": 40}, None)]
)
def test_ranks_that_nap_in_any_call_are_in_a_collective_if_their_gpus_only_spin(reading, proof):
    evidence = read_answers()["timed/hang_past_the_recorder"].evidence()
    [node] = evidence.nodes
    node.gpu_samples = [replace(sample, **reading) for sample in node.gpu_samples]
    assert judge(evidence).proof == proof


def test_what_torchrun_reads_is_nothing_that_a_sleeping_rank_waits_for():
    evidence = read_answers()["demo/endless_poll"].evidence()
    [launcher] = (member for member in evidence.members if member.role == "launcher")
    counters = launcher.threads[0].counters
    counters[-1] = replace(counters[-1], io_bytes=counters[-1].io_bytes + 10**6)
    assert judge(evidence).verdict == "hung"
