"""Who waits for whom where no sequence number says: a waiting rank waits for those that are elsewhere."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from gpudoctor.causes import wait_codes as codes
from gpudoctor.causes.waits_peers import POINT_TO_POINT, TRANSFERS
from gpudoctor.diagnose.processes.roles import number
from gpudoctor.diagnose.ranks.from_counters import SyncKind, SyncPoint, await_each_other
from gpudoctor.diagnose.ranks.rank_table import RankTable
from gpudoctor.diagnose.waits.local_chain import LocalChain
from gpudoctor.diagnose.waits.thread_wait import Wait
from gpudoctor.model.stacks import Frame

_DEFAULT_GROUP = "0"
# The root of these, and each end of a transfer, commonly has a line of its own.
_CALLED_FROM_TWO_PLACES = ("broadcast", "gather", "reduce", "scatter", TRANSFERS, *POINT_TO_POINT)


class StackInference:
    def __init__(
        self,
        rank_table: RankTable,
        local_chains: Mapping[int, LocalChain],
        live: bool,
        groups: Mapping[str, list[int]],
        silent: list[int],
    ) -> None:
        """`groups` has each group's members where they are known, and `silent` the ranks that logged nothing."""
        self._rank_table = rank_table
        self._chains = local_chains
        self._live = live
        self._groups = groups
        self._silent = silent
        self._unseen = rank_table.unseen() if live else []

    def complete(self, counted: list[SyncPoint]) -> list[SyncPoint]:
        """Add what stacks say to the sync points that sequence numbers showed."""
        if any(point.disputed for point in counted):
            return counted
        # A stopped rank holds the others up, even from inside their collective.
        _leave_out(counted, {rank for rank, chain in self._chains.items() if chain.cause == codes.STOPPED})
        # A receive may be posted long before it is needed, so against a peer without numbers it proves nothing.
        numbered = {track.rank for track in self._rank_table.tracks}
        posted = (one for one in counted if one.kind == "exchange" and numbered.isdisjoint(one.awaited))
        _leave_out(posted, {rank for rank, chain in self._chains.items() if chain.is_stuck_alone})
        explained = [point for point in counted if point.awaited and point.waiters]
        free = {rank for rank, chain in self._chains.items() if _on_its_own(chain)} - _waiters(explained)
        # An unknown wait is no evidence of being elsewhere than in a call that the rank has entered.
        free -= {rank for rank in _waiters(counted) if rank in free and self._chains[rank].first.unknown}
        presumed = self._presumed_victims(free)
        free -= _waiters(presumed)

        # At these nobody is behind by the numbers. A rank whose stack is elsewhere only enqueued the call.
        full = [point for point in counted if not point.awaited]
        _leave_out(full, _waiters(explained) | {rank for rank in free if self._chains[rank].cause})
        full = [point for point in full if point.waiters]

        waiting = _waiters(explained + full + presumed)
        free -= waiting
        from_stacks = self._from_stacks(waiting)
        for point in full:
            point.awaited = self._missing_from(point, free, waiting)
            point.by_elimination = True
        self._fill_in_awaited(from_stacks, sorted(free), explained + full)
        points = explained + full + from_stacks + presumed
        return self._split_by_call_site(points[0]) if len(points) == 1 else points

    def _presumed_victims(self, free: set[int]) -> list[SyncPoint]:
        """Where some rank is in a local wait that was seen, those whose wait is unknown presumably wait for it."""
        unknown = sorted(rank for rank in free if self._chains[rank].first.unknown)
        others = sorted(free.difference(unknown))
        stuck = [rank for rank in others if not self._chains[rank].may_await_a_peer]
        # Polling for a peer is likelier than an unknown wait that the numbers show to be in no call.
        if not stuck and all(track.counts_transfers for track in self._rank_table.tracks):
            stuck = others
        if not (unknown and stuck):
            return []
        return [SyncPoint(kind="unknown", waiters=unknown, awaited=stuck, by_elimination=True)]

    def _split_by_call_site(self, point: SyncPoint) -> list[SyncPoint]:
        """Ranks that all wait in one operation, called from different lines, are out of step with each other."""
        if point.awaited or point.kind != "collective" or point.op in _CALLED_FROM_TWO_PLACES:
            return [point]
        by_site: dict[Frame | None, list[int]] = defaultdict(list)
        for rank in point.waiters:
            wait = self._chains[rank].last if rank in self._chains else None
            # With NCCL a rank may wait at any later GPU sync, so only the call itself counts.
            by_site[wait.frame if wait and wait.operation else None].append(rank)
        if len(by_site) < 2 or None in by_site:
            return [point]
        if point.track is None and self._may_be_in_other_groups(point.waiters):
            return [point]
        sides = [replace(point, waiters=ranks, disputed=True) for ranks in by_site.values()]
        await_each_other(sides)
        return sides

    def _may_be_in_other_groups(self, ranks: Iterable[int]) -> bool:
        """Whether `ranks` may rightly be in different calls. A stack shows that a call has a group, not which."""
        threads = [self._chains[rank].last.thread for rank in ranks]
        if any(thread.rank_test for thread in threads):
            return False
        return any("group" in thread.facts or "group=" in (thread.source or "") for thread in threads)

    def _missing_from(self, point: SyncPoint, free: set[int], waiting: set[int]) -> list[int]:
        """Whom a sync point waits for, when nobody whose numbers we have is behind."""
        members = self._members(point)
        if here := sorted(free.intersection(members or point.present or free)):
            return here
        # A rank with a stack and no numbers may just have an unreadable recorder, and then it waits too.
        unlisted = [rank for rank in members or () if rank not in point.present and rank not in self._chains]
        if not self._live:
            return self._missing_from_files(point, unlisted, waiting) or sorted(free)
        if members is not None:
            absent = sorted(members - point.present)
            return unlisted or self._never_in_group(point, members) or [*filter(self._in_transfers, absent)]
        if point.call and point.call.seq == 1:
            # Nobody else has used this group yet, so anybody may belong to it.
            return sorted(free or waiting - point.present) or self._unseen
        return self._unseen

    def _in_transfers(self, rank: int) -> bool:
        """Whether the rank waits for sends or receives that it posted earlier, as a pipeline's stage does."""
        chain = self._chains.get(rank)
        if chain is None or not chain.with_peers:
            return False
        if chain.last.operation:
            return chain.last.operation == TRANSFERS
        # gloo records every collective and no transfer, so a handle without an open call is a transfer's.
        return chain.last.awaits_a_handle and not chain.last.member.uses_gpu and rank in self._in_no_call

    @functools.cached_property
    def _in_no_call(self) -> set[int]:
        """The ranks that have no open call, in a job whose recorders we can read."""
        recorded = [track for track in self._rank_table.tracks if track.source == "recorder"]
        in_a_call = {track.rank for track in recorded if any(not call.done for call in track.calls)}
        return set(self._chains) - in_a_call if recorded else set()

    def _never_in_group(self, point: SyncPoint, members: set[int]) -> list[int]:
        """Members whose recorder we read, and which holds no call of this group."""
        if point.track is None or point.track.source != "recorder":
            return []
        tracks = self._rank_table.tracks
        read = {one.rank for one in tracks if (one.source, one.backend) == ("recorder", point.track.backend)}
        return sorted((members & read) - point.present)

    def _missing_from_files(self, point: SyncPoint, unlisted: list[int], waiting: set[int]) -> list[int]:
        """Return the ranks with no dump, or else no log line. If most dumps are missing, they were not collected."""
        from_dumps = point.track is not None and point.track.source == "recorder"
        if from_dumps and 0 < len(unlisted) <= len(point.present):
            return unlisted
        members = self._members(point)
        return [rank for rank in self._silent if rank not in waiting and (not members or rank in members)]

    def _members(self, point: SyncPoint) -> set[int] | None:
        """The members of a collective's group, where they are known."""
        if point.track is None or point.kind != "collective":
            return None
        listed = self._groups.get(point.track.group)
        if listed and point.track.first_member in (None, min(listed)):  # Else it lists a namesake.
            return set(listed)
        if point.track.group == _DEFAULT_GROUP and self._rank_table.world_size:
            return set(range(self._rank_table.world_size))
        return None

    def _from_stacks(self, placed: set[int]) -> list[SyncPoint]:
        """Sync points for the ranks whose stacks alone show that they wait for others."""
        if len(self._chains) < 2 and not (self._unseen or placed):
            return []
        places: dict[tuple[SyncKind, str | None], list[int]] = defaultdict(list)
        points = []
        for rank, chain in self._chains.items():
            if rank in placed or _on_its_own(chain):
                continue
            peer = _peer(chain.last)
            if self._in_transfers(rank):
                places["collective", TRANSFERS].append(rank)
            elif peer is None or chain.cause == codes.RENDEZVOUS_WAIT:
                places[_place(chain)].append(rank)
            else:
                points.append(
                    SyncPoint(kind="exchange", op=chain.last.operation, waiters=[rank], awaited=[peer])
                )
        for (kind, op), waiters in places.items():
            points.append(SyncPoint(kind=kind, op=op, waiters=waiters, by_elimination=True))
        return points

    def _fill_in_awaited(
        self, from_stacks: list[SyncPoint], free: list[int], counted: list[SyncPoint]
    ) -> None:
        """Have each sync point that names nobody wait for the ranks that are elsewhere."""
        vague = [point for point in from_stacks if point.by_elimination]
        leaving = [rank for point in vague if point.kind == "teardown" for rank in point.waiters]
        for point in vague:
            if point.kind == "teardown":
                point.awaited = [rank for rank in free if self._chains[rank].cause != codes.SHUTDOWN_WAIT]
            else:
                point.awaited = (free + leaving) or self._unseen
        # Those that only a stack places, in a send or in another rendezvous, are not in a counted call either.
        apart = [rank for point in from_stacks if point.kind != "collective" for rank in point.waiters]
        for point in counted:
            point.awaited = point.awaited or apart
        if not (free or leaving or self._unseen):
            _set_against_each_other(from_stacks, counted, self._may_be_in_other_groups(_waiters(vague)))


