"""The one engine for blame: join every source into a graph of waits, and see where they end."""

from collections import Counter, defaultdict
from typing import Literal

from msgspec import Struct

from gpudoctor.diagnose.elimination import Elimination
from gpudoctor.diagnose.graph import dead_ends, distances_to
from gpudoctor.diagnose.meetings import Meeting, meetings_from_tracks
from gpudoctor.diagnose.roster import Roster
from gpudoctor.diagnose.trails import Trail, Trails
from gpudoctor.model.autopsy import Autopsy
from gpudoctor.model.evidence import Evidence

Vertex = int | Meeting
# How the waits end: at some ranks, in a ring, in one call that everybody has entered, or out of sight.
Shape = Literal["ranks", "ring", "together", "unseen", "nothing"]


class Blame(Struct, kw_only=True):
    shape: Shape
    cause: str | None = None
    culprits: list[int] = []  # Actors; see Roster.
    meetings: list[Meeting] = []  # Those that lead to the end, the farthest first.
    depths: dict[Vertex, int] = {}
    roster: Roster
    trails: dict[int, Trail]
    inferred: list[str] = []

    @property
    def locked_out(self) -> list[int]:
        """Victims of another rank that holds what they want."""
        culprits = set(self.culprits)
        return [actor for actor, trail in self.trails.items() if trail.holder and actor not in culprits]

    @property
    def victims(self) -> set[int]:
        waiters = {actor for meeting in self.meetings for actor in meeting.waiters}
        return waiters.union(self.locked_out).difference(self.culprits)


def find_blame(evidence: Evidence, autopsy: Autopsy) -> Blame:
    return _Graph(evidence, autopsy).blame()


def _may_await_a_peer(trail: Trail | None) -> bool:
    """An idle server, or a rank that polls, is probably behind any other rank that is stuck."""
    if trail is None:
        return False
    first = trail.waits[0]
    return first.idle or (
        first.code == "sleep" and bool(first.thread.activity and first.thread.activity.slices)
    )


