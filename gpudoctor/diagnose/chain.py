"""Lay the waits out as links, from the victims to the end."""

from collections import defaultdict
from collections.abc import Sequence

from gpudoctor.causes.catalogue import CATALOGUE
from gpudoctor.diagnose.blame import Blame
from gpudoctor.diagnose.frames import bare_name
from gpudoctor.diagnose.meetings import Meeting
from gpudoctor.diagnose.phrases import agree, blocked_on, doing, meeting_phrase, subject_of, who
from gpudoctor.diagnose.roster import named
from gpudoctor.diagnose.trails import Trail
from gpudoctor.diagnose.waits import Wait
from gpudoctor.model.autopsy import Death
from gpudoctor.model.report import Link
from gpudoctor.model.stacks import Frame
from gpudoctor.model.wording import rank_list

_MOST_MEETINGS = 4
_MOST_TRAILS = 3
_MEETING_CODES = {"rendezvous": "rendezvous-wait", "teardown": "shutdown-wait"}


def build_chain(blame: Blame, silent_hosts: Sequence[str]) -> list[Link]:
    chain = _meeting_links(blame)
    if blame.shape == "ring" and blame.cause == "collective-mismatch":
        for position, link in enumerate(chain):
            ours = set(link.ranks)
            awaited = {
                actor for one in blame.meetings if ours.intersection(one.waiters) for actor in one.awaited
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
    ends = blame.culprits or ([] if chain else list(blame.trails)[:1] if blame.cause else [])
    heads = []
    for actors in _alike(blame, ends)[:_MOST_TRAILS]:
        heads.append(len(chain))
        links = _end_links(blame, actors)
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


def _meeting_links(blame: Blame) -> list[Link]:
    """One link for all the groups that are the same distance from the end and in the same call."""
    merged: dict[tuple[object, ...], list[Meeting]] = defaultdict(list)
    for meeting in blame.meetings:
        apart = blame.shape == "ring" and len(blame.meetings) <= _MOST_MEETINGS
        merged[blame.depths[meeting], meeting.kind, meeting.op, apart and id(meeting)].append(meeting)
    groups = list(merged.values())
    if len(groups) > _MOST_MEETINGS:
        farthest = [meeting for group in groups[: 1 - _MOST_MEETINGS] for meeting in group]
        groups = [farthest, *groups[1 - _MOST_MEETINGS :]]
    levels = sorted({blame.depths[group[0]] for group in groups}, reverse=True)
    links = (_meeting_link(blame, group, levels.index(blame.depths[group[0]])) for group in groups)
    return [link for link in links if link]


def _meeting_link(blame: Blame, meetings: list[Meeting], depth: int) -> Link | None:
    first = meetings[0]
    waiters = {actor for meeting in meetings for actor in meeting.waiters}
    actors = sorted(waiters if blame.cause == "collective-mismatch" else waiters.difference(blame.culprits))
    if not actors:
        return None
    guilty = waiters <= set(blame.culprits)
    link = Link(
        ranks=named(actors),
        code=blame.cause if guilty else _MEETING_CODES.get(first.kind, "collective-wait"),
        who=who(blame, actors),
        doing=agree(meeting_phrase(meetings), len(actors) > 1),
        victim=bool(blame.culprits or blame.shape == "unseen") and not guilty,
        depth=depth,
    )
    trail = next((blame.trails[actor] for actor in actors if actor in blame.trails), None)
    _place(link, (trail and trail.last.frame) or (first.call.frame if first.call else None))
    if trail and len(actors) == 1:
        link.pid, link.host = trail.last.member.pid, trail.last.member.host
    link.source = trail.last.thread.source if trail and not link.victim else None
    return link


def _alike(blame: Blame, actors: Sequence[int]) -> list[list[int]]:
    groups: dict[object, list[int]] = defaultdict(list)
    for actor in actors:
        trail = blame.trails.get(actor)
        groups[trail and (trail.code, trail.last.code, trail.last.frame)].append(actor)
    return sorted(groups.values(), key=len, reverse=True)


def _end_links(blame: Blame, actors: list[int]) -> list[Link]:
    trail = blame.trails.get(actors[0])
    if trail is None:
        remote = blame.roster.hearsay.get(actors[0])
        link = Link(
            ranks=named(actors), who=who(blame, actors), doing=agree("has not arrived", len(actors) > 1)
        )
        if remote:
            link.pid, link.host = remote.pid, remote.address
            link.doing = link.doing if remote.responsive else agree("is not answering NCCL", len(actors) > 1)
        return [link]
    links = [link for number, wait in enumerate(trail.waits) for link in _wait_links(trail, wait, number)]
    links[0].ranks, links[0].who = named(actors), who(blame, actors)
    links[0].doing = agree(links[0].doing, len(actors) > 1)
    if trail.holder:
        holder = blame.roster.actor_of(trail.holder)
        subject = who(blame, [holder]) if holder is not None else "another rank"
        links.append(Link(who=subject, doing="holds it", pid=trail.holder.pid, host=trail.holder.host))
    return links


def _wait_links(trail: Trail, wait: Wait, number: int) -> list[Link]:
    member, resource = wait.member, wait.thread.resource
    link = Link(
        ranks=[] if member.outsider or member.rank is None else [member.rank],
        pid=member.pid,
        host=member.host,
        code=wait.code,
        who=subject_of(wait, trail.waits[number - 1]) if number else "",
        doing=doing(wait),
    )
    _place(link, wait.frame)
    last = wait is trail.last or (trail.waits[number + 1].frame is None and wait.frame is not None)
    link.source = wait.thread.source if last or wait.code == "lock-wait" else None
    exact = blocked_on(wait)
    if wait.code == wait.mechanism or not (
        exact or (wait is trail.last and wait.mechanism and not wait.guessed)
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
    ranks = blame.roster.unseen()
    host = silent[0] if len(silent) == 1 else None
    return Link(ranks=ranks, host=host, who=rank_list(ranks), doing="could not be seen", depth=depth)


def _place(link: Link, frame: Frame | None) -> None:
    if frame:
        link.file, link.line, link.function = frame.file, frame.line, bare_name(frame)
