"""Which processes' shares of a pool grow, what holds the growth, and whether it may yet stop by itself."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import PurePath
from typing import Literal, NamedTuple

from gpudoctor.diagnose.memory.trend import Trend, trend_of
from gpudoctor.frameworks.registry.stacks import is_users
from gpudoctor.model.curves import Curve, Point, highest, latest, leap_of, lowest, rise_of, seconds_of
from gpudoctor.model.evidence import Member
from gpudoctor.model.memory import Container, Pool, PoolKind, Share
from gpudoctor.model.stacks import Frame
from gpudoctor.model.wording import duration

# `device` is a GPU's memory outside torch's allocator, `gaps` are free memory that malloc keeps, and `copies` are
# pages that forks no longer share.
What = Literal["tensors", "device", "host", "gaps", "shm", "copies"]

_MIB = 1 << 20
# Less may be the allocator's own doing. torch counts its tensors exactly, and NVML in steps of 2 MiB.
LEAST_RISE: dict[What, int] = {
    "tensors": _MIB,
    "device": 16 * _MIB,
    "host": 4 * _MIB,
    "gaps": 16 * _MIB,
    "shm": 4 * _MIB,
    "copies": 8 * _MIB,
}
_EXPLAINS = 0.25  # Of the growth. A container that accounts for less is not its holder.
_MALLOCS_OWN = 16 * _MIB
_MOST_KEPT = 0.5  # Of a process's memory, as free space in malloc's heap.
_SAME_RISE = 0.2  # Two rises that differ by less than this share are one.
_MOST_BY_LEAPS = 0.5  # Of a steady rate.
_LONG_LOOK = 120.0  # Few buffers are emptied more seldom.
_LONG_PAST = 600.0
_LONGEST_START = 3600.0
_FEWEST_ROUNDS = 3
_STILL_COPYING = 0.25  # Of the mean rate. Copying slows as fewer pages are left.
_UNEVEN = "it has not risen evenly, or often enough, to tell a leak from warming up"
_SET_ASIDE = "it is filling memory that it had already mapped, which may be a buffer of a fixed size"
_HAD_MORE = "it has had more than this before and gave it back, so it may do so again"
_NOT_YET_TAKEN = "the process has not grown, so the items fill what malloc had kept, or were there before"
_MAY_SETTLE = "malloc often leaves gaps during the first steps, and then uses them again"
_MAY_BE_CACHE = "its allocator's counters were not read, so this may be a cache that will level off"


class Growth(NamedTuple):
    share: Share
    what: What
    trend: Trend
    holders: Sequence[Container] = ()  # The likeliest first.
    ceiling: int | None = None  # The most that it can still add.
    doubt: str | None = None  # Why it may be no leak.


def growths_in(pool: Pool, containers: Sequence[Container], members: Mapping[int, Member]) -> list[Growth]:
    found: list[Growth] = []
    for share in pool.shares:
        if members[share.pid].role == "rank" or _has_lasted(share, pool):
            own = [container for container in containers if container.pid == share.pid]
            found += _growths_of(share, pool, own)
    if pool.kind == "host":
        found = [*_with_the_proven(found), *_copying(pool, members)]
    return [growth for growth in found if growth.trend.shape != "flat"]


def item_bytes(container: Container, pool: PoolKind) -> int:
    return container.gpu_bytes if pool == "gpu" else container.host_bytes


def is_sized(container: Container, pool: PoolKind, rate: float) -> bool:
    """Whether the sizes of its items account for the growth. Otherwise it holds more than can be followed."""
    return item_bytes(container, pool) * container.items_per_second >= _EXPLAINS * rate


def bytes_to_bound(growth: Growth) -> int | None:
    """How much more the holder takes until the program's own line stops it. None if no line does.

    Where the line gives no length, the holder is taken to be half full.
    """
    holder = growth.holders[0] if growth.holders else None
    if not (holder and holder.bound) or growth.ceiling is not None:
        return None
    items = holder.length if holder.bound.most is None else holder.bound.most - holder.length
    return round(items / holder.items_per_second * growth.trend.rate)


def bound_doubt(growth: Growth) -> str | None:
    holder = growth.holders[0]
    if holder.bound is None:
        return None
    place = f"{PurePath(holder.bound.file).name}:{holder.bound.line}"
    return f"`{holder.name}` may only be filling for now, since {place} bounds or empties it: `{holder.bound.source}`"


def _has_lasted(share: Share, pool: Pool) -> bool:
    """A worker or a helper that comes and goes gives back all that it took."""
    if not (share.held and pool.used):
        return True
    seconds = seconds_of(pool.used)
    return seconds_of(share.held) >= seconds / 2 and pool.used[-1].at - share.held[-1].at <= seconds / 4


def _growths_of(share: Share, pool: Pool, containers: Sequence[Container]) -> Iterator[Growth]:
    if pool.kind == "host":
        yield _on_host(share, containers)
    elif pool.kind == "shm":
        # A process can come to map files that are there already.
        if rise_of(pool.used) >= rise_of(share.held) / 2:
            # The pool is read far more often than a process's maps, so it tells more if the rise is all this one's.
            of_pool, of_share = (latest(curve) - lowest(curve) for curve in (pool.used, share.held))
            is_all = abs(of_pool - of_share) <= _SAME_RISE * of_pool
            growth = _growth(share, "shm", share.held, [], containers)
            is_blurred = is_all and growth.trend.shape == "uneven"
            yield _growth(share, "shm", pool.used, [], containers) if is_blurred else growth
    elif share.allocator:
        yield _growth(share, "tensors", share.allocator.tensors, share.allocator.peak, containers)
        if rise_of(share.allocator.reserved) < rise_of(share.held) / 2:
            yield _growth(share, "device", share.held, [], ())
    else:
        yield _growth(share, "device", share.held, [], containers)


def _on_host(share: Share, containers: Sequence[Container]) -> Growth:
    """What the process has in use decides, unless the gaps that malloc leaves grow faster."""
    if not share.in_use:
        return _suspected(_growth(share, "host", share.held, share.peak, containers), containers)
    in_use = _growth(share, "host", share.in_use, share.peak, containers)
    whole = Growth(share, "gaps", trend_of(share.held, LEAST_RISE["gaps"]))
    if whole.trend.shape != "steady" or whole.trend.rate < 2 * in_use.trend.rate:
        return in_use
    is_settling = (share.age or 0.0) < _LONG_PAST and seconds_of(share.held) < _LONG_LOOK
    doubt = _MAY_SETTLE if is_settling else _doubt(whole, share.held, share.peak)
    return in_use if doubt and in_use.trend.shape == "steady" else whole._replace(doubt=doubt)


def _growth(share: Share, what: What, curve: Curve, peak: Curve, containers: Sequence[Container]) -> Growth:
    pool: PoolKind = "gpu" if what in ("tensors", "device") else "host"
    trend = trend_of(curve, LEAST_RISE[what])
    counted = _by_container(curve, containers, pool, LEAST_RISE[what])
    if trend.shape != "steady":
        trend = counted or trend
    elif what == "host" and not share.in_use:
        trend = _without_leaps(trend, counted, curve)
    if trend.shape in ("flat", "uneven") and not share.in_use:
        trend = _by_peak(peak, containers, pool, LEAST_RISE[what]) or trend
    if trend.shape not in ("steady", "uneven"):
        return Growth(share, what, trend)
    growth = _with_holders(Growth(share, what, trend), containers, pool)
    return growth._replace(doubt=_doubt(growth, curve, peak))


def _with_holders(growth: Growth, containers: Sequence[Container], pool: PoolKind) -> Growth:
    holders, ceiling = _holders(containers, pool, growth.trend.rate), None
    if holders and (most := holders[0].most) is not None and is_sized(holders[0], pool, growth.trend.rate):
        ceiling = max(0, most - holders[0].length) * item_bytes(holders[0], pool)
    return growth._replace(holders=holders, ceiling=ceiling)


def _by_container(curve: Curve, containers: Sequence[Container], pool: PoolKind, least: int) -> Trend | None:
    """The teeth of a curve, or the leaps of a malloc that was not read, can hide a slow leak. A container cannot."""
    heaviest = max(containers, key=lambda one: item_bytes(one, pool) * one.items_per_second, default=None)
    trend = _counted(heaviest, pool, least) if heaviest else None
    # Its items may have been there before, in another container.
    if trend is None or rise_of(curve) < trend.rise / 2:
        return None
    return trend._replace(rise=round(trend.rate * seconds_of(curve)))


def _counted(container: Container, pool: PoolKind, least: int) -> Trend | None:
    """The growth of a container's items in bytes, if that is steady to the end."""
    each = item_bytes(container, pool)
    trend = trend_of([Point(one.at, one.low * each, one.high * each) for one in container.gained], least)
    return trend if trend.shape == "steady" and not trend.falters else None