class _Graph:
    def __init__(self, evidence: Evidence, autopsy: Autopsy) -> None:
        self._evidence = evidence
        self._roster = Roster(evidence)
        follow = Trails(evidence).follow
        self._trails = {actor: follow(member) for actor, member in self._roster.members.items()}
        elimination = Elimination(evidence, self._roster, self._trails, autopsy)
        self._meetings = elimination.complete(meetings_from_tracks(self._roster.tracks))
        self._dead = autopsy.root.ranks if autopsy.root else []
        self._edges = self._join()

    def _join(self) -> dict[Vertex, list[Vertex]]:
        """Victims that nobody waits for need no vertex, which keeps the graph small in a large job."""
        edges: dict[Vertex, list[Vertex]] = {meeting: list(meeting.awaited) for meeting in self._meetings}
        wanted = {actor for meeting in self._meetings for actor in meeting.awaited}
        for actor, trail in self._trails.items():
            if trail.holder and (holder := self._roster.actor_of(trail.holder)) is not None:
                edges[actor] = [holder]
                wanted.add(holder)
        wanted.difference_update(self._dead)  # A dead rank ends a wait.
        for meeting in self._meetings:
            if meeting.awaited or meeting.kind != "teardown":
                for actor in wanted.intersection(meeting.waiters):
                    edges.setdefault(actor, []).append(meeting)
        return edges

    def blame(self) -> Blame:
        blame = Blame(shape="nothing", roster=self._roster, trails=self._trails)
        starts: list[Vertex] = [one for one in self._meetings if one.awaited or one.kind != "teardown"]
        ends = dead_ends(self._edges, starts or self._stuck_alone())
        rings = [end for end in ends if len(end) > 1]
        lone = [end[0] for end in ends if len(end) == 1]
        actors = [vertex for vertex in lone if isinstance(vertex, int)]
        full = [vertex for vertex in lone if isinstance(vertex, Meeting)]
        reached: list[Vertex] = []
        if culprits := self._provable(actors + self._alone_in(full)):
            reached += culprits
            self._blame_ranks(blame, culprits)
        elif rings:
            reached = max(rings, key=len)
            self._blame_ring(blame, reached)
        elif starts:
            reached = lone
            blame.shape = "unseen" if actors and self._evidence.window else "together"
            blame.cause = self._shared_cause(starts)
        elif actors:
            blame.shape, blame.cause = "together", self._trails[actors[0]].code
        blame.depths = distances_to(reached, self._edges)
        leading = (meeting for meeting in self._meetings if meeting in blame.depths)
        blame.meetings = sorted(leading, key=lambda meeting: (-blame.depths[meeting], -len(meeting.waiters)))
        return blame

    def _stuck_alone(self) -> list[Vertex]:
        """With nobody waiting in a collective, each rank that is stuck answers for itself."""
        return [actor for actor, trail in self._trails.items() if trail.code or self._evidence.window]

    def _alone_in(self, full: list[Meeting]) -> list[int]:
        """Ranks that are provably behind, and whose stack shows a GPU wait that nobody else can explain."""
        due = self._due()
        return [actor for one in full if not one.track for actor in one.waiters if actor in due]

    def _due(self) -> set[int]:
        return {actor for one in self._meetings if not one.by_elimination for actor in one.awaited}

    def _provable(self, actors: list[int]) -> list[int]:
        """A wrong accusation is worse than none, so leave out each rank that may be a victim too."""
        due, gone = self._due(), set(self._evidence.gone_ranks)
        firm, doubtful = [], []
        for actor in actors:
            trail = self._trails.get(actor)
            if actor in due or actor in gone:
                firm.append(actor)
            elif trail is None:
                if not self._evidence.window:
                    doubtful.append(actor)
            elif trail.with_peers or trail.code == "rendezvous-wait":
                if self._roster.world_size == 1 and trail.code != "rendezvous-wait":
                    firm.append(actor)
            elif trail.code or self._evidence.window or trail.last.thread.active is False:
                firm.append(actor)
            else:
                doubtful.append(actor)  # A line of the user's in a dump: it may be a GPU sync.
        waiting = len({actor for meeting in self._meetings for actor in meeting.waiters})
        return firm or (doubtful if len(doubtful) <= waiting else [])

    def _blame_ranks(self, blame: Blame, culprits: list[int]) -> None:
        seen = [actor for actor in culprits if actor in self._trails]
        if self._evidence.window and seen:
            # One that is still at work may be merely late; one that stands still is not.
            stillest = min(self._trails[actor].motion for actor in seen)
            culprits = [
                one for one in culprits if one not in self._trails or self._trails[one].motion == stillest
            ]
        elif not seen and (twins := self._unnumbered_stuck()) and len(twins) <= len(culprits):
            self._trails.update(zip(culprits, (self._trails.pop(twin) for twin in twins), strict=False))
            blame.inferred.append("the stack that waits in no collective is that of the rank that is behind")
        culprits = [one for one in culprits if not _may_await_a_peer(self._trails.get(one))] or culprits
        codes = Counter(self._trails[actor].code for actor in culprits if actor in self._trails)
        blame.shape, blame.culprits = "ranks", sorted(culprits)
        blame.cause = next((code for code, _ in codes.most_common() if code), None)

    def _unnumbered_stuck(self) -> list[int]:
        trails = self._trails.items()
        return [actor for actor, trail in trails if actor < 0 and trail.code and not trail.with_peers]

    def _blame_ring(self, blame: Blame, ring: list[Vertex]) -> None:
        blame.shape, blame.cause = "ring", "collective-mismatch"
        sides = [vertex for vertex in ring if isinstance(vertex, Meeting)]
        if locked_out := [
            one for one in ring if isinstance(one, int) and one in self._trails and self._trails[one].holder
        ]:
            blame.culprits, blame.cause = sorted(locked_out), self._trails[locked_out[0]].code
        elif all(side.kind == "exchange" for side in sides):
            blame.culprits = sorted({actor for side in sides for actor in side.waiters})
        else:
            blame.culprits = self._minority(sides)
            if {self._trails[one].code for one in blame.culprits if one in self._trails} == {
                "rendezvous-wait"
            }:
                blame.cause = "rendezvous-wait"

    def _minority(self, sides: list[Meeting]) -> list[int]:
        by_size: dict[int, set[int]] = defaultdict(set)
        for side in sides:
            by_size[len(side.waiters)].update(side.waiters)
        largest = max(by_size)
        # The ranks that we cannot see might all be on the smaller side.
        counted = {actor for side in sides for actor in side.waiters}
        unknown = set(self._roster.unseen() if self._evidence.window else ()) - counted
        losers = (actors for size, actors in by_size.items() if size + len(unknown) < largest)
        return sorted({actor for actors in losers for actor in actors} - by_size[largest])

    def _shared_cause(self, starts: list[Vertex]) -> str:
        meetings = [vertex for vertex in starts if isinstance(vertex, Meeting)]
        if all(meeting.kind == "rendezvous" for meeting in meetings):
            return "rendezvous-wait"
        waits = {
            self._trails[one].last.mechanism for m in meetings for one in m.waiters if one in self._trails
        }
        counted = any(meeting.track for meeting in meetings)
        return "gpu-sync-wait" if waits == {"gpu-sync-wait"} and not counted else "collective-wait"
