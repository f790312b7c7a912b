"""The evidence that profiling a made-up job would give. Its true loss is known exactly, and it takes no time.

Stacks are sampled at random intervals, as py-spy does, so the rules meet the same noise as on a real job.
"""

import random
from bisect import bisect_right
from typing import NamedTuple

from gpudoctor.model.collectives import Track, TrackSample
from gpudoctor.model.evidence import Evidence, Member, Node
from gpudoctor.model.profile import Profile, Scheduling, StackTrace
from gpudoctor.model.stacks import CounterSample, Frame, Thread

START = 1_700_000_000.0
TORCH = "/venv/lib/python3.11/site-packages/torch"
MAIN = Frame("<module>", "/job/train.py", 90)


def line(function, number):
    return (Frame(function, "/job/train.py", number), MAIN)


AUGMENT, FORWARD = line("augment", 10), line("forward", 20)
IN_LOADER = (
    Frame("get", "/usr/lib/python3.11/multiprocessing/queues.py", 113),
    Frame("_next_data", f"{TORCH}/utils/data/dataloader.py", 1),
    *line("fetch", 30),
)
IN_SAVE = (Frame("save", f"{TORCH}/serialization.py", 1), *line("keep", 40))
IN_ALL_REDUCE = (Frame("all_reduce", f"{TORCH}/distributed/distributed_c10d.py", 1), *line("exchange", 50))
IN_BACKWARD = (Frame("_engine_run_backward", f"{TORCH}/autograd/graph.py", 1), *line("learn", 60))
IN_SYNC = (Frame("synchronize", f"{TORCH}/cuda/__init__.py", 1), *line("report", 70))
IN_UNKNOWN_LIBRARY = (Frame("meet", "/venv/lib/python3.11/site-packages/acme/net.py", 1), *line("share", 80))


class Work(NamedTuple):
    stack: tuple
    seconds: float
    collecting: bool = False
    queued: float = 0.0  # Further seconds, in the queue for a CPU.


class Call(NamedTuple):
    kind: int = 0
    blocks: bool = True
    stack: tuple = IN_ALL_REDUCE
    group_size: int | None = None  # Among so many neighbouring ranks, and not all.


def simulate(step_of, ranks=3, *, seconds=10.0, seed=0, recorder=True, clocks=None, rate=35, jitter=0.02):
    """`step_of(rank, step)` lists a step's `Work` and `Call`s. `clocks` gives each rank a node with that error."""
    chance = random.Random(seed)
    now = [START - 3.0] * ranks
    spans = [[] for _ in range(ranks)]
    histories = {}
    step = 0
    while min(now) < START + seconds + 1:
        for actions in zip(*(step_of(rank, step) for rank in range(ranks)), strict=True):
            if isinstance(actions[0], Call):
                _call(actions[0], now, spans, histories, chance)
                continue
            for rank, work in enumerate(actions):
                spans[rank].append((now[rank], work))
                now[rank] += work.seconds * chance.gauss(1, jitter) + work.queued
        step += 1
    hosts = [f"n{rank}" if clocks else "n0" for rank in range(ranks)]
    errors = clocks or [0.0] * ranks
    return Evidence(
        job="train.py",
        window=seconds,
        profiled=True,
        world_size=ranks,
        nodes=[Node(host=host, cpu_count=8) for host in dict.fromkeys(hosts)],
        members=[
            _member(rank, hosts[rank], spans[rank], seconds, errors[rank], rate, chance)
            for rank in range(ranks)
        ],
        tracks=[_track(*key, calls, seconds, errors[key[0]], recorder) for key, calls in histories.items()],
    )


def as_dumps(evidence):
    """What is left of it in flight-recorder dumps."""
    for track in evidence.tracks:
        track.at, track.earlier = None, []
    return Evidence(tracks=evidence.tracks, world_size=evidence.world_size)


def _call(call, now, spans, histories, chance):
    size = call.group_size or len(now)
    for first in range(0, len(now), size):
        members = range(first, first + size)
        release = max(now[rank] for rank in members)
        for rank in members:
            group = f"{size}-{first}" if call.group_size else "0"
            histories.setdefault((rank, group), []).append((now[rank], call.kind))
            if call.blocks:
                spans[rank].append((now[rank], Work(call.stack, release - now[rank])))
                now[rank] = release
            now[rank] += chance.uniform(0.0005, 0.001)


def _track(rank, group, calls, seconds, error, recorder):
    calls = [(at, kind) for at, kind in calls if at <= START + seconds]
    before = sum(at < START for at, _ in calls)
    return Track(
        source="recorder" if recorder else "counter",
        rank=rank,
        group=group,
        enqueued=len(calls),
        at=START + seconds + error,
        earlier=[TrackSample(START + error, before)],
        history=[(seq, at + error) for seq, (at, _) in enumerate(calls, start=1)] if recorder else [],
        call_kinds=[kind for _, kind in calls] if recorder else [],
    )


def _member(rank, host, spans, seconds, error, rate, chance):
    starts = [at for at, _ in spans]
    trace, stacks, at = StackTrace(rate=rate, end=START + seconds + error), {}, START
    while at < START + seconds:
        stack = stacks.setdefault(spans[bisect_right(starts, at) - 1][1].stack, len(stacks))
        if not trace.changes or trace.changes[-1][1] != stack:
            trace.changes.append((at + error, stack))
        at += chance.expovariate(rate)
    trace.frames = list(dict.fromkeys(frame for stack in stacks for frame in stack))
    trace.stacks = [[trace.frames.index(frame) for frame in stack] for stack in stacks]
    profile = Profile(trace=trace, collections=[], scheduling=Scheduling(cpus=list(range(8))))
    queued = 0.0
    for (start, work), end in zip(spans, starts[1:], strict=False):
        queued += work.queued
        profile.counters.append(CounterSample(end + error, 0.0, queued))
        if work.collecting and work.seconds and START <= start <= START + seconds:
            profile.collections.append((start + error, end + error))
    counters = [CounterSample(START + error), CounterSample(START + seconds + error, 1.0, slices=1000)]
    thread = Thread(main=True, tid=100 + rank, frames=list(next(iter(stacks))), counters=counters)
    return Member(rank=rank, pid=100 + rank, host=host, communicates=True, threads=[thread], profile=profile)
