"""Pick the culprit of a standstill: join every source into one graph of waits, and see where they end.

Ranks point at the sync points that they wait in, and sync points at the ranks that have not arrived. Whatever
the graph cannot leave is where the waits end. `_WaitGraph.blame` has the rule.
"""

from collections import Counter, defaultdict
from typing import Literal

from msgspec import Struct

from gpudoctor.causes import wait_codes as codes
from gpudoctor.diagnose.ranks.from_counters import SyncPoint, sync_points_from_tracks
from gpudoctor.diagnose.ranks.from_stacks import StackInference
from gpudoctor.diagnose.ranks.graph import dead_ends, distances_to
from gpudoctor.diagnose.ranks.rank_table import RankTable, named
from gpudoctor.diagnose.ranks.requests import Requests, requests_of
from gpudoctor.diagnose.waits.local_chain import LocalChain, follow
from gpudoctor.diagnose.waits.servers import accepts_requests, awaits_a_message, is_at_rest
from gpudoctor.diagnose.waits.thread_graph import ThreadGraph
from gpudoctor.model.evidence import Evidence
from gpudoctor.model.failures import Failures
from gpudoctor.model.rank_names import singles_out
from gpudoctor.model.wording import Phrase, rank_list

Vertex = int | SyncPoint  # An int is an id in the rank table.
Shape = Literal[
    "ranks",  # The waits end at some ranks, the culprits.
    "ring",  # They go round in a cycle.
    "together",  # They end in one call that everybody has entered.
    "unseen",  # They end at ranks that we could not reach.
    "nothing",  # Nobody waits.
]


class Blame(Struct, kw_only=True):
    shape: Shape
    cause: str | None = None
    culprits: list[int] = []  # Ids in the rank table.
    victims: set[int] = set()
    sync_points: list[SyncPoint] = []  # Those that lead to the end, the farthest first.
    depths: dict[Vertex, int] = {}  # How far each vertex is from the end.
    rank_table: RankTable
    local_chains: dict[int, LocalChain]
    graph: ThreadGraph
    live: bool  # We watched the job, so an absent rank is out of our reach, and a still thread stood still.
    requests: Requests = Requests()
    inferred: list[str] = []

    @property
    def locked_out(self) -> list[int]:
        """Victims of another rank that holds what they want."""
        culprits = set(self.culprits)
        return [rank for rank, chain in self.local_chains.items() if chain.holder and rank not in culprits]

    @property
    def culprit_chains(self) -> list[LocalChain]:
        """The waits of the culprits that we saw."""
        return [self.local_chains[rank] for rank in self.culprits if rank in self.local_chains]

    @property
    def end_chains(self) -> list[LocalChain]:
        """The waits that decide whether the job moves: the culprits', or with no culprit everybody's."""
        return self.culprit_chains if self.culprits else list(self.local_chains.values())


def find_blame(evidence: Evidence, failures: Failures) -> Blame:
    return _WaitGraph(evidence, failures).blame()


