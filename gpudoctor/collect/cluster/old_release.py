"""Work with nodes that still run version 0.1, which knows only evidence format 1. Clusters upgrade unevenly."""

from gpudoctor.diagnose.verdict.live import gpu_traffic
from gpudoctor.diagnose.waits.activity import activity_of
from gpudoctor.diagnose.waits.collective_rates import age_of, has_advanced, usual_pause
from gpudoctor.diagnose.waits.motion import locals_changed
from gpudoctor.model.cluster import NodeView
from gpudoctor.model.collectives import Call, Track
from gpudoctor.model.evidence import Evidence
from gpudoctor.model.format_1 import Activity1, Evidence1, Member1, Node1, Thread1, Track1
from gpudoctor.model.stacks import Thread
from gpudoctor.model.structs import copy_as
from gpudoctor.readers.migration import from_format_1


def upgrade(view: NodeView) -> None:
    """Make an old node's answer like a new one's."""
    for part in view.parts:
        if part.format_1:
            part.evidence, part.format_1 = from_format_1(part.format_1), None


def downgrade(view: NodeView) -> None:
    """Make our answer one that an old gpudoctor reads."""
    for part in view.parts:
        part.evidence, part.format_1 = Evidence(), to_format_1(part.evidence)


def to_format_1(evidence: Evidence) -> Evidence1:
    ranks = {track.rank for track in evidence.tracks}
    pauses = {rank: usual_pause([one for one in evidence.tracks if one.rank == rank]) for rank in ranks}
    return copy_as(
        Evidence1,
        evidence,
        nodes=[copy_as(Node1, node, gpu_memory_busy=gpu_traffic(evidence)) for node in evidence.nodes],
        members=[copy_as(Member1, one, threads=list(map(_thread, one.threads))) for one in evidence.members],
        tracks=[_track(track, pauses[track.rank] or None) for track in evidence.tracks],
    )


def _thread(thread: Thread) -> Thread1:
    earlier = [sample.frames for sample in thread.earlier]
    if len(thread.seen_at) > 1:
        earlier.append(thread.frames)
    first_facts = thread.earlier[0].facts if thread.earlier else thread.facts
    return copy_as(Thread1, thread, earlier=earlier, earlier_facts=first_facts, activity=_activity(thread))


def _activity(thread: Thread) -> Activity1 | None:
    activity = activity_of(thread.counters)
    if activity is None:
        return None
    return Activity1(
        cpu=activity.cpu_share,
        slices=activity.slices,
        io_bytes=activity.io_bytes,
        cpu_seconds=activity.cpu_seconds,
        locals_changed=locals_changed(thread),
        total_io_bytes=thread.counters[-1].io_bytes or 0,
        total_cpu_seconds=thread.counters[-1].ran,
    )


def _track(track: Track, pause: float | None) -> Track1:
    calls = [copy_as(Call, call, age=age_of(call, track)) for call in track.calls]
    old = copy_as(Track1, track, calls=calls, advanced=has_advanced(track), usual_pause=pause)
    if track.source == "counter":
        old.source = "log"  # The nearest that it knows: less exact than the recorder, and compared apart.
    if track.counts_transfers:
        old.group = f"{track.group} on rank {track.rank}"  # Keeps it from comparing these numbers.
    return old
