"""Who takes part in a job: one number for each rank, whether a source names it by rank or by pid."""

from collections.abc import Iterable

from msgspec.structs import replace

from gpudoctor.model.collectives import UNNUMBERED, Call, Communicator, RasRank, RasReply, Track
from gpudoctor.model.evidence import Evidence, Member

# Once a CUDA graph is captured, NCCL 2.24 and 2.25 count a collective only on ranks that have network work
# in it (`hasProxyOps` in src/enqueue.cc). That difference grows with every step, and a real lead does not.
_LONGEST_REAL_LEAD = 100


def named(rank_ids: Iterable[int]) -> list[int]:
    """The global ranks among some ids."""
    return sorted(rank_id for rank_id in rank_ids if rank_id >= 0)


class RankTable:
    """An id is a global rank, or a negative number for a process whose rank nothing tells."""

    def __init__(self, evidence: Evidence) -> None:
        self.members: dict[int, Member] = {}  # The processes that we saw.
        self.known_from_ras: dict[int, RasRank] = {}  # Those that only RAS told us of.
        self._anonymous = 0
        self._by_ras_pid: dict[tuple[str | None, int | None], int] = {}
        reply = evidence.ras[-1] if evidence.ras else RasReply()
        communicators = reply.communicators
        self._world = _world_communicator(reply, evidence.world_size)
        self._seat(evidence)
        self.tracks = evidence.tracks + [track for one in communicators for track in self._ras_tracks(one)]
        self.world_size = evidence.world_size or (self._world.size if self._world else reply.processes)

    def id_of(self, member: Member) -> int | None:
        if member.rank is not None and member.rank in self.members:
            return member.rank
        return next((rank_id for rank_id, one in self.members.items() if one is member), None)

    def unseen(self) -> list[int]:
        return [rank for rank in range(self.world_size or 0) if rank not in self.members]

    def _seat(self, evidence: Evidence) -> None:
        for one in self._world.ranks if self._world else ():
            self._by_ras_pid[one.address, one.pid] = one.rank
        everyone = [
            one for reply in evidence.ras[-1:] for group in reply.communicators for one in group.ranks
        ]
        addresses = {one.address for one in everyone if one.address}
        homes = {node.host: addresses.intersection(node.addresses) for node in evidence.nodes}
        # A launcher whose ranks have not started, or a lone worker's dump, is all there is to go on.
        ranks = [member for member in evidence.members if member.role == "rank" and not member.outsider]
        for member in ranks or [member for member in evidence.members if not member.outsider][:1]:
            pid = member.inner_pid or member.pid
            places = homes.get(member.host or "") or (addresses if len(addresses) == 1 else ())
            keys = [(address, pid) for address in places] if pid else []
            rank_id = member.rank if member.role == "rank" else None
            if rank_id is None:
                rank_id = next((self._by_ras_pid[key] for key in keys if key in self._by_ras_pid), None)
            if rank_id is None or rank_id in self.members:
                rank_id = self._new_id()
            self.members[rank_id] = member
            self._by_ras_pid.update(dict.fromkeys(keys, rank_id))

    def _new_id(self) -> int:
        self._anonymous -= 1
        return self._anonymous

    def _ras_id(self, communicator: Communicator, one: RasRank) -> int:
        key = one.address, one.pid
        if one.pid is None:
            is_global = communicator is self._world and one.rank != UNNUMBERED
            return one.rank if is_global else self._new_id()
        if key not in self._by_ras_pid:
            self._by_ras_pid[key] = self._new_id()
        if (rank_id := self._by_ras_pid[key]) not in self.members:
            self.known_from_ras[rank_id] = one
        return rank_id

    def _ras_tracks(self, communicator: Communicator) -> list[Track]:
        """RAS counts launches, so a rank is known to wait only where it is ahead of another."""
        ranks = _comparable_ranks(communicator)
        answers = [one.counts for one in ranks if one.responsive]
        if len(answers) == len(ranks) and all(counts == answers[0] for counts in answers):
            return []
        least = {op: min(counts.get(op, 0) for counts in answers) for op in (answers[0] if answers else ())}
        tracks = []
        for one in ranks:
            total = sum(one.counts.values()) if one.responsive else -1
            ahead = [op for op, launched in one.counts.items() if launched > least.get(op, 0)]
            calls = []
            if one.responsive and (ahead or len(answers) < len(ranks)):
                calls = [Call(sum(least.values()) + bool(ahead), ahead[0] if len(ahead) == 1 else None)]
            rank_id = self._ras_id(communicator, one)
            tracks.append(
                Track(source="ras", rank=rank_id, group=communicator.hash, enqueued=total, calls=calls)
            )
        return tracks


def _comparable_ranks(communicator: Communicator) -> list[RasRank]:
    """Its present members, without their counts where those have drifted apart."""
    ranks = [one for one in communicator.ranks if not one.left]
    totals = [sum(one.counts.values()) for one in ranks if one.responsive]
    if communicator.exact or not totals or max(totals) - min(totals) <= _LONGEST_REAL_LEAD:
        return ranks
    return [replace(one, counts={}) for one in ranks]


def _world_communicator(reply: RasReply, world_size: int | None) -> Communicator | None:
    """The communicator known to hold every process. Only there is a member's number its global rank."""
    largest = max(reply.communicators, key=lambda group: group.size or 0, default=None)
    processes = world_size or reply.processes or _listed_processes(reply)
    if largest is None or largest.size is None or processes is None:
        return None
    return largest if largest.size >= processes else None


def _listed_processes(reply: RasReply) -> int | None:
    """How many processes a reply lists. None if it names only some, as a text reply does."""
    everyone = [one for group in reply.communicators for one in group.ranks]
    if not all(one.pid for one in everyone):
        return None
    return len({(one.address, one.pid) for one in everyone})
