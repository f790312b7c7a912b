"""Join two looks at a job into one long look, so that the rules for a look also tell what moved between two."""

from msgspec.structs import replace

from gpudoctor.diagnose.waits.activity import total_of
from gpudoctor.model.collectives import Track, TrackSample
from gpudoctor.model.evidence import Evidence, Member
from gpudoctor.model.output import Output
from gpudoctor.model.stacks import LOCALS, CounterSample, Thread

_WAKES_FOR_A_DUMP = 8  # At most, for a thread whose process we signal.
_SECONDS_TO_READ_A_SOCKET = 0.5


def join_looks(before: Evidence, after: Evidence, seconds: float) -> Evidence:
    """Return `after` as if it had begun where `before` ended, `seconds` earlier."""
    members = {(one.host, one.pid): one for one in before.members}
    tracks = {_group_of(one): one for one in before.tracks}
    outputs = {one.name: one.samples[-1:] for one in before.output}
    return replace(
        after,
        window=seconds,
        members=[_join_members(members.get((one.host, one.pid)), one) for one in after.members],
        tracks=[_join_tracks(tracks.get(_group_of(one)), one) for one in after.tracks],
        ras=before.ras[-1:] + after.ras if after.ras else [],
        output=[Output(one.name, outputs.get(one.name, []) + one.samples) for one in after.output],
    )


def _group_of(track: Track) -> object:
    return track.source, track.rank, track.group, track.backend, track.first_member


def _join_tracks(before: Track | None, after: Track) -> Track:
    if before is None:
        return after
    return replace(after, earlier=[TrackSample(before.at or 0.0, before.enqueued, before.calls)])


def _join_members(before: Member | None, after: Member) -> Member:
    if before is None:
        return after
    threads = {thread.tid: thread for thread in before.threads if thread.tid}
    joined = [_join_threads(threads.get(one.tid or 0), one, before.signalled) for one in after.threads]
    # The sum of the unlisted threads jumps when a thread joins the list or leaves it.
    others = _join_counters(_other_threads(before, after), after.other_threads, before.signalled)
    return replace(after, threads=joined, other_threads=others)


def _other_threads(before: Member, after: Member) -> list[CounterSample]:
    """Return the last sample of `before`'s threads that `after` does not list. Those may have ended since."""
    listed = {thread.tid for thread in after.threads}
    dropped = (one for one in before.threads if one.tid and one.tid not in listed)
    parts = before.other_threads[-1:] + [sample for one in dropped for sample in one.counters[-1:]]
    return [total_of(parts)] if before.other_threads else []


def _join_threads(before: Thread | None, after: Thread, signalled: bool) -> Thread:
    if before is None:
        return after
    joined = replace(after, counters=_join_counters(before.counters, after.counters, signalled))
    if after.resource and _silence_was_broken(before, after):
        joined.resource = replace(after.resource, idle_seconds=0.0)
    if before.frames and after.frames:
        # Each look numbers the versions of the user's variables afresh, so those cannot be compared.
        facts = {name: value for name, value in before.facts.items() if name != LOCALS}
        facts.update({LOCALS: after.first_facts[LOCALS]} if LOCALS in after.first_facts else {})
        if (before.frames, facts) != (after.frames, after.facts):
            joined.add_earlier([replace(before, facts=facts, series=None)])
    return joined


def _silence_was_broken(before: Thread, after: Thread) -> bool:
    """Whether its socket's silence grew by less than the time that passed.

    A socket is read a moment after the counters, so a silence that began just after `before` seems to cover it all.
    """
    then, now = (
        one.resource if one.resource and one.resource.kind == "socket" else None for one in (before, after)
    )
    if not (then and now and then.idle_seconds and now.idle_seconds and before.counters and after.counters):
        return False
    passed = after.counters[-1].at - before.counters[-1].at
    return now.idle_seconds - then.idle_seconds < passed - _SECONDS_TO_READ_A_SOCKET


def _join_counters(
    before: list[CounterSample], after: list[CounterSample], signalled: bool
) -> list[CounterSample]:
    if not (before and after):
        return after
    start = before[-1]
    if signalled:  # We had the process dump its stacks, so it woke and wrote for us.
        slices = min(start.slices + _WAKES_FOR_A_DUMP, after[0].slices)
        start = replace(start, slices=slices, io_bytes=after[0].io_bytes)
    return [start, after[-1]]