def _without_leaps(seen: Trend, counted: Trend | None, curve: Curve) -> Trend:
    """A look may catch one of malloc's leaps too many or too few, so a count that is that close has the true rate."""
    one_leap = leap_of(curve) / seconds_of(curve)
    if counted and abs(counted.rate - seen.rate) <= min(one_leap, _MOST_BY_LEAPS * seen.rate):
        return counted._replace(rise=seen.rise, fastest=max(counted.fastest, seen.rate))
    return seen._replace(slowest=min(seen.slowest, max(seen.rate - one_leap, _MOST_BY_LEAPS * seen.rate)))


def _with_the_proven(growths: Sequence[Growth]) -> list[Growth]:
    """Where one process is shown to leak into a variable, so does another that fills the same one."""
    proven = {_variable(one.holders[0]) for one in growths if one.holders and not one.doubt}
    return [
        one._replace(doubt=None) if one.holders and _variable(one.holders[0]) in proven else one
        for one in growths
    ]


def _suspected(growth: Growth, containers: Sequence[Container]) -> Growth:
    """A process that leaks may take no more for a while, since its items go into what malloc had kept."""
    if growth.trend.shape in ("flat", "levelled"):
        for one in containers:
            trend = _counted(one, "host", LEAST_RISE["host"])
            if trend and trend.rise <= _MOST_KEPT * latest(growth.share.held):
                return _with_holders(Growth(growth.share, "host", trend, doubt=_NOT_YET_TAKEN), [one], "host")
    return growth


