"""Who waits for whom, according to sequence numbers: the flight recorder, watchdog lines and RAS."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from gpudoctor.causes.waits_peers import POINT_TO_POINT
from gpudoctor.model.collectives import Call, Track

SyncKind = Literal["collective", "exchange", "rendezvous", "teardown"]
_SOURCES = ("recorder", "log", "ras")  # The most exact first.


class SyncPoint(Struct, kw_only=True, eq=False):
    """A place where some ranks wait for others: one collective, one send, or the rendezvous."""

    kind: SyncKind = "collective"
    op: str | None = None
    waiters: list[int]
    awaited: list[int] = []
    by_elimination: bool = False  # The awaited are merely not here; nothing shows that they are due.
    disputed: bool = False  # The awaited are in the same place of the same group, with another call.
    call: Call | None = None
    track: Track | None = None
    present: set[int] = set()  # Everyone whose numbers we have for this group.


def sync_points_from_tracks(tracks: Iterable[Track]) -> list[SyncPoint]:
    groups: dict[tuple[int, str, str], list[Track]] = defaultdict(list)
    for track in tracks:
        groups[_SOURCES.index(track.source), track.group, track.backend or ""].append(track)
    in_order = [groups[key] for key in sorted(groups)]
    for group in in_order:
        if disputes := _disputes(group):
            return disputes  # Nothing that happens later can undo a mismatch.
    sync_points: list[SyncPoint] = []
    explained: dict[int, str] = {}
    for group in in_order:
        for sync_point in (*_collective(group), *_exchanges(group)):
            source = group[0].source
            sync_point.waiters = [
                rank for rank in sync_point.waiters if explained.get(rank, source) == source
            ]
            if sync_point.waiters:
                sync_points.append(sync_point)
            if sync_point.awaited:
                explained.update(dict.fromkeys(sync_point.waiters, source))
    return sync_points


def _open_collective(track: Track) -> Call | None:
    for call in track.calls:
        if not call.done and call.op not in POINT_TO_POINT:
            return call
    return None


def _collective(group: list[Track]) -> list[SyncPoint]:
    """NCCL lets a rank enqueue ahead, so it waits in its first open call, for those who have not entered that."""
    waiting = [(track, call) for track in group if (call := _open_collective(track))]
    if not waiting:
        return []
    slowest = min(track.enqueued for track in group)
    ahead = [(track, call) for track, call in waiting if call.seq > slowest]
    behind = [track.rank for track in group if track.enqueued == slowest] if ahead else []
    track, call = (ahead or waiting)[0]
    waiters = [track.rank for track, _ in ahead or waiting]
    present = {track.rank for track in group}
    return [SyncPoint(op=call.op, waiters=waiters, awaited=behind, call=call, track=track, present=present)]


def _exchanges(group: list[Track]) -> list[SyncPoint]:
    pending = {
        (track.rank, call.op, call.peer): (track, call)
        for track in group
        for call in reversed(track.calls)
        if not call.done and call.op in POINT_TO_POINT
    }
    sync_points = []
    for (rank, op, peer), (track, call) in pending.items():
        answered = (peer, "recv" if op == "send" else "send", rank) in pending
        awaited = [] if peer is None or answered else [peer]
        sync_points.append(
            SyncPoint(kind="exchange", op=op, waiters=[rank], awaited=awaited, call=call, track=track)
        )
    return sync_points


def _disputes(group: list[Track]) -> list[SyncPoint]:
    """The first place in the group's sequence where its members issued different calls."""
    places: dict[int, dict[tuple[str, str | None], list[tuple[Track, Call]]]] = defaultdict(dict)
    for track in group:
        for call in track.calls:
            if call.op and call.op not in POINT_TO_POINT:
                places[call.seq].setdefault((call.op, call.shape), []).append((track, call))
    for seq in sorted(places):
        sides = places[seq]
        # A call whose shape we do not know sides with any that has the same operation.
        for op, shape in list(sides):
            if shape is None and (alike := [key for key in sides if key[0] == op and key[1]]):
                sides[max(alike, key=lambda key: len(sides[key]))] += sides.pop((op, shape))
        if len(sides) > 1:
            sync_points = [
                SyncPoint(
                    op=op,
                    waiters=[one.rank for one, _ in side],
                    call=side[0][1],
                    track=side[0][0],
                    disputed=True,
                )
                for (op, _), side in sides.items()
            ]
            await_each_other(sync_points)
            return sync_points
    return []


def await_each_other(sync_points: list[SyncPoint]) -> None:
    """Close them into one ring, which costs less than joining every pair and ends the same."""
    for sync_point, following in zip(sync_points, [*sync_points[1:], sync_points[0]], strict=True):
        sync_point.awaited = following.waiters
