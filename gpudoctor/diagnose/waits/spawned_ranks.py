"""Number the ranks that were told their number in code, which only their stacks can show."""

from gpudoctor.diagnose.processes.roles import number
from gpudoctor.diagnose.waits.thread_wait import main_thread
from gpudoctor.model.evidence import Evidence, Member


def number_spawned_ranks(evidence: Evidence) -> None:
    """Correct the order-of-birth numbers of a job that no launcher numbered."""
    spawned = {
        index: member
        for member in evidence.members
        if (index := number(main_thread(member).facts, "i")) is not None and member.role in ("rank", "other")
    }
    ranks = spawned or {member.rank or 0: member for member in evidence.members if member.role == "rank"}
    facts = {index: main_thread(member).facts for index, member in ranks.items()}
    stated = {size for one in facts.values() if (size := number(one, "world_size"))}
    if not (spawned or any(member.communicates for member in ranks.values())):
        return
    # On the second node of two, `i` still starts at 0.
    offsets = {
        rank - index
        for index, one in facts.items()
        if (rank := number(one, "global_rank") or number(one, "rank")) is not None
    }
    offset = max(0, offsets.pop()) if len(offsets) == 1 else 0
    _renumber(evidence, {member.pid: index + offset for index, member in ranks.items()})
    evidence.gone_ranks = [index + offset for index in range(max(ranks)) if index not in ranks]
    joining = any("rank" in one and not ranks[index].communicates for index, one in facts.items())
    evidence.world_size = max(max(ranks) + offset + 1, 0 if joining else max(stated, default=0))


def _renumber(evidence: Evidence, numbers: dict[int | None, int]) -> None:
    by_pid = {member.pid: member for member in evidence.members}
    renamed = {by_pid[pid].rank: rank for pid, rank in numbers.items() if by_pid[pid].role == "rank"}
    for track in evidence.tracks:
        track.rank = renamed.get(track.rank, track.rank)
    for member in evidence.members:
        if member.pid in numbers:
            member.role = "rank"
        elif member.role == "rank":
            member.role = "launcher"
        member.rank = _inherited(member, by_pid, numbers)


def _inherited(
    member: Member, by_pid: dict[int | None, Member], numbers: dict[int | None, int]
) -> int | None:
    for _ in by_pid:  # Bounded, in case the parents form a loop.
        if member.pid in numbers or member.parent not in by_pid:
            break
        member = by_pid[member.parent]
    return numbers.get(member.pid)