def _variable(container: Container) -> tuple[str, str, str | None]:
    return container.name, container.owner, container.file


def _by_peak(peak: Curve, containers: Sequence[Container], pool: PoolKind, least: int) -> Trend | None:
    """Sampling can miss troughs that last only a moment, but the peak is counted and misses nothing.

    Longer batches raise it too, so it stands in only where a container bears it out.
    """
    trend = trend_of(peak, least)
    is_borne_out = any(one.keeps_graphs or is_sized(one, pool, trend.rate) for one in containers)
    return trend if trend.shape == "steady" and is_borne_out else None


def _holders(containers: Sequence[Container], pool: PoolKind, rate: float) -> list[Container]:
    """Every job has lists that grow, such as that of its losses. These are the ones that can hold so much."""
    sized = [one for one in containers if is_sized(one, pool, rate)]
    sized.sort(key=lambda one: -item_bytes(one, pool) * one.items_per_second)
    graphs = [one for one in containers if one.keeps_graphs and one not in sized]
    return [*sized, *graphs] or list(filter(_may_hide_it, containers))


def _may_hide_it(container: Container) -> bool:
    """Native objects may be of any size. Libraries keep many, so only a steady container of the user's is named."""
    is_own = container.file is None or is_users(Frame("", container.file))
    return container.opaque and is_own and trend_of(container.gained, 1).shape == "steady"


def _doubt(growth: Growth, curve: Curve, peak: Curve) -> str | None:
    share, trend = growth.share, growth.trend
    if share.loading and (share.age or 0.0) < _LONGEST_START:
        return f"it was in one call of {share.loading}() all the while, so it may only be loading its data or model"
    # malloc takes memory in fits and starts, for a leak and for a steady job alike. Only a holder tells which.
    if trend.shape == "uneven" or (trend.falters and not growth.holders):
        return _UNEVEN
    if growth.what == "device" and not share.allocator and not growth.holders:
        return _MAY_BE_CACHE
    if growth.what == "host" and not growth.holders and rise_of(share.mapped) < rise_of(curve) / 4:
        return _SET_ASIDE
    if growth.what == "host" and not growth.holders and trend.rise < _MALLOCS_OWN:
        return "no container bears it out, and a process can take that much while it settles"
    sets_records = not peak or peak[-1].high - peak[0].low >= trend.rise / 4
    if sets_records or seconds_of(curve) >= _LONG_LOOK:
        return None
    # It has had more before. That was a buffer like this one, or its start, or a longer batch.
    if not growth.holders:
        teeth = highest(curve) - lowest(curve) - trend.rise
        was_a_tooth = growth.what == "tensors" and latest(peak) - highest(curve) <= teeth / 4
        return None if was_a_tooth else _HAD_MORE
    holder = growth.holders[0]
    past = holder.length / holder.items_per_second
    if past >= min(_LONG_PAST, (share.age or 0.0) / 2):
        return None
    return (
        f"`{holder.name}` was empty about {duration(past)} ago, and the process has had more memory before, so "
        "it may be a buffer that is emptied now and then"
    )


def _copying(pool: Pool, members: Mapping[int, Member]) -> Iterator[Growth]:
    """For each process that has forked: how fast it and its children lose the pages that they shared."""
    measured = {share.pid: share for share in pool.shares if len(share.shared) >= _FEWEST_ROUNDS}
    for pid, share in measured.items():
        forks = [
            one for one in measured.values() if members[one.pid].parent == pid and members[one.pid].forked
        ]
        family = [share, *forks]
        # A worker that exits frees its copies, and one that frees a shared page has not copied it.
        if not forks or any(one.age is None for one in family):
            continue
        rounds = list(zip(*(one.shared for one in family), strict=False))
        still_shared = [
            Point(points[0].at, total := sum(one.low for one in points), total) for points in rounds
        ]
        freed = sum(max(0, -rise_of(one.held)) for one in family)
        rise = still_shared[0].low - still_shared[-1].low - freed
        rate = rise / seconds_of(still_shared)
        rates = [
            (before.low - after.low) / (after.at - before.at) for before, after in pairwise(still_shared)
        ]
        if rise >= LEAST_RISE["copies"] and min(rates) >= _STILL_COPYING * rate:
            trend = Trend("steady", rise, rate, min(rates), max(rates))
            yield Growth(share, "copies", trend, ceiling=latest(still_shared))
