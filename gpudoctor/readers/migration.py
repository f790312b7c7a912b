"""Turn format 1 into format 2. It kept rates, so we make up the samples that would give those rates."""

from gpudoctor.model.collectives import Track, TrackSample
from gpudoctor.model.evidence import Evidence, GpuSample, Member, Node
from gpudoctor.model.format_1 import Activity1, Evidence1, Node1, Thread1, Track1
from gpudoctor.model.stacks import LOCALS, CounterSample, StackSample, Thread
from gpudoctor.model.structs import copy_as

_UNKNOWN = -1  # For the number of a GPU or of a call.


def from_format_1(old: Evidence1) -> Evidence:
    end = old.taken_at or 0.0
    start = end - (old.window or 0.0)
    members = [
        copy_as(Member, member, threads=[_thread(thread, start, end) for thread in member.threads])
        for member in old.members
    ]
    return copy_as(
        Evidence,
        old,
        program=old.job and old.job.partition(" (pid ")[0],
        job_id=old.job,
        nodes=[_node(node, end) for node in old.nodes],
        members=members,
        tracks=_tracks(old.tracks, start, end),
    )


def _thread(old: Thread1, start: float, end: float) -> Thread:
    earlier = [StackSample(frames) for frames in old.earlier]
    facts = old.facts
    if earlier:
        earlier[0].facts = old.earlier_facts
    if earlier and old.activity and old.activity.locals_changed:
        facts = {**facts, LOCALS: "1"}
    counters = _counters(old.activity, start, end) if old.activity else []
    return copy_as(Thread, old, facts=facts, earlier=earlier, counters=counters)


def _counters(old: Activity1, start: float, end: float) -> list[CounterSample]:
    ran = max(old.total_cpu_seconds, old.cpu_seconds)
    queued = max(0.0, old.cpu * (end - start) - old.cpu_seconds)
    io_bytes = max(old.total_io_bytes, old.io_bytes)
    return [
        CounterSample(start, ran - old.cpu_seconds, 0.0, 0, io_bytes - old.io_bytes),
        CounterSample(end, ran, queued, old.slices, io_bytes),
    ]


def _node(old: Node1, end: float) -> Node:
    if old.gpu_memory_busy is None:
        return copy_as(Node, old)
    return copy_as(Node, old, gpu_samples=[GpuSample(end, _UNKNOWN, int(old.gpu_memory_busy))])


def _tracks(old_tracks: list[Track1], start: float, end: float) -> list[Track]:
    tracks = []
    paced: set[int] = set()
    for old in old_tracks:
        track = copy_as(Track, old)
        if old.advanced:
            track.earlier = [TrackSample(start, old.enqueued - 1)]
        # The pause is the rank's, and each of its tracks repeats it.
        if old.usual_pause is not None and old.rank not in paced:
            paced.add(old.rank)
            track.history = [(_UNKNOWN, end - pauses * old.usual_pause) for pauses in (2, 1, 0)]
        tracks.append(track)
    return tracks
