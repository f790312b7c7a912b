"""Who waits for whom where no sequence number says: a waiting rank waits for those that are elsewhere."""

from collections import defaultdict
from collections.abc import Mapping

from gpudoctor.causes.waits_peers import BACKWARD, POINT_TO_POINT
from gpudoctor.causes.waits_phases import TEARDOWN
from gpudoctor.diagnose.meetings import Kind, Meeting, await_each_other
from gpudoctor.diagnose.roles import number
from gpudoctor.diagnose.roster import Roster
from gpudoctor.diagnose.trails import Trail
from gpudoctor.model.autopsy import Autopsy
from gpudoctor.model.evidence import Evidence

_DEFAULT_GROUP = "0"


class Elimination:
    def __init__(
        self, evidence: Evidence, roster: Roster, trails: Mapping[int, Trail], autopsy: Autopsy
    ) -> None:
        self._evidence = evidence
        self._roster = roster
        self._trails = trails
        self._silent = autopsy.silent
        self._unseen = roster.unseen() if evidence.window else []

    def complete(self, counted: list[Meeting]) -> list[Meeting]:
        """Add what stacks say to the meetings that sequence numbers showed."""
        if any(meeting.disputed for meeting in counted):
            return counted
        stopped = {actor for actor, trail in self._trails.items() if trail.code == "stopped"}
        for meeting in counted:
            meeting.waiters = [actor for actor in meeting.waiters if actor not in stopped]
        meetings = [meeting for meeting in counted if meeting.awaited and meeting.waiters]
        explained = {actor for meeting in meetings for actor in meeting.waiters}
        free = {
            actor for actor, trail in self._trails.items() if actor not in explained and _on_its_own(trail)
        }
        busy_elsewhere = {actor for actor in free if self._trails[actor].code}
        for meeting in counted:
            if not meeting.awaited:
                meeting.waiters = [
                    one for one in meeting.waiters if one not in explained and one not in busy_elsewhere
                ]
        full = [meeting for meeting in counted if meeting.waiters and not meeting.awaited]
        waiting = explained | {actor for meeting in full for actor in meeting.waiters}
        free -= waiting
        from_stacks = self._from_stacks(waiting)
        for meeting in full:
            meeting.awaited, meeting.by_elimination = self._missing_from(meeting, free, waiting), True
        self._fill(from_stacks, sorted(free), meetings + full)
        return meetings + full + from_stacks

    def _missing_from(self, meeting: Meeting, free: set[int], waiting: set[int]) -> list[int]:
        """Nobody whose numbers we have is behind, so look among the members that we have none for."""
        track = meeting.track
        members = self._members(track.group) if track and meeting.kind == "collective" else None
        if here := sorted(free.intersection(members or meeting.present or free)):
            return here
        unlisted = [rank for rank in members or () if rank not in meeting.present]
        # Its recorder may simply be unreadable, and then its stack says that it waits too.
        unlisted = [rank for rank in unlisted if rank not in self._trails]
        if self._evidence.window:
            if members is None and meeting.call and meeting.call.seq == 1:
                # Nobody else has used this group yet, so anybody may belong to it.
                return sorted(free or waiting - meeting.present) or self._unseen
            return unlisted if members else self._unseen
        if track and track.source == "recorder" and 0 < len(unlisted) <= len(meeting.present):
            return unlisted  # With most dumps missing, they were just not collected.
        quiet = [rank for rank in self._silent if rank not in waiting and (not members or rank in members)]
        return quiet or sorted(free)

    def _members(self, group: str) -> set[int] | None:
        if listed := self._evidence.groups.get(group):
            return set(listed)
        size = self._roster.world_size
        return set(range(size)) if group == _DEFAULT_GROUP and size else None

    def _from_stacks(self, waiting: set[int]) -> list[Meeting]:
        if len(self._trails) < 2 and not (self._unseen or waiting):
            return []
        places: dict[tuple[Kind, str | None], list[int]] = defaultdict(list)
        meetings = []
        for actor, trail in self._trails.items():
            if actor in waiting or _on_its_own(trail):
                continue
            wait = trail.last
            if trail.code == "rendezvous-wait":
                places["rendezvous", None].append(actor)
            elif wait.operation in POINT_TO_POINT and (peer := _peer(trail)) is not None:
                meetings.append(Meeting(kind="exchange", op=wait.operation, waiters=[actor], awaited=[peer]))
            elif trail.with_peers:
                places["collective", "backward" if wait.sign is BACKWARD else wait.operation].append(actor)
            else:
                places["teardown", None].append(actor)
        for (kind, op), waiters in places.items():
            meetings.append(Meeting(kind=kind, op=op, waiters=waiters, by_elimination=True))
        return meetings

    def _fill(self, from_stacks: list[Meeting], free: list[int], counted: list[Meeting]) -> None:
        vague = [meeting for meeting in from_stacks if meeting.by_elimination]
        leaving = [actor for meeting in vague if meeting.kind == "teardown" for actor in meeting.waiters]
        elsewhere = free or self._unseen
        for meeting in vague:
            if meeting.kind == "teardown":
                meeting.awaited = [actor for actor in free if self._trails[actor].code != "shutdown-wait"]
            else:
                meeting.awaited = free + leaving or self._unseen
        for meeting in counted:
            if not meeting.awaited:
                # Those that only a stack places, in a send or in another rendezvous, are not here either.
                apart = (one for one in from_stacks if one.kind != "collective")
                meeting.awaited = [actor for one in apart for actor in one.waiters]
        if not (elsewhere or leaving):
            _set_against_each_other(from_stacks, counted)


def _set_against_each_other(from_stacks: list[Meeting], counted: list[Meeting]) -> None:
    """Every rank waits for another. Different calls then wait for each other, and so do sends alone."""
    exchanges = [actor for one in from_stacks + counted if one.kind == "exchange" for actor in one.waiters]
    vague = [meeting for meeting in from_stacks if meeting.by_elimination]
    for meeting in vague:
        joining = meeting.kind == "rendezvous"
        meeting.awaited = exchanges or [actor for one in counted if joining for actor in one.waiters]
    if exchanges or counted:
        return
    ops = {meeting.op for meeting in vague}
    if len(vague) == 1 and vague[0].op in POINT_TO_POINT:
        vague[0].kind, vague[0].awaited = "exchange", vague[0].waiters
    elif len(vague) > 1 and not any(one.kind == "collective" and one.op is None for one in vague):
        # DDP all-reduces in backward, and a pipeline's stages send and receive side by side.
        if ops != {"backward", "all_reduce"} and ops.isdisjoint(POINT_TO_POINT):
            await_each_other(vague)


def _on_its_own(trail: Trail) -> bool:
    """It waits for no other rank, as far as its stack shows."""
    return not (trail.with_peers or trail.code == "rendezvous-wait" or trail.waits[0].phase is TEARDOWN)


def _peer(trail: Trail) -> int | None:
    return number(trail.last.thread.facts, "dst" if trail.last.operation == "send" else "src")
