"""The one engine for blame: join every source into a graph of waits, and see where they end."""

from collections import Counter, defaultdict
from typing import Literal

from msgspec import Struct

from gpudoctor.diagnose.waits.from_counters import SyncPoint, sync_points_from_tracks
from gpudoctor.diagnose.waits.from_stacks import StackInference
from gpudoctor.diagnose.waits.graph import dead_ends, distances_to
from gpudoctor.diagnose.waits.local_chain import ChainFollower, LocalChain
from gpudoctor.diagnose.waits.rank_table import RankTable
from gpudoctor.model.evidence import Evidence
from gpudoctor.model.failures import Failures

Vertex = int | SyncPoint
# How the waits end: at some ranks, in a ring, in one call that everybody has entered, or out of sight.
Shape = Literal["ranks", "ring", "together", "unseen", "nothing"]


class Blame(Struct, kw_only=True):
    shape: Shape
    cause: str | None = None
    culprits: list[int] = []  # Ids in the rank table.
    sync_points: list[SyncPoint] = []  # Those that lead to the end, the farthest first.
    depths: dict[Vertex, int] = {}
    rank_table: RankTable
    local_chains: dict[int, LocalChain]
    inferred: list[str] = []

    @property
    def locked_out(self) -> list[int]:
        """Victims of another rank that holds what they want."""
        culprits = set(self.culprits)
        return [
            rank_id
            for rank_id, local_chain in self.local_chains.items()
            if local_chain.holder and rank_id not in culprits
        ]

    @property
    def victims(self) -> set[int]:
        waiters = {rank_id for sync_point in self.sync_points for rank_id in sync_point.waiters}
        return waiters.union(self.locked_out).difference(self.culprits)


def find_blame(evidence: Evidence, log_failures: Failures) -> Blame:
    return _Graph(evidence, log_failures).blame()


def _may_await_a_peer(local_chain: LocalChain | None) -> bool:
    """An idle server, or a rank that polls, is probably behind any other rank that is stuck."""
    if local_chain is None:
        return False
    first = local_chain.waits[0]
    return first.idle or (
        first.code == "sleep" and bool(first.thread.activity and first.thread.activity.slices)
    )