class _WaitGraph:
    def __init__(self, evidence: Evidence, failures: Failures) -> None:
        self._live = bool(evidence.window)
        self._graph = ThreadGraph(evidence)
        self._table = RankTable(self._graph)
        self._gone = set(evidence.gone_ranks)
        self._chains = {rank: follow(self._graph, member) for rank, member in self._table.members.items()}
        stacks = StackInference(self._table, self._chains, self._live, evidence.groups, failures.silent)
        self._points = stacks.complete(sync_points_from_tracks(self._table.tracks))
        # Ranks that tear down and wait for nobody hold others up, and are not victims themselves.
        self._starts = [point for point in self._points if point.awaited or point.kind != "teardown"]
        # Ranks that sequence numbers or a named peer show to be due somewhere.
        self._due = {rank for point in self._points if not point.by_elimination for rank in point.awaited}
        dead = failures.root.ranks if failures.root else []
        counted = (track.rank for track in self._table.tracks)
        self._out_of_sight = set(self._table.unseen()).difference(counted, self._gone, dead)
        self._edges = self._join(dead)

    def blame(self) -> Blame:
        """Blame the ranks at which waits provably end; failing that, a cycle's minority; failing that, nobody."""
        blame = Blame(
            shape="nothing",
            rank_table=self._table,
            local_chains=self._chains,
            graph=self._graph,
            live=self._live,
        )
        ends = dead_ends(self._edges, [*self._starts] or self._stuck_alone())
        rings = [end for end in ends if len(end) > 1]
        lone = [end[0] for end in ends if len(end) == 1]
        lone_ranks = [vertex for vertex in lone if isinstance(vertex, int)]
        reached: list[Vertex] = []
        if culprits := self._provable(lone_ranks + self._behind_in_gpu_wait(lone)):
            reached += culprits
            self._blame_ranks(blame, culprits)
        elif rings:
            reached = max(rings, key=len)
            self._blame_ring(blame, reached)
        elif self._starts:
            reached = lone
            blame.shape = "unseen" if lone_ranks and self._live else "together"
        elif lone_ranks:
            blame.shape = "together"
        if presumed := named(
            rank for point in self._points if point.kind == "unknown" for rank in point.waiters
        ):
            blame.inferred.append(
                f"{rank_list(presumed)} {Phrase('{is} blocked').of(len(presumed))} in C code, presumably waiting "
                "for the rank that is stuck"
            )
        if overtaken := named({rank for point in self._points if point.overtaken for rank in point.awaited}):
            blame.inferred.append(
                f"peers finished calls that the dump of {rank_list(overtaken)} lists as unfinished: it was "
                "written early, at a failure, or the GPU had stopped reporting"
            )
        blame.depths = distances_to(reached, self._edges)
        leading = (point for point in self._points if point in blame.depths)
        blame.sync_points = sorted(leading, key=lambda point: (-blame.depths[point], -len(point.waiters)))
        if self._live:
            blame.requests = requests_of(self._graph, self._chains, blame.sync_points)
        if blame.requests.outstanding and not self._gone:
            self._spare_idle_workers(blame)
        waiters = {rank for point in blame.sync_points for rank in point.waiters}
        blame.victims = waiters.union(blame.locked_out).difference(blame.culprits)
        blame.cause = self._cause(blame, reached or lone)
        return blame

    def _join(self, dead: list[int]) -> dict[Vertex, list[Vertex]]:
        """The graph's edges. Victims that nobody waits for get no vertex, which keeps a large job's graph small."""
        edges: dict[Vertex, list[Vertex]] = {point: list(point.awaited) for point in self._points}
        awaited = {rank for point in self._points for rank in point.awaited}
        for rank, chain in self._chains.items():
            holder = self._table.id_of(chain.holder) if chain.holder else None
            if holder is not None:
                edges[rank] = [holder]
                awaited.add(holder)
        awaited.difference_update(dead)  # A dead rank ends a wait.
        if unknown := sorted(awaited & self._out_of_sight):
            # A rank of which nothing is known may itself be waiting for one that was seen to be stuck.
            waiters = {rank for point in self._points for rank in point.waiters}
            if stuck := [
                rank for rank, one in self._chains.items() if one.is_stuck_alone and rank not in waiters
            ]:
                edges.update({rank: [unknown[0]] for rank in unknown[1:]})
                edges[unknown[0]] = [*stuck]
        for point in self._starts:
            for rank in awaited.intersection(point.waiters):
                edges.setdefault(rank, []).append(point)
        return edges

    def _stuck_alone(self) -> list[Vertex]:
        """Where to start when nobody waits for a peer: each rank that is stuck answers for itself."""
        if self._live:
            return list(self._chains)
        return [rank for rank, chain in self._chains.items() if chain.cause]

    def _behind_in_gpu_wait(self, ends: list[Vertex]) -> list[int]:
        """Ranks that are provably behind, and whose stack shows a wait that no other rank can explain."""
        uncounted = [end for end in ends if isinstance(end, SyncPoint) and not end.track]
        return [rank for point in uncounted for rank in point.waiters if rank in self._due]

    def _provable(self, suspects: list[int]) -> list[int]:
        """Leave out each suspect that may be a victim too: a wrong accusation is worse than none."""
        if firm := [rank for rank in suspects if self._is_firm(rank)]:
            return firm
        doubtful = [rank for rank in suspects if self._is_doubtful(rank)]
        waiters = {rank for point in self._points for rank in point.waiters}
        return doubtful if len(doubtful) <= len(waiters) else []

    def _is_firm(self, rank: int) -> bool:
        """Whether there is positive evidence against the rank: it is behind, gone, or in a local wait that was seen."""
        if rank in self._due or rank in self._gone:
            return True
        chain = self._chains.get(rank)
        if chain is None or chain.cause == codes.RENDEZVOUS_WAIT:
            return False
        if chain.with_peers:
            return self._table.world_size == 1
        if chain.first.unknown:
            return not self._has_peers
        if chain.cause or self._live:
            return True
        return chain.last.thread.active is False

    @property
    def _has_peers(self) -> bool:
        return max(self._table.world_size or 0, len(self._chains)) > 1

    def _is_doubtful(self, rank: int) -> bool:
        """Whether the rank seems to be elsewhere than the others, without anything showing what it does."""
        chain = self._chains.get(rank)
        if chain is None:
            return not self._live
        # A wait in C code, or a line of the user's in a dump: either may hide a wait for peers.
        return not chain.with_peers and chain.cause != codes.RENDEZVOUS_WAIT

    def _blame_ranks(self, blame: Blame, culprits: list[int]) -> None:
        seen = [rank for rank in culprits if rank in self._chains]
        if seen and self._live:
            # One that is still at work may be merely late; one that stands still is not.
            pace = {rank: (self._chains[rank].advances, self._chains[rank].moves) for rank in seen}
            stillest = min(pace.values())
            moving = {rank for rank in seen if pace[rank] > stillest}
            culprits = [rank for rank in culprits if rank not in moving]
        elif not seen and (paired := self._with_unnumbered_stacks(culprits)):
            blame.local_chains = paired
            blame.inferred.append("the stack that waits in no collective is that of the rank that is behind")
        chains = blame.local_chains
        culprits = [
            rank for rank in culprits if not (rank in chains and chains[rank].may_await_a_peer)
        ] or culprits
        if any(rank in chains and not chains[rank].moves for rank in culprits):
            # A rank of which nothing is known may itself be waiting for the one that stands still.
            culprits = [rank for rank in culprits if rank not in self._out_of_sight]
        blame.shape, blame.culprits = "ranks", sorted(culprits)

    def _with_unnumbered_stacks(self, culprits: list[int]) -> dict[int, LocalChain] | None:
        """The local chains, with stuck stacks that name no rank given to culprits that have no stack."""
        stuck = [
            rank for rank, chain in self._chains.items() if rank < 0 and chain.cause and not chain.with_peers
        ]
        if not 0 < len(stuck) <= len(culprits):
            return None
        others = {rank: chain for rank, chain in self._chains.items() if rank not in stuck}
        return others | {culprit: self._chains[rank] for culprit, rank in zip(culprits, stuck, strict=False)}

    def _blame_ring(self, blame: Blame, ring: list[Vertex]) -> None:
        blame.shape = "ring"
        sides = [vertex for vertex in ring if isinstance(vertex, SyncPoint)]
        seen = [vertex for vertex in ring if isinstance(vertex, int) and vertex in self._chains]
        if locked_out := [rank for rank in seen if self._chains[rank].holder]:
            blame.culprits = sorted(locked_out)
        elif all(side.kind == "exchange" for side in sides):
            blame.culprits = sorted({rank for side in sides for rank in side.waiters})
        else:
            blame.culprits = self._minority(sides)
            if not blame.culprits:
                self._break_tie_by_source(blame, sides)

    def _minority(self, sides: list[SyncPoint]) -> list[int]:
        """The ranks on the smaller sides, even if all that we cannot see were on their side."""
        # A pipeline's stages each wait in a send or receive of their own, and are one side all the same.
        stages = [rank for side in sides if side.kind == "exchange" for rank in side.waiters]
        camps = [side.waiters for side in sides if side.kind != "exchange"]
        by_size: dict[int, set[int]] = defaultdict(set)
        for ranks in filter(None, (stages, *camps)):
            by_size[len(ranks)].update(ranks)
        largest = max(by_size)
        unseen = set(self._table.unseen()) if self._live else set()
        unknown = unseen.difference(*by_size.values())
        smaller = (ranks for size, ranks in by_size.items() if size + len(unknown) < largest)
        return sorted({rank for ranks in smaller for rank in ranks} - by_size[largest])

    def _break_tie_by_source(self, blame: Blame, sides: list[SyncPoint]) -> None:
        """Blame the one side whose call stands under a test of the rank, if there is just one."""
        tests = [(side, self._rank_test_of(side)) for side in sides]
        guarded = [(side, test) for side, test in tests if test]
        if len(guarded) != 1 or self._table.unseen():
            return
        [(side, test)] = guarded
        if not singles_out(test, side.waiters):
            return
        blame.culprits = sorted(side.waiters)
        blame.inferred.append(
            f"the ranks split evenly; the suspect is {rank_list(side.waiters)}, whose call is inside `{test}`"
        )

    def _rank_test_of(self, side: SyncPoint) -> str | None:
        tests = (self._chains[rank].last.thread.rank_test for rank in side.waiters if rank in self._chains)
        return next(tests, None)

    def _spare_idle_workers(self, blame: Blame) -> None:
        """In a server that has work outstanding, a rank that only waits for a message is not to blame."""
        if any(point.kind != "unknown" for point in blame.sync_points):
            if blame.culprit_chains and all(awaits_a_message(one.first) for one in blame.culprit_chains):
                blame.inferred.append(
                    "the step never reached that rank, or ended there in an exception; see the log"
                )
        elif stuck := [rank for rank, chain in self._chains.items() if self._shows_a_cause(chain)]:
            blame.culprits = [rank for rank in blame.culprits if rank in stuck] or blame.culprits
        else:
            blame.shape, blame.culprits, blame.sync_points, blame.inferred = "together", [], [], []

    def _shows_a_cause(self, chain: LocalChain) -> bool:
        """Whether a server's rank does more than wait for a request. A front end's main thread is often parked."""
        if chain.cause is None or chain.first.unknown:
            return False
        is_front_end = is_at_rest(chain.first) and accepts_requests(self._graph, chain.first.member)
        return chain.has_task or not all(map(awaits_a_message, chain.waits[is_front_end:]))

    def _cause(self, blame: Blame, ends: list[Vertex]) -> str | None:
        """Name the standstill, from where the finished path ends."""
        chains = blame.culprit_chains
        causes = Counter(chain.cause for chain in chains if chain.cause)
        if blame.shape == "ring":
            is_about_calls = not any(chain.holder for chain in chains) and set(causes) != {
                codes.RENDEZVOUS_WAIT
            }
            return codes.COLLECTIVE_MISMATCH if is_about_calls else chains[0].cause
        if blame.shape == "ranks":
            return causes.most_common(1)[0][0] if causes else None
        if blame.requests.outstanding and not (
            blame.sync_points or any(map(self._shows_a_cause, blame.end_chains))
        ):
            return codes.ENGINE_STALLED
        if self._starts:
            return self._shared_cause()
        alone = next((self._chains[end] for end in ends if isinstance(end, int)), None)
        return alone.cause if alone and not alone.first.unknown else None

    def _shared_cause(self) -> str:
        """The name for a standstill in which everybody waits, and nobody can be blamed."""
        if all(point.kind == "rendezvous" for point in self._starts):
            return codes.RENDEZVOUS_WAIT
        if any(point.track for point in self._starts):
            return codes.COLLECTIVE_WAIT
        waiters = (rank for point in self._starts for rank in point.waiters)
        mechanisms = {self._chains[rank].last.mechanism for rank in waiters if rank in self._chains}
        return codes.GPU_SYNC_WAIT if mechanisms == {codes.GPU_SYNC_WAIT} else codes.COLLECTIVE_WAIT
