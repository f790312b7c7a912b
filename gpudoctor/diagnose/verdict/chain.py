"""Lay the waits out as links, from the victims to the end."""

from collections import defaultdict
from collections.abc import Sequence

from gpudoctor.causes.catalogue import CATALOGUE
from gpudoctor.diagnose.verdict.phrases import agree, blocked_on, doing, subject_of, sync_point_phrase, who
from gpudoctor.diagnose.waits.blame import Blame
from gpudoctor.diagnose.waits.frames import bare_name
from gpudoctor.diagnose.waits.from_counters import SyncPoint
from gpudoctor.diagnose.waits.local_chain import LocalChain
from gpudoctor.diagnose.waits.rank_table import named
from gpudoctor.diagnose.waits.thread_wait import Wait
from gpudoctor.model.failures import Death
from gpudoctor.model.report import Link
from gpudoctor.model.stacks import Frame
from gpudoctor.model.wording import rank_list

_MOST_SYNC_POINTS = 4
_MOST_LOCAL_CHAINS = 3
_SYNC_POINT_CODES = {"rendezvous": "rendezvous-wait", "teardown": "shutdown-wait"}


def build_chain(blame: Blame, silent_hosts: Sequence[str]) -> list[Link]:
    chain = _sync_point_links(blame)
    if blame.shape == "ring" and blame.cause == "collective-mismatch":
        for position, link in enumerate(chain):
            ours = set(link.ranks)
            awaited = {
                rank_id
                for one in blame.sync_points
                if ours.intersection(one.waiters)
                for rank_id in one.awaited
            }
            link.waits_for = [n for n, other in enumerate(chain) if awaited.intersection(other.ranks)] or [
                position
            ]
        return chain
    if locked_out := blame.locked_out:
        link = _end_links(blame, locked_out)[0]
        link.victim, link.source, link.depth = True, None, chain[-1].depth + 1 if chain else 0
        chain.append(link)
    depth = chain[-1].depth + 1 if chain else 0
    ends = blame.culprits or ([] if chain else list(blame.local_chains)[:1] if blame.cause else [])
    heads = []
    for rank_ids in _alike(blame, ends)[:_MOST_LOCAL_CHAINS]:
        heads.append(len(chain))
        links = _end_links(blame, rank_ids)
        for offset, link in enumerate(links):
            link.depth = depth + offset
            link.waits_for = [len(chain) + offset + 1] if offset + 1 < len(links) else []
        chain += links
    if blame.shape == "unseen":
        heads.append(len(chain))
        chain.append(_unseen_link(blame, silent_hosts, depth))
    for link in chain:
        if link.victim:
            deeper = [n for n, other in enumerate(chain) if other.victim and other.depth == link.depth + 1]
            link.waits_for = deeper or heads
    return chain


def death_chain(death: Death, victims: Sequence[int], fate: str) -> list[Link]:
    process = f"pid {death.pid}" if death.pid else death.host or "the job"
    subject = rank_list(death.ranks) if death.ranks else process
    link = Link(
        ranks=death.ranks, pid=death.pid, host=death.host, code=death.code, who=subject, doing=death.doing
    )
    _place(link, death.frame)
    if not victims:
        return [link]
    link.depth = 1
    return [Link(ranks=list(victims), who=rank_list(victims), doing=fate, victim=True, waits_for=[1]), link]


def _sync_point_links(blame: Blame) -> list[Link]:
    """One link for all the groups that are the same distance from the end and in the same call."""
    merged: dict[tuple[object, ...], list[SyncPoint]] = defaultdict(list)
    for sync_point in blame.sync_points:
        apart = blame.shape == "ring" and len(blame.sync_points) <= _MOST_SYNC_POINTS
        merged[blame.depths[sync_point], sync_point.kind, sync_point.op, apart and id(sync_point)].append(
            sync_point
        )
    groups = list(merged.values())
    if len(groups) > _MOST_SYNC_POINTS:
        farthest = [sync_point for group in groups[: 1 - _MOST_SYNC_POINTS] for sync_point in group]
        groups = [farthest, *groups[1 - _MOST_SYNC_POINTS :]]
    levels = sorted({blame.depths[group[0]] for group in groups}, reverse=True)
    links = (_sync_point_link(blame, group, levels.index(blame.depths[group[0]])) for group in groups)
    return [link for link in links if link]


