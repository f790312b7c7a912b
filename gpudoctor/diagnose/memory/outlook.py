"""What lies ahead for each pool: how soon each kind of growth will fill it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gpudoctor.diagnose.memory.accounts import account_for
from gpudoctor.diagnose.memory.growth import Growth, bound_doubt, bytes_to_bound, growths_in
from gpudoctor.diagnose.memory.trend import crest_of
from gpudoctor.model.curves import crest_rise_of, highest, latest, leap_of, lowest, rise_of
from gpudoctor.model.evidence import Evidence, Member
from gpudoctor.model.memory import NodeMemory, Pool
from gpudoctor.model.memory_report import PoolUse

_DAY = 86400.0
HORIZON = 7 * _DAY  # Growth that takes longer to fill a pool is not worth a verdict.
_HORIZON_IN_DOUBT = _DAY
_LEAST_UNEVEN = 16 << 20
_MINOR = 0.1  # Of the fastest. A process that grows more slowly beside it is no culprit.


class PoolView(NamedTuple):
    """A pool, with what is known round it."""

    pool: Pool
    use: PoolUse
    memory: NodeMemory
    members: Mapping[int, Member]  # Of its node, by pid.
    growths: list[Growth]


class Outlook(NamedTuple):
    """One kind of growth in one pool."""

    view: PoolView
    growths: list[Growth]  # The fastest first.
    rate: float
    ceiling: int | None
    room: float | None
    fills: Pool  # The one whose limit it meets first. Files in /dev/shm count against the host's too.
    seconds_left: float | None
    seconds_left_range: tuple[float, float] | None
    beside: int = 0  # What the job's other processes took of the room during the look.

    @property
    def doubt(self) -> str | None:
        return self.growths[0].doubt

    @property
    def copies(self) -> bool:
        return self.growths[0].what == "copies"

    @property
    def fits(self) -> bool:
        """Whether it will stop before the pool is full."""
        return self.ceiling is not None and self.room is not None and self.ceiling < self.room

    @property
    def ranks(self) -> list[int]:
        members = (self.view.members[growth.share.pid] for growth in self.growths)
        return sorted({member.rank for member in members if member.rank is not None})

    @property
    def matters(self) -> bool:
        """Whether a verdict may rest on it. Copying does even below the limit: it wastes what it takes."""
        if self.fits:
            return self.copies
        if (trend := self.growths[0].trend).shape == "uneven" and trend.rise < _LEAST_UNEVEN:
            return False
        return (self.seconds_left or 0.0) <= (_HORIZON_IN_DOUBT if self.doubt else HORIZON)

    @property
    def urgency(self) -> tuple[bool, float, float]:
        return bool(self.doubt), math.inf if self.seconds_left is None else self.seconds_left, -self.rate


def view_pools(evidence: Evidence) -> list[PoolView]:
    by_host: dict[str | None, dict[int, Member]] = {}
    for member in evidence.members:
        by_host.setdefault(member.host, {})[member.pid or 0] = member
    views = []
    for node in evidence.nodes:
        members = by_host.get(node.host, {})
        if memory := node.memory:
            for pool in memory.pools:
                growths = growths_in(pool, memory.containers, members)
                views.append(PoolView(pool, account_for(pool, node.host, members), memory, members, growths))
    return views


def outlooks_of(view: PoolView) -> Iterator[Outlook]:
    """A leak, copying, growth in doubt and growth with a bound are told of apart."""
    kinds: dict[object, list[Growth]] = {}
    for growth in sorted(_heeding_bounds(view), key=lambda one: -one.trend.rate):
        if growth.trend.shape != "levelled":
            kind = growth.what == "copies", bool(growth.doubt), growth.ceiling is None
            kinds.setdefault(kind, []).append(growth)
    for growths in kinds.values():
        yield _outlook(view, growths)


def _heeding_bounds(view: PoolView) -> list[Growth]:
    """Growth is in doubt where the program bounds or empties its holder, unless the pool would be full first."""
    bounded = [one for one in view.growths if not one.doubt and bytes_to_bound(one) is not None]
    if not bounded:
        return view.growths
    room = _outlook(view, bounded).room
    if room is not None and room < sum(bytes_to_bound(one) or 0 for one in bounded):
        return view.growths
    return [
        one._replace(doubt=one.doubt or bound_doubt(one)) if bytes_to_bound(one) is not None else one
        for one in view.growths
    ]


def _outlook(view: PoolView, growths: list[Growth]) -> Outlook:
    rate = sum(growth.trend.rate for growth in growths)
    if view.pool.kind == "shm":  # A rank and its worker may both map one file.
        rate = min(rate, max(growths[0].trend.rate, _mean_rate(view.pool)))
    ceilings = [growth.ceiling for growth in growths if growth.ceiling is not None]
    pid = growths[0].share.pid
    hosts = (one for one in view.memory.pools if one.kind == "host" and pid in (s.pid for s in one.shares))
    bounds = [view.pool, *(hosts if view.pool.kind == "shm" else ())]
    rooms = [(room, pool) for pool in bounds if (room := _room(pool, growths, rate)) is not None]
    room, fills = min(rooms, key=lambda pair: pair[0], default=(None, view.pool))
    leading = [growth for growth in growths if growth.trend.rate >= _MINOR * growths[0].trend.rate]
    outlook = Outlook(view, leading, rate, sum(ceilings) if ceilings else None, room, fills, None, None)
    if room is None or outlook.fits:
        return outlook
    trend = growths[0].trend
    slowest, fastest = (
        rate * min(1.0, trend.slowest / trend.rate),
        rate * max(1.0, trend.fastest / trend.rate),
    )
    if fills.kind == "gpu":  # The gaps between tensors may be too small for the next one.
        gaps = sum(latest(one.share.allocator.split) for one in growths if one.share.allocator)
        span = max(0.0, room - gaps) / fastest, room / slowest
        return outlook._replace(seconds_left=room / rate, seconds_left_range=span)
    # The kill comes with the first leap that does not fit, whichever process makes it. Those that do not leak take
    # more too while malloc settles, but ever more seldom: expect as much again, between no more and no end.
    leap, beside = leap_of(fills.used), _taken_beside(fills, growths)
    expected = room - min(beside, room / 2)
    fastest = max(fastest, _mean_rate(fills) if fills.cgroup else 0.0)
    span = max(0.0, expected - leap) / fastest, (room + leap + fills.swap) / slowest
    return outlook._replace(seconds_left=expected / rate, seconds_left_range=span, beside=beside)


def _taken_beside(pool: Pool, growths: Sequence[Growth]) -> int:
    """By how much the crests of the job's other processes rose in the host's pool."""
    if pool.kind != "host":
        return 0
    growing = {growth.share.pid for growth in growths if growth.what in ("host", "gaps")}
    others = (share for share in pool.shares if share.pid not in growing and share.age is not None)
    return max(0, sum(crest_rise_of(share.held) for share in others))


def _mean_rate(pool: Pool) -> float:
    return (pool.used[-1].low - pool.used[0].low) / max(pool.used[-1].at - pool.used[0].at, 0.001)


def _room(pool: Pool, growths: Sequence[Growth], rate: float) -> float | None:
    """How much the growth can add before the crest of a step meets the limit."""
    if pool.limit is None or not pool.used:
        return None
    if pool.kind != "gpu":
        filling = [one for one in growths if one.what == "host" and _gaps_to_fill(one)]
        crest = crest_of(pool.used, rate - sum(one.trend.rate for one in filling))
        return max(0.0, pool.limit - crest) + sum(map(_gaps_to_fill, filling))
    room = float(pool.limit - latest(pool.used))
    for growth in growths:
        if growth.what == "tensors" and (allocator := growth.share.allocator):
            # torch fills its cache before it asks for more. A peak that rises is the crest, exactly.
            crest = latest(allocator.peak) if rise_of(allocator.peak) else highest(allocator.tensors)
            room += latest(allocator.reserved) - crest
    return max(0.0, room)


def _gaps_to_fill(growth: Growth) -> float:
    """A young leak fills what malloc had kept, but for the gap that the next step needs. Later its gaps stay."""
    share = growth.share
    if rise_of(share.held) >= growth.trend.rise / 2:
        return 0.0
    teeth = max(0.0, highest(share.in_use) - lowest(share.in_use) - growth.trend.rise)
    return max(0.0, lowest(share.kept) - teeth)
