"""Join short looks at a job's memory into one long one."""

from collections.abc import Callable

from msgspec.structs import replace

from gpudoctor.model.curves import Curve, seconds_of, thinned
from gpudoctor.model.evidence import Evidence, Node
from gpudoctor.model.memory import Allocator, NodeMemory, Pool, Share

_MOST_POINTS = 160
_SHORTEST_PAST, _LONGEST_PAST = 8.0, 6 * 3600.0

_Join = Callable[[Curve, Curve], Curve]


def extended(history: Evidence | None, look: Evidence, watched_seconds: float) -> Evidence:
    """The look, with curves that reach back over the latter half of the watch. That leaves out the job's start."""
    if history is None or history.job_id != look.job_id:
        return look
    past = min(_LONGEST_PAST, max(_SHORTEST_PAST, watched_seconds / 2))

    def join(earlier: Curve, later: Curve) -> Curve:
        if not later:
            return []
        curve = [point for point in earlier if later[-1].at - past <= point.at < later[0].at] + later
        return curve if len(curve) <= _MOST_POINTS else [*thinned(curve[:-1], _MOST_POINTS // 2), curve[-1]]

    before = {node.host: node.memory for node in history.nodes}
    nodes = [_node(before.get(node.host), node, join) for node in look.nodes]
    curves = (pool.used for node in nodes if node.memory for pool in node.memory.pools)
    return replace(
        look, nodes=nodes, window=round(max(map(seconds_of, curves), default=0.0), 3) or look.window
    )


def _node(before: NodeMemory | None, node: Node, join: _Join) -> Node:
    if not (before and node.memory):
        return node
    earlier = {(pool.kind, pool.gpu, pool.cgroup): pool for pool in before.pools}
    pools = [_pool(earlier.get((one.kind, one.gpu, one.cgroup)), one, join) for one in node.memory.pools]
    # Only some looks search the heaps, and what they found stands until the next that does.
    found = node.memory if node.memory.searched else before
    return replace(node, memory=replace(found, pools=pools))


def _pool(before: Pool | None, pool: Pool, join: _Join) -> Pool:
    if before is None:
        return pool
    earlier = {share.pid: share for share in before.shares}
    shares = [_share(earlier.get(share.pid), share, join) for share in pool.shares]
    return replace(pool, used=join(before.used, pool.used), shares=shares)


def _share(before: Share | None, share: Share, join: _Join) -> Share:
    if before is None:
        return share
    return replace(
        share,
        held=join(before.held, share.held),
        peak=join(before.peak, share.peak),
        mapped=join(before.mapped, share.mapped),
        shared=share.shared or before.shared,
        # Only some looks read malloc, and one of them must not overrule the longer curves.
        in_use=[],
        kept=[],
        allocator=_allocator(before.allocator, share.allocator, join),
    )


def _allocator(before: Allocator | None, now: Allocator | None, join: _Join) -> Allocator | None:
    if not (before and now):
        return now
    return replace(
        now,
        tensors=join(before.tensors, now.tensors),
        peak=join(before.peak, now.peak),
        reserved=join(before.reserved, now.reserved),
    )
