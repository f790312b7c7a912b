"""Tell a server that has no requests from a job that is hung. Both wait, and nothing in either moves."""

from gpudoctor.causes import wait_codes as codes
from gpudoctor.diagnose.waits.blame import Blame
from gpudoctor.diagnose.waits.frames import is_helper
from gpudoctor.diagnose.waits.thread_wait import Wait, wait_of
from gpudoctor.frameworks.registry.stacks import is_training
from gpudoctor.model.evidence import Evidence, Member

_QUEUE_READS = ("get", "recv")


def may_be_idle_server(evidence: Evidence, blame: Blame) -> bool:
    """Whether the job accepts connections, and waits for nothing but what a request would bring."""
    chains = blame.culprit_chains
    if not chains or blame.shape != "ranks" or any(map(_trains, evidence.members)):
        return False
    if any(chain.has_task for chain in chains):
        return False
    if not any(_accepts_requests(member, alone=len(blame.local_chains) == 1) for member in evidence.members):
        return False
    # A hung training job may serve metrics, so ranks that wait in a collective need the stronger sign.
    if blame.victims:
        return all(_awaits_a_message(chain.first) for chain in chains)
    return all(_awaits_a_message(chain.first) or _is_parked(chain.first) for chain in chains)


def _trains(member: Member) -> bool:
    return any(is_training(thread.frames) for thread in member.threads if member.role == "rank")


def _accepts_requests(member: Member, alone: bool) -> bool:
    if not member.listens or member.outsider:
        return False
    # A process group listens too. Without one, the port may be served by threads that Python does not know.
    if alone and member.role == "rank" and not member.communicates:
        return True
    waits = (wait_of(member, thread) for thread in member.threads if thread.frames and not is_helper(thread))
    return any(wait.idle or _is_accepting(wait) for wait in waits)


def _is_accepting(wait: Wait) -> bool:
    return wait.thread.syscall is not None and wait.thread.syscall.name.startswith("accept")


def _awaits_a_message(wait: Wait) -> bool:
    """Whether it reads from a queue, or from a socket that leads to no other machine."""
    if wait.idle or _is_accepting(wait):
        return True
    if wait.code == codes.NETWORK_IO:
        return wait.thread.resource is None or wait.thread.resource.idle_seconds is None
    if wait.code == codes.LOCK_WAIT:
        return any(frame.function in _QUEUE_READS for frame in wait.thread.frames)
    return wait.code == codes.IPC_WAIT


def _is_parked(wait: Wait) -> bool:
    """Whether it sleeps, or waits for an event, a thread or a child, as a server's main thread may."""
    if wait.code == codes.LOCK_WAIT:
        return wait.in_plumbing
    return wait.code in (codes.SLEEP, codes.CHILD_WAIT)