def _set_against_each_other(from_stacks: list[SyncPoint], counted: list[SyncPoint], has_groups: bool) -> None:
    """Join sync points where every rank waits for another: different calls of one group then wait for each other."""
    exchanging = [
        rank for point in from_stacks + counted if point.kind == "exchange" for rank in point.waiters
    ]
    vague = [point for point in from_stacks if point.by_elimination]
    for point in vague:
        point.awaited = exchanging
        if not exchanging and point.kind == "rendezvous":
            point.awaited = [rank for one in counted for rank in one.waiters]
        elif not exchanging and point.op == TRANSFERS:
            # With nobody else left to answer them, they wait for those who wait for them.
            blocked = (one for one in counted if not set(point.waiters).isdisjoint(one.awaited))
            point.awaited = [rank for one in blocked for rank in one.waiters]
    if exchanging or counted:
        return
    if len(vague) == 1 and vague[0].op in POINT_TO_POINT:
        vague[0].kind, vague[0].awaited = "exchange", vague[0].waiters
    elif _are_different_calls(vague) and not has_groups:
        await_each_other(vague)


def _are_different_calls(points: list[SyncPoint]) -> bool:
    if len(points) < 2 or any(point.kind == "collective" and point.op is None for point in points):
        return False
    ops = {point.op for point in points}
    # DDP all-reduces in backward, and a pipeline's stages send and receive side by side.
    return ops != {"backward", "all_reduce"} and ops.isdisjoint((TRANSFERS, *POINT_TO_POINT))


def _on_its_own(chain: LocalChain) -> bool:
    """Whether the rank waits for no other rank, as far as its stack shows."""
    return not (chain.with_peers or chain.cause == codes.RENDEZVOUS_WAIT or chain.first.shows("teardown"))


def _place(chain: LocalChain) -> tuple[SyncKind, str | None]:
    if chain.cause == codes.RENDEZVOUS_WAIT:
        return "rendezvous", None
    if not chain.with_peers:
        return "teardown", None
    if chain.last.shows("backward"):
        return "collective", "backward"
    return "collective", chain.last.operation


def _peer(wait: Wait) -> int | None:
    """The rank at the other end of a send or receive, where a local variable says."""
    if wait.operation not in POINT_TO_POINT:
        return None
    return number(wait.thread.facts, "dst" if wait.operation == "send" else "src")


def _waiters(points: Iterable[SyncPoint]) -> set[int]:
    return {rank for point in points for rank in point.waiters}


def _leave_out(points: Iterable[SyncPoint], ranks: set[int]) -> None:
    for point in points:
        point.waiters = [rank for rank in point.waiters if rank not in ranks]
