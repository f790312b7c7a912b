"""Pools, growth and containers in words."""

from collections.abc import Sequence

from gpudoctor.diagnose.memory.accounts import is_worker
from gpudoctor.diagnose.memory.outlook import Outlook, PoolView
from gpudoctor.model.curves import rise_of
from gpudoctor.model.evidence import Evidence
from gpudoctor.model.memory import Pool
from gpudoctor.model.wording import count, duration, fine_size, rank_list, size

_MUCH_OF_THE_ROOM = 0.1


def pool_name(pool: Pool) -> str:
    if pool.kind == "gpu":
        return f"GPU {pool.gpu}"
    if pool.kind == "shm":
        return "/dev/shm"
    return "the job's share of host memory" if pool.cgroup else "the machine's memory"


def on_host(view: PoolView, many_nodes: bool) -> str:
    return f" on {view.use.host}" if many_nodes else ""


def growth_headline(outlooks: Sequence[Outlook], evidence: Evidence) -> str:
    """For growth of one kind in one or more pools, the soonest to fill first."""
    return growth_words(outlooks, evidence) + _forecast(
        outlooks[0], len(outlooks) == 1, len(evidence.nodes) > 1
    )


def growth_words(outlooks: Sequence[Outlook], evidence: Evidence, is_past: bool = False) -> str:
    first = outlooks[0]
    is_alone = max(sum(member.role == "rank" for member in evidence.members), evidence.world_size or 0) <= 1
    who, is_plural = _growers(outlooks, is_alone)
    amount = fine_size(first.rate)
    if first.copies:
        return f"{who} {'copied' if is_past else 'copy'} {amount} of their parent's memory each second"
    place = {
        "gpu": f"on {pool_name(first.view.pool)}" if len(outlooks) == 1 else "on a GPU",
        "host": "of host memory",
        "shm": "in /dev/shm",
    }[first.view.pool.kind]
    return (
        f"{who} {'kept' if is_past else 'keep' if is_plural else 'keeps'} {amount} more {place} each second"
    )


def forecast_range(outlook: Outlook) -> str | None:
    if outlook.seconds_left_range is None or outlook.room is None:
        return None
    soonest, last = map(duration, outlook.seconds_left_range)
    when = soonest if soonest == last else f"{soonest} to {last}"
    swap = f", and then {size(outlook.fills.swap)} of swap" if outlook.fills.swap else ""
    slows = "; copying slows as it goes, so it may take longer" if outlook.copies else ""
    beside = f"; the job's other processes took {size(outlook.beside)} during the look, and may take more"
    note = beside if outlook.beside > _MUCH_OF_THE_ROOM * outlook.room else slows
    return f"{size(round(outlook.room))} is left above a step's peak{swap}, which lasts {when} at this rate{note}"


def growth_seen(outlook: Outlook, seconds: float) -> str:
    growth = outlook.growths[0]
    member = outlook.view.members[growth.share.pid]
    measured = growth.share.in_use or growth.share.held
    if growth.what == "host" and growth.holders and rise_of(measured) < growth.trend.rise / 4:
        return f"`{growth.holders[0].name}` of pid {member.pid} gained items of {fine_size(growth.trend.rate)} a second"
    what = {
        "tensors": "the least that the tensors of pid {pid} take in a step rose",
        "device": "what NVML lists for pid {pid} rose",
        "host": "the least memory that pid {pid} uses in a step rose",
        "gaps": "mostly through gaps that it has freed and malloc keeps, the memory of pid {pid} rose",
        "shm": "the files that pid {pid} keeps in /dev/shm grew",
        "copies": "the memory that pid {pid} shares with its workers fell",
    }[growth.what].format(pid=member.pid)
    cache = ", and torch's cache did not" if growth.what == "device" and growth.share.allocator else ""
    others = f"; {count(len(outlook.growths) - 1, 'more process', 'more processes')} did likewise"
    more = others if len(outlook.growths) > 1 else ""
    return f"{what} by {fine_size(growth.trend.rise)} in {duration(seconds)}{cache}{more}"


def limit_seen(pool: Pool) -> str | None:
    if pool.kind != "host":
        return None
    if pool.cgroup:
        return f"the limit of {size(pool.limit)} is that of the cgroup {pool.cgroup}"
    return "no cgroup that we can see has a tighter limit than the machine's memory"


def _growers(outlooks: Sequence[Outlook], is_alone: bool) -> tuple[str, bool]:
    members = [one.view.members[growth.share.pid] for one in outlooks for growth in one.growths]
    ranks = sorted({rank for one in outlooks for rank in one.ranks})
    owner = "the job" if is_alone or not ranks else rank_list(ranks)
    if outlooks[0].copies or all(map(is_worker, members)):
        return f"the workers of {owner}", True
    if len(members) == 1 and members[0].role != "rank":
        return f"pid {members[0].pid} ({members[0].name}) of {owner}", False
    return owner, len(ranks) > 1


def _forecast(outlook: Outlook, is_named: bool, many_nodes: bool) -> str:
    if outlook.fits:
        return f"; that ends at {size(outlook.ceiling)} more at most, which fits"
    if outlook.seconds_left is None:
        return ""
    is_same = is_named and outlook.fills.kind != "host" and not many_nodes
    name = "it" if is_same else pool_name(outlook.fills) + on_host(outlook.view, many_nodes)
    if outlook.seconds_left < 1:
        return f"; {name} is full"
    is_sure = not outlook.doubt and outlook.ceiling is None
    return f"; {name} {'is' if is_sure else 'may be'} full in about {duration(outlook.seconds_left)}"