def _sync_point_link(blame: Blame, sync_points: list[SyncPoint], depth: int) -> Link | None:
    first = sync_points[0]
    waiters = {rank_id for sync_point in sync_points for rank_id in sync_point.waiters}
    rank_ids = sorted(waiters if blame.cause == "collective-mismatch" else waiters.difference(blame.culprits))
    if not rank_ids:
        return None
    guilty = waiters <= set(blame.culprits)
    link = Link(
        ranks=named(rank_ids),
        code=blame.cause if guilty else _SYNC_POINT_CODES.get(first.kind, "collective-wait"),
        who=who(blame, rank_ids),
        doing=agree(sync_point_phrase(sync_points), len(rank_ids) > 1),
        victim=bool(blame.culprits or blame.shape == "unseen") and not guilty,
        depth=depth,
    )
    local_chain = next(
        (blame.local_chains[rank_id] for rank_id in rank_ids if rank_id in blame.local_chains), None
    )
    _place(link, (local_chain and local_chain.last.frame) or (first.call.frame if first.call else None))
    if local_chain and len(rank_ids) == 1:
        link.pid, link.host = local_chain.last.member.pid, local_chain.last.member.host
    link.source = local_chain.last.thread.source if local_chain and not link.victim else None
    return link


def _alike(blame: Blame, rank_ids: Sequence[int]) -> list[list[int]]:
    groups: dict[object, list[int]] = defaultdict(list)
    for rank_id in rank_ids:
        local_chain = blame.local_chains.get(rank_id)
        groups[local_chain and (local_chain.code, local_chain.last.code, local_chain.last.frame)].append(
            rank_id
        )
    return sorted(groups.values(), key=len, reverse=True)


def _end_links(blame: Blame, rank_ids: list[int]) -> list[Link]:
    local_chain = blame.local_chains.get(rank_ids[0])
    if local_chain is None:
        remote = blame.rank_table.known_from_ras.get(rank_ids[0])
        link = Link(
            ranks=named(rank_ids), who=who(blame, rank_ids), doing=agree("has not arrived", len(rank_ids) > 1)
        )
        if remote:
            link.pid, link.host = remote.pid, remote.address
            link.doing = (
                link.doing if remote.responsive else agree("is not answering NCCL", len(rank_ids) > 1)
            )
        return [link]
    links = [
        link
        for number, wait in enumerate(local_chain.waits)
        for link in _wait_links(local_chain, wait, number)
    ]
    links[0].ranks, links[0].who = named(rank_ids), who(blame, rank_ids)
    links[0].doing = agree(links[0].doing, len(rank_ids) > 1)
    if local_chain.holder:
        holder = blame.rank_table.id_of(local_chain.holder)
        subject = who(blame, [holder]) if holder is not None else "another rank"
        links.append(
            Link(who=subject, doing="holds it", pid=local_chain.holder.pid, host=local_chain.holder.host)
        )
    return links


def _wait_links(local_chain: LocalChain, wait: Wait, number: int) -> list[Link]:
    member, resource = wait.member, wait.thread.resource
    link = Link(
        ranks=[] if member.outsider or member.rank is None else [member.rank],
        pid=member.pid,
        host=member.host,
        code=wait.code,
        who=subject_of(wait, local_chain.waits[number - 1]) if number else "",
        doing=doing(wait),
    )
    _place(link, wait.frame)
    last = wait is local_chain.last or (
        local_chain.waits[number + 1].frame is None and wait.frame is not None
    )
    link.source = wait.thread.source if last or wait.code == "lock-wait" else None
    exact = blocked_on(wait)
    if wait.code == wait.mechanism or not (
        exact or (wait is local_chain.last and wait.mechanism and not wait.guessed)
    ):
        link.resource = resource.name if resource else None
        return [link]
    # A phase: say what it is blocked on underneath.
    beneath = Link(pid=member.pid, host=member.host, code=wait.mechanism, who="it", doing=exact or "")
    beneath.doing = exact or (wait.sign and wait.sign.doing) or CATALOGUE[wait.mechanism or ""].doing
    beneath.resource = resource.name if resource else None
    beneath.file, beneath.line, beneath.function = link.file, link.line, link.function
    beneath.source, link.source = link.source, None
    return [link, beneath]


def _unseen_link(blame: Blame, silent: Sequence[str], depth: int) -> Link:
    ranks = blame.rank_table.unseen()
    host = silent[0] if len(silent) == 1 else None
    return Link(ranks=ranks, host=host, who=rank_list(ranks), doing="could not be seen", depth=depth)


def _place(link: Link, frame: Frame | None) -> None:
    if frame:
        link.file, link.line, link.function = frame.file, frame.line, bare_name(frame)
