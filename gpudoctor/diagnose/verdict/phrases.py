"""Words for who waits, and for what."""

from collections.abc import Sequence

from gpudoctor.causes.catalogue import CATALOGUE
from gpudoctor.causes.waits_local import BUILD_LOCK
from gpudoctor.diagnose.waits.blame import Blame
from gpudoctor.diagnose.waits.from_counters import SyncPoint
from gpudoctor.diagnose.waits.rank_table import named
from gpudoctor.diagnose.waits.thread_wait import Wait
from gpudoctor.model.stacks import Resource
from gpudoctor.model.wording import count, duration, listing, rank_list

_FILE_VERBS = {"open": "opens", "read": "reads", "pread": "reads", "write": "writes", "pwrite": "writes"}


def who(blame: Blame, rank_ids: Sequence[int]) -> str:
    if ranks := named(rank_ids):
        return rank_list(ranks)
    known = (
        blame.rank_table.members.get(rank_id) or blame.rank_table.known_from_ras.get(rank_id)
        for rank_id in rank_ids
    )
    if pids := sorted(one.pid for one in known if one and one.pid):
        return f"pid{'s' if len(pids) > 1 else ''} {listing(pids, 4)}"
    return (
        "the process"
        if len(blame.rank_table.members) == len(rank_ids) == 1
        else count(len(rank_ids), "process", "processes")
    )


def agree(phrase: str, several: bool) -> str:
    """Turn `waits for its DataLoader` into `wait for their DataLoader`."""
    if not several:
        return phrase
    verb, space, rest = phrase.partition(" ")
    verb = {"is": "are", "has": "have", "was": "were"}.get(verb) or verb.removesuffix("s")
    return verb + space + f" {rest} ".replace(" its ", " their ").strip()


def doing(wait: Wait) -> str:
    if wait.idle:
        return "is idle, waiting for work"
    if wait.code == "stopped" and wait.mechanism == "stopped" and wait.member.tracer:
        return f"is held by a debugger, pid {wait.member.tracer}"
    if wait.code == wait.mechanism and (exact := blocked_on(wait)):
        return exact
    if wait.sign is BUILD_LOCK:
        return BUILD_LOCK.doing or ""
    if wait.doing or wait.code:
        return wait.doing or CATALOGUE[wait.code or ""].doing
    return "stands at this line" if wait.frame else "stands still"


def sync_point_phrase(sync_points: list[SyncPoint]) -> str:
    first = sync_points[0]
    if first.kind in ("rendezvous", "teardown"):
        return (
            "waits for the others to join" if first.kind == "rendezvous" else "waits in destroy_process_group"
        )
    phrase = (
        f"waits in {first.op if len({one.op for one in sync_points}) == 1 and first.op else 'a collective'}"
    )
    if len(sync_points) > 1:
        return phrase if first.kind == "exchange" else f"{phrase}, in {len(sync_points):,} groups"
    if first.kind == "exchange" and len(first.awaited) == 1:
        phrase += f" {'to' if first.op == 'send' else 'from'} rank {first.awaited[0]}"
    call, track = first.call, first.track
    if call and track and track.source != "ras" and first.kind == "collective":
        phrase += f" #{call.seq}"
        if first.disputed and call.shape:
            phrase += f" of {call.shape}"
        if track.description and track.description != "undefined":
            phrase += f" ({track.description})"
        elif track.group.isdigit():
            phrase += f" (group {track.group})"
    return f"{phrase} for {duration(call.age)}" if call and call.age else phrase


def subject_of(wait: Wait, waiter: Wait) -> str:
    member = wait.member
    if member is waiter.member:
        return f"thread {wait.thread.name or wait.thread.tid or ''}".strip()
    if member.role in ("dataloader-worker", "compile-worker"):
        return "worker"
    relation = {"file-lock": "holder", "stdout-blocked": "reader", "network-io": "server"}
    script = next((word for word in (member.command or "").split()[1:3] if word.endswith(".py")), "")
    name = script.rpartition("/")[2] if (member.name or "").startswith("python") else ""
    noun = relation.get(waiter.mechanism or "", "process" if member.outsider else "child")
    return f"{noun} {name or member.name or ''}".strip()


def blocked_on(wait: Wait) -> str | None:
    resource, call = wait.thread.resource, wait.thread.syscall
    if not resource or resource.kind == "child" or wait.mechanism in ("stopped", "stdin-wait"):
        return None
    if wait.mechanism == "stdout-blocked":
        return (
            f"is blocked writing to {'a full pipe' if resource.name.startswith('pipe:') else resource.name}"
        )
    if resource.kind == "lock":
        age = (
            f", {duration(resource.idle_seconds)} old" if resource.idle_seconds and not resource.pids else ""
        )
        return f"waits for the lock {resource.name}{age}"
    if resource.kind == "socket":
        silence = f", silent for {duration(resource.idle_seconds)}" if resource.idle_seconds else ""
        return f"waits for {resource.name}{silence}"
    if resource.kind in ("file", "fifo"):
        verb = next(
            (verb for start, verb in _FILE_VERBS.items() if call and call.name.startswith(start)), "waits on"
        )
        return f"{verb} {resource.name}{_whereabouts(resource)}"
    return None


def _whereabouts(resource: Resource) -> str:
    if resource.kind == "fifo":
        return " (a FIFO)"
    return f" ({resource.filesystem} at {resource.mount})" if resource.mount else ""