class _Graph:
    def __init__(self, evidence: Evidence, log_failures: Failures) -> None:
        self._evidence = evidence
        self._rank_table = RankTable(evidence)
        follow = ChainFollower(evidence).follow
        self._local_chains = {rank_id: follow(member) for rank_id, member in self._rank_table.members.items()}
        elimination = StackInference(evidence, self._rank_table, self._local_chains, log_failures)
        self._sync_points = elimination.complete(sync_points_from_tracks(self._rank_table.tracks))
        self._dead = log_failures.root.ranks if log_failures.root else []
        self._edges = self._join()

    def _join(self) -> dict[Vertex, list[Vertex]]:
        """Victims that nobody waits for need no vertex, which keeps the graph small in a large job."""
        edges: dict[Vertex, list[Vertex]] = {
            sync_point: list(sync_point.awaited) for sync_point in self._sync_points
        }
        wanted = {rank_id for sync_point in self._sync_points for rank_id in sync_point.awaited}
        for rank_id, local_chain in self._local_chains.items():
            if local_chain.holder and (holder := self._rank_table.id_of(local_chain.holder)) is not None:
                edges[rank_id] = [holder]
                wanted.add(holder)
        wanted.difference_update(self._dead)  # A dead rank ends a wait.
        for sync_point in self._sync_points:
            if sync_point.awaited or sync_point.kind != "teardown":
                for rank_id in wanted.intersection(sync_point.waiters):
                    edges.setdefault(rank_id, []).append(sync_point)
        return edges

    def blame(self) -> Blame:
        blame = Blame(shape="nothing", rank_table=self._rank_table, local_chains=self._local_chains)
        starts: list[Vertex] = [one for one in self._sync_points if one.awaited or one.kind != "teardown"]
        ends = dead_ends(self._edges, starts or self._stuck_alone())
        rings = [end for end in ends if len(end) > 1]
        lone = [end[0] for end in ends if len(end) == 1]
        rank_ids = [vertex for vertex in lone if isinstance(vertex, int)]
        full = [vertex for vertex in lone if isinstance(vertex, SyncPoint)]
        reached: list[Vertex] = []
        if culprits := self._provable(rank_ids + self._alone_in(full)):
            reached += culprits
            self._blame_ranks(blame, culprits)
        elif rings:
            reached = max(rings, key=len)
            self._blame_ring(blame, reached)
        elif starts:
            reached = lone
            blame.shape = "unseen" if rank_ids and self._evidence.window else "together"
            blame.cause = self._shared_cause(starts)
        elif rank_ids:
            blame.shape, blame.cause = "together", self._local_chains[rank_ids[0]].code
        blame.depths = distances_to(reached, self._edges)
        leading = (sync_point for sync_point in self._sync_points if sync_point in blame.depths)
        blame.sync_points = sorted(
            leading, key=lambda sync_point: (-blame.depths[sync_point], -len(sync_point.waiters))
        )
        return blame

    def _stuck_alone(self) -> list[Vertex]:
        """With nobody waiting in a collective, each rank that is stuck answers for itself."""
        return [
            rank_id
            for rank_id, local_chain in self._local_chains.items()
            if local_chain.code or self._evidence.window
        ]

    def _alone_in(self, full: list[SyncPoint]) -> list[int]:
        """Ranks that are provably behind, and whose stack shows a GPU wait that nobody else can explain."""
        due = self._due()
        return [rank_id for one in full if not one.track for rank_id in one.waiters if rank_id in due]

    def _due(self) -> set[int]:
        return {rank_id for one in self._sync_points if not one.by_elimination for rank_id in one.awaited}

    def _provable(self, rank_ids: list[int]) -> list[int]:
        """A wrong accusation is worse than none, so leave out each rank that may be a victim too."""
        due, gone = self._due(), set(self._evidence.gone_ranks)
        firm, doubtful = [], []
        for rank_id in rank_ids:
            local_chain = self._local_chains.get(rank_id)
            if rank_id in due or rank_id in gone:
                firm.append(rank_id)
            elif local_chain is None:
                if not self._evidence.window:
                    doubtful.append(rank_id)
            elif local_chain.with_peers or local_chain.code == "rendezvous-wait":
                if self._rank_table.world_size == 1 and local_chain.code != "rendezvous-wait":
                    firm.append(rank_id)
            elif local_chain.code or self._evidence.window or local_chain.last.thread.active is False:
                firm.append(rank_id)
            else:
                doubtful.append(rank_id)  # A line of the user's in a dump: it may be a GPU sync.
        waiting = len({rank_id for sync_point in self._sync_points for rank_id in sync_point.waiters})
        return firm or (doubtful if len(doubtful) <= waiting else [])

    def _blame_ranks(self, blame: Blame, culprits: list[int]) -> None:
        seen = [rank_id for rank_id in culprits if rank_id in self._local_chains]
        if self._evidence.window and seen:
            # One that is still at work may be merely late; one that stands still is not.
            stillest = min(self._local_chains[rank_id].motion for rank_id in seen)
            culprits = [
                one
                for one in culprits
                if one not in self._local_chains or self._local_chains[one].motion == stillest
            ]
        elif not seen and (twins := self._unnumbered_stuck()) and len(twins) <= len(culprits):
            self._local_chains.update(
                zip(culprits, (self._local_chains.pop(twin) for twin in twins), strict=False)
            )
            blame.inferred.append("the stack that waits in no collective is that of the rank that is behind")
        culprits = [one for one in culprits if not _may_await_a_peer(self._local_chains.get(one))] or culprits
        codes = Counter(
            self._local_chains[rank_id].code for rank_id in culprits if rank_id in self._local_chains
        )
        blame.shape, blame.culprits = "ranks", sorted(culprits)
        blame.cause = next((code for code, _ in codes.most_common() if code), None)

    def _unnumbered_stuck(self) -> list[int]:
        local_chains = self._local_chains.items()
        return [
            rank_id
            for rank_id, local_chain in local_chains
            if rank_id < 0 and local_chain.code and not local_chain.with_peers
        ]

    def _blame_ring(self, blame: Blame, ring: list[Vertex]) -> None:
        blame.shape, blame.cause = "ring", "collective-mismatch"
        sides = [vertex for vertex in ring if isinstance(vertex, SyncPoint)]
        if locked_out := [
            one
            for one in ring
            if isinstance(one, int) and one in self._local_chains and self._local_chains[one].holder
        ]:
            blame.culprits, blame.cause = sorted(locked_out), self._local_chains[locked_out[0]].code
        elif all(side.kind == "exchange" for side in sides):
            blame.culprits = sorted({rank_id for side in sides for rank_id in side.waiters})
        else:
            blame.culprits = self._minority(sides)
            if {self._local_chains[one].code for one in blame.culprits if one in self._local_chains} == {
                "rendezvous-wait"
            }:
                blame.cause = "rendezvous-wait"

    def _minority(self, sides: list[SyncPoint]) -> list[int]:
        by_size: dict[int, set[int]] = defaultdict(set)
        for side in sides:
            by_size[len(side.waiters)].update(side.waiters)
        largest = max(by_size)
        # The ranks that we cannot see might all be on the smaller side.
        counted = {rank_id for side in sides for rank_id in side.waiters}
        unknown = set(self._rank_table.unseen() if self._evidence.window else ()) - counted
        losers = (rank_ids for size, rank_ids in by_size.items() if size + len(unknown) < largest)
        return sorted({rank_id for rank_ids in losers for rank_id in rank_ids} - by_size[largest])

    def _shared_cause(self, starts: list[Vertex]) -> str:
        sync_points = [vertex for vertex in starts if isinstance(vertex, SyncPoint)]
        if all(sync_point.kind == "rendezvous" for sync_point in sync_points):
            return "rendezvous-wait"
        waits = {
            self._local_chains[one].last.mechanism
            for m in sync_points
            for one in m.waiters
            if one in self._local_chains
        }
        counted = any(sync_point.track for sync_point in sync_points)
        return "gpu-sync-wait" if waits == {"gpu-sync-wait"} and not counted else "collective-wait"
