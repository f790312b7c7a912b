"""Who waits for whom where no sequence number says: a waiting rank waits for those that are elsewhere."""

from collections import defaultdict
from collections.abc import Mapping

from gpudoctor.causes.waits_peers import BACKWARD, POINT_TO_POINT
from gpudoctor.causes.waits_phases import TEARDOWN
from gpudoctor.diagnose.processes.roles import number
from gpudoctor.diagnose.waits.from_counters import SyncKind, SyncPoint, await_each_other
from gpudoctor.diagnose.waits.local_chain import LocalChain
from gpudoctor.diagnose.waits.rank_table import RankTable
from gpudoctor.model.evidence import Evidence
from gpudoctor.model.failures import Failures

_DEFAULT_GROUP = "0"


class StackInference:
    def __init__(
        self,
        evidence: Evidence,
        rank_table: RankTable,
        local_chains: Mapping[int, LocalChain],
        log_failures: Failures,
    ) -> None:
        self._evidence = evidence
        self._rank_table = rank_table
        self._local_chains = local_chains
        self._silent = log_failures.silent
        self._unseen = rank_table.unseen() if evidence.window else []

    def complete(self, counted: list[SyncPoint]) -> list[SyncPoint]:
        """Add what stacks say to the sync points that sequence numbers showed."""
        if any(sync_point.disputed for sync_point in counted):
            return counted
        stopped = {
            rank_id for rank_id, local_chain in self._local_chains.items() if local_chain.code == "stopped"
        }
        for sync_point in counted:
            sync_point.waiters = [rank_id for rank_id in sync_point.waiters if rank_id not in stopped]
        sync_points = [sync_point for sync_point in counted if sync_point.awaited and sync_point.waiters]
        explained = {rank_id for sync_point in sync_points for rank_id in sync_point.waiters}
        free = {
            rank_id
            for rank_id, local_chain in self._local_chains.items()
            if rank_id not in explained and _on_its_own(local_chain)
        }
        busy_elsewhere = {rank_id for rank_id in free if self._local_chains[rank_id].code}
        for sync_point in counted:
            if not sync_point.awaited:
                sync_point.waiters = [
                    one for one in sync_point.waiters if one not in explained and one not in busy_elsewhere
                ]
        full = [sync_point for sync_point in counted if sync_point.waiters and not sync_point.awaited]
        waiting = explained | {rank_id for sync_point in full for rank_id in sync_point.waiters}
        free -= waiting
        from_stacks = self._from_stacks(waiting)
        for sync_point in full:
            sync_point.awaited, sync_point.by_elimination = (
                self._missing_from(sync_point, free, waiting),
                True,
            )
        self._fill(from_stacks, sorted(free), sync_points + full)
        return sync_points + full + from_stacks

    def _missing_from(self, sync_point: SyncPoint, free: set[int], waiting: set[int]) -> list[int]:
        """Nobody whose numbers we have is behind, so look among the members that we have none for."""
        track = sync_point.track
        members = self._members(track.group) if track and sync_point.kind == "collective" else None
        if here := sorted(free.intersection(members or sync_point.present or free)):
            return here
        unlisted = [rank for rank in members or () if rank not in sync_point.present]
        # Its recorder may simply be unreadable, and then its stack says that it waits too.
        unlisted = [rank for rank in unlisted if rank not in self._local_chains]
        if self._evidence.window:
            if members is None and sync_point.call and sync_point.call.seq == 1:
                # Nobody else has used this group yet, so anybody may belong to it.
                return sorted(free or waiting - sync_point.present) or self._unseen
            return unlisted if members else self._unseen
        if track and track.source == "recorder" and 0 < len(unlisted) <= len(sync_point.present):
            return unlisted  # With most dumps missing, they were just not collected.
        quiet = [rank for rank in self._silent if rank not in waiting and (not members or rank in members)]
        return quiet or sorted(free)

    def _members(self, group: str) -> set[int] | None:
        if listed := self._evidence.groups.get(group):
            return set(listed)
        size = self._rank_table.world_size
        return set(range(size)) if group == _DEFAULT_GROUP and size else None

    def _from_stacks(self, waiting: set[int]) -> list[SyncPoint]:
        if len(self._local_chains) < 2 and not (self._unseen or waiting):
            return []
        places: dict[tuple[SyncKind, str | None], list[int]] = defaultdict(list)
        sync_points = []
        for rank_id, local_chain in self._local_chains.items():
            if rank_id in waiting or _on_its_own(local_chain):
                continue
            wait = local_chain.last
            if local_chain.code == "rendezvous-wait":
                places["rendezvous", None].append(rank_id)
            elif wait.operation in POINT_TO_POINT and (peer := _peer(local_chain)) is not None:
                sync_points.append(
                    SyncPoint(kind="exchange", op=wait.operation, waiters=[rank_id], awaited=[peer])
                )
            elif local_chain.with_peers:
                places["collective", "backward" if wait.sign is BACKWARD else wait.operation].append(rank_id)
            else:
                places["teardown", None].append(rank_id)
        for (kind, op), waiters in places.items():
            sync_points.append(SyncPoint(kind=kind, op=op, waiters=waiters, by_elimination=True))
        return sync_points

    def _fill(self, from_stacks: list[SyncPoint], free: list[int], counted: list[SyncPoint]) -> None:
        vague = [sync_point for sync_point in from_stacks if sync_point.by_elimination]
        leaving = [
            rank_id for sync_point in vague if sync_point.kind == "teardown" for rank_id in sync_point.waiters
        ]
        elsewhere = free or self._unseen
        for sync_point in vague:
            if sync_point.kind == "teardown":
                sync_point.awaited = [
                    rank_id for rank_id in free if self._local_chains[rank_id].code != "shutdown-wait"
                ]
            else:
                sync_point.awaited = free + leaving or self._unseen
        for sync_point in counted:
            if not sync_point.awaited:
                # Those that only a stack places, in a send or in another rendezvous, are not here either.
                apart = (one for one in from_stacks if one.kind != "collective")
                sync_point.awaited = [rank_id for one in apart for rank_id in one.waiters]
        if not (elsewhere or leaving):
            _set_against_each_other(from_stacks, counted)


