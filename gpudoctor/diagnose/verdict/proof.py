"""Whether ending a hung job is safe. A queue's consumer and a script that polls for checkpoints stand still too."""

from collections.abc import Iterator, Sequence

from gpudoctor.causes import wait_codes as codes
from gpudoctor.causes.catalogue import traits_of
from gpudoctor.diagnose.ranks.blame import Blame
from gpudoctor.diagnose.ranks.from_counters import SyncPoint
from gpudoctor.diagnose.waits.printed import thread_died
from gpudoctor.diagnose.waits.thread_graph import ThreadGraph
from gpudoctor.diagnose.waits.thread_wait import Wait
from gpudoctor.model.report import Proof


def find_proof(blame: Blame) -> Proof | None:
    """Return why the job will not go on by itself, or None if it may only be waiting for work."""
    if any(_has_a_timeout(point, blame) for point in blame.sync_points):
        return "collective"
    ends = [chain.last for chain in blame.end_chains]
    if any(end.code == codes.RENDEZVOUS_WAIT or _is_seen_in_a_collective(end) for end in ends):
        return "collective"
    if blame.cause == codes.ENGINE_STALLED:
        return "closed"
    starts = [chain.first for chain in blame.end_chains]
    proofs = set(_proofs_at_the_ends(blame.graph, starts))
    if not starts or None in proofs:
        return None
    return "file" if "file" in proofs else "closed"


def _has_a_timeout(point: SyncPoint, blame: Blame) -> bool:
    """Whether a recorder or a stack shows the ranks at `point` in a collective or a rendezvous.

    A busy GPU shows neither. It may run the job's own kernels, or a call that bypasses torch and has no timeout.
    """
    if point.track or point.op or point.kind == "rendezvous":
        return True
    waits = (blame.local_chains[rank].first for rank in point.waiters)
    return bool(point.awaited) and any(
        wait.member.communicates and _is_seen_in_a_collective(wait) for wait in waits
    )


def _is_seen_in_a_collective(wait: Wait) -> bool:
    return wait.in_a_collective and not wait.guessed


def _proofs_at_the_ends(graph: ThreadGraph, starts: Sequence[Wait]) -> Iterator[Proof | None]:
    """Follow every branch of the waits, and judge each end. A cycle has no end, and so is closed."""
    producer_died = thread_died(graph.evidence.output)
    queue, seen = list(starts), set(starts)
    for wait in queue:
        onward = _worth_following(wait, graph.awaited_by(wait), producer_died)
        if wait.member.outsider:
            yield None  # Nothing says what a process outside the job will do next.
        elif _never_ends(wait):
            yield "closed"
        elif not onward:
            yield _proof_at(wait)
        else:
            queue += (one for one in onward if one not in seen)
            seen.update(onward)


def _worth_following(wait: Wait, onward: Sequence[Wait], producer_died: bool) -> Sequence[Wait]:
    """Drop the side threads that sleep or serve a port, where something else explains `wait`."""
    is_plain_lock = wait.mechanism == codes.LOCK_WAIT and not wait.in_plumbing
    has_stuck_task = any(one.mechanism == codes.FILE_IO or (one.is_worker and not one.idle) for one in onward)
    if not (is_plain_lock or has_stuck_task or producer_died):
        return onward
    return [one for one in onward if one.member is not wait.member or not _is_in_the_background(one)]


def _is_in_the_background(wait: Wait) -> bool:
    if wait.idle:
        return True
    return not wait.is_worker and (wait.mechanism == codes.SLEEP or wait.has_timer)


def _never_ends(wait: Wait) -> bool:
    """Whether `wait` is a stop, a full pipe, a debugger's prompt or a teardown. Plain stdin may bring work."""
    if wait.mechanism == codes.STDIN_WAIT:
        return wait.sign is not None or "input(" in (wait.thread.source or "")
    return traits_of(wait.mechanism).lasting or wait.shows("teardown")


def _proof_at(end: Wait) -> Proof | None:
    resource = end.thread.resource
    if end.idle:
        return None if _takes_requests(end) else "closed"
    if end.guessed or end.waits_for in (None, "unknown", "server", "gpu", "peers"):
        return None
    if end.mechanism == codes.FILE_IO:
        return "file"
    if end.phase or end.awaits_tasks:
        return "closed"  # Its workers have dropped the task.
    if end.mechanism == codes.LOCK_WAIT:
        return None if end.has_timer else "closed"
    if resource is None:
        return None
    if resource.kind == "lock":  # One that is neither held here nor stale may be held on another node.
        return "closed" if resource.pids or resource.idle_seconds is not None else None
    return "closed" if resource.kind == "pipe" and not end.has_timer else None


def _takes_requests(idle: Wait) -> bool:
    """Whether an idle thread is an event loop or a server. An idle worker moves only when the job asks."""
    if idle.is_worker or idle.member.role == "dataloader-worker":
        return False
    call = idle.thread.syscall
    return idle.member.listens or call is None or call.name.startswith("epoll")
