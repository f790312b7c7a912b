"""Turn growth into a finding: what was seen, what holds it, and what to do."""

from collections.abc import Sequence

from gpudoctor.causes import memory_codes as codes
from gpudoctor.causes.catalogue import CATALOGUE
from gpudoctor.causes.findings import make_finding
from gpudoctor.causes.remedy import first_that_fits
from gpudoctor.diagnose.memory.accounts import is_worker
from gpudoctor.diagnose.memory.growth import bound_doubt, is_sized, item_bytes
from gpudoctor.diagnose.memory.outlook import Outlook
from gpudoctor.diagnose.memory.wording import forecast_range, growth_headline, growth_seen, limit_seen
from gpudoctor.model.evidence import Evidence
from gpudoctor.model.facts import Facts, Kept
from gpudoctor.model.findings import Finding
from gpudoctor.model.memory_report import MemoryHolder
from gpudoctor.model.wording import duration, size

_YOUNG = 120.0


def growth_finding(outlooks: Sequence[Outlook], evidence: Evidence) -> Finding:
    """For growth of one kind in one or more pools, the soonest to fill first."""
    first = outlooks[0]
    code = codes.WORKER_COPIES if first.copies else codes.MEMORY_LEAK
    holders = holders_of(outlooks)
    inferred = [
        first.doubt,
        _unheld(outlooks, holders),
        _ceiling(first),
        _bound_too_far(first),
        forecast_range(first),
        _youth(first),
    ]
    return make_finding(
        code,
        "warning" if first.doubt else "error",
        growth_headline(outlooks, evidence),
        evidence=list(filter(None, [growth_seen(first, evidence.window or 0.0), limit_seen(first.fills)])),
        inferred=list(filter(None, inferred)),
        remedy=remedy_for(code, _facts(outlooks, holders)),
    )


def remedy_for(code: str, facts: Facts) -> str | None:
    advice = first_that_fits(CATALOGUE[code].remedies_if, facts)
    return advice.text if advice else None


def holders_of(outlooks: Sequence[Outlook]) -> list[MemoryHolder]:
    """A container that several ranks have is listed once."""
    found: dict[object, MemoryHolder] = {}
    for outlook in outlooks:
        pool = outlook.view.pool.kind
        for growth in outlook.growths:
            member = outlook.view.members[growth.share.pid]
            for one in growth.holders:
                holder = MemoryHolder(
                    ranks=[],
                    name=one.name,
                    kind="cache" if one.cached else one.kind,
                    length=one.length,
                    item_type=one.item_type,
                    file=one.file,
                    line=one.line,
                    source=one.source,
                    scope=one.scope,
                    owner=one.owner,
                    in_workers=is_worker(member),
                    items_per_second=one.items_per_second,
                    item_bytes=item_bytes(one, pool) if is_sized(one, pool, growth.trend.rate) else None,
                    keeps_graphs=one.keeps_graphs,
                )
                holder = found.setdefault((one.name, one.file, one.line, holder.in_workers), holder)
                holder.ranks = sorted({*holder.ranks, *([] if member.rank is None else [member.rank])})
    return list(found.values())


def _was_searched(outlooks: Sequence[Outlook]) -> bool:
    return any(growth.share.pid in one.view.memory.searched for one in outlooks for growth in one.growths)


def _facts(outlooks: Sequence[Outlook], holders: Sequence[MemoryHolder]) -> Facts:
    facts = Facts(pool=outlooks[0].view.pool.kind)
    what = outlooks[0].growths[0].what
    if holders:
        holder = holders[0]
        keeps: Kept = "cached-calls" if holder.kind == "cache" else "items"
        # Moving a tensor to the host mends nothing where the host's memory is what it fills.
        if holder.keeps_graphs and (facts.pool == "gpu" or holder.item_bytes is None):
            keeps = "graphs"
        facts.keeps, facts.container, facts.in_workers = keeps, holder.name, holder.in_workers
    elif what == "tensors":
        facts.keeps = "loose-tensors"
    elif what == "gaps":
        facts.keeps = "gaps"
    elif what == "device" or _was_searched(outlooks):
        facts.keeps = "native"
    return facts


def _unheld(outlooks: Sequence[Outlook], holders: Sequence[MemoryHolder]) -> str | None:
    """What is known where no container's size accounts for the growth."""
    what = outlooks[0].growths[0].what
    if holders and holders[0].item_bytes is None:
        hidden = "graphs" if holders[0].keeps_graphs else "native objects"
        return f"the items of `{holders[0].name}` hold {hidden}, whose size does not show from outside"
    if holders or what in ("copies", "device", "gaps"):
        return None
    if not _was_searched(outlooks):
        return "the process's objects were not searched, so what holds this is unknown"
    held_by = (
        "a graph or native code holds these tensors" if what == "tensors" else "the growth is probably native"
    )
    return f"no Python container that a variable leads to grows by that much, so {held_by}"


def _ceiling(outlook: Outlook) -> str | None:
    if outlook.ceiling is None:
        return None
    if outlook.copies:
        return (
            f"it ends once all is copied: {size(outlook.ceiling)} more at most, and less by what is in arrays"
        )
    return f"the container has a bound, which it reaches with {size(outlook.ceiling)} more"


def _bound_too_far(outlook: Outlook) -> str | None:
    growth = outlook.growths[0]
    doubt = bound_doubt(growth) if growth.holders and not outlook.doubt and outlook.ceiling is None else None
    return doubt and f"{doubt}; but memory will probably run out first"


def _youth(outlook: Outlook) -> str | None:
    age = outlook.growths[0].share.age
    if age is None:
        return "the process has ended since"
    if age < _YOUNG and not (outlook.doubt or outlook.copies):
        return f"the process is only {duration(age)} old; if it is still loading its data, look again later"
    return None
