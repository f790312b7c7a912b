"""Whether ending a hung job is safe. A queue's consumer and a script that polls for checkpoints stand still too."""

from collections import Counter
from collections.abc import Iterator, Sequence

from gpudoctor.causes import wait_codes as codes
from gpudoctor.causes.catalogue import traits_of
from gpudoctor.diagnose.ranks.blame import Blame
from gpudoctor.diagnose.ranks.from_counters import SyncPoint
from gpudoctor.diagnose.waits.printed import thread_died
from gpudoctor.diagnose.waits.thread_graph import ThreadGraph
from gpudoctor.diagnose.waits.thread_wait import Wait
from gpudoctor.model.evidence import Evidence, Member
from gpudoctor.model.report import Proof

_ALWAYS_BUSY = 99  # Percent.


def find_proof(blame: Blame) -> Proof | None:
    """Return why the job will not go on by itself, or None if it may only be waiting for work."""
    if any(_has_a_timeout(point, blame) for point in blame.sync_points):
        return "collective"
    ends = [chain.last for chain in blame.end_chains]
    if any(end.code == codes.RENDEZVOUS_WAIT or (end.in_a_collective and not end.guessed) for end in ends):
        return "collective"
    if blame.cause == codes.ENGINE_STALLED:
        return "closed"
    starts = [chain.first for chain in blame.end_chains]
    proofs = set(_proofs_at_the_ends(blame.graph, starts))
    if not starts or None in proofs:
        return None
    return "file" if "file" in proofs else "closed"


def _has_a_timeout(point: SyncPoint, blame: Blame) -> bool:
    """Whether the ranks at `point` wait in a collective or a rendezvous, and not just for their own GPUs."""
    if point.track or point.op or point.kind == "rendezvous":
        return True
    waits = [blame.local_chains[rank].first for rank in point.waiters]
    if not (point.awaited and any(wait.member.communicates for wait in waits)):
        return False
    if point.kind == "collective" and not all(wait.guessed for wait in waits):
        return True
    # Their CPUs stand in whichever call came next, so only their GPUs can show the collective.
    return _gpus_spin([wait.member for wait in waits], blame.graph.evidence)


def _gpus_spin(ranks: Sequence[Member], evidence: Evidence) -> bool:
    """Whether each of these ranks has a GPU that is busy and moves no memory, as it is when NCCL waits."""
    spins: dict[tuple[str, int], bool] = {}
    for node in evidence.nodes:
        for sample in node.gpu_samples:
            spinning = (sample.utilisation or 0) >= _ALWAYS_BUSY and not sample.memory_utilisation
            spins[node.host, sample.gpu] = spinning and spins.get((node.host, sample.gpu), True)
    spinning_gpus = Counter(host for (host, _), always in spins.items() if always)
    return (
        all(rank.uses_gpu for rank in ranks) and Counter(rank.host or "" for rank in ranks) <= spinning_gpus
    )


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