def _set_against_each_other(from_stacks: list[SyncPoint], counted: list[SyncPoint]) -> None:
    """Every rank waits for another. Different calls then wait for each other, and so do sends alone."""
    exchanges = [
        rank_id for one in from_stacks + counted if one.kind == "exchange" for rank_id in one.waiters
    ]
    vague = [sync_point for sync_point in from_stacks if sync_point.by_elimination]
    for sync_point in vague:
        joining = sync_point.kind == "rendezvous"
        sync_point.awaited = exchanges or [rank_id for one in counted if joining for rank_id in one.waiters]
    if exchanges or counted:
        return
    ops = {sync_point.op for sync_point in vague}
    if len(vague) == 1 and vague[0].op in POINT_TO_POINT:
        vague[0].kind, vague[0].awaited = "exchange", vague[0].waiters
    elif len(vague) > 1 and not any(one.kind == "collective" and one.op is None for one in vague):
        # DDP all-reduces in backward, and a pipeline's stages send and receive side by side.
        if ops != {"backward", "all_reduce"} and ops.isdisjoint(POINT_TO_POINT):
            await_each_other(vague)


def _on_its_own(local_chain: LocalChain) -> bool:
    """It waits for no other rank, as far as its stack shows."""
    return not (
        local_chain.with_peers
        or local_chain.code == "rendezvous-wait"
        or local_chain.waits[0].phase is TEARDOWN
    )


def _peer(local_chain: LocalChain) -> int | None:
    return number(local_chain.last.thread.facts, "dst" if local_chain.last.operation == "send" else "src")
