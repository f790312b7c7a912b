"""Recognise a server that no framework's file describes, and what its requests may be stuck behind."""

from collections.abc import Iterable, Sequence

from gpudoctor.causes import wait_codes as codes
from gpudoctor.diagnose.waits.frames import is_helper, read_stack
from gpudoctor.diagnose.waits.tasks import awaits_tasks, is_worker
from gpudoctor.diagnose.waits.thread_wait import Wait, wait_of
from gpudoctor.model.evidence import Member

_QUEUE_READS = ("get", "recv")
_NEVER_AN_INBOX = (codes.FILE_IO, codes.FILE_LOCK, codes.STDOUT_BLOCKED, codes.STOPPED)


def accepts_requests(member: Member, has_peers: bool = False) -> bool:
    """Whether it has a port open, and a thread that waits for what comes in from outside the job."""
    if member.has_inbox:
        return True
    if not member.listens or member.outsider:
        return False
    waits = [wait for wait in _thread_waits(member) if not (wait.thread.main and is_worker(wait))]
    if any(wait.idle or _is_accepting(wait) for wait in waits):
        return True
    # A process group listens too. Without one, the port may be served by threads that Python does not know.
    if member.communicates or has_peers:
        return False
    return any(wait.thread.main and awaits_a_message(wait) and not awaits_tasks(wait) for wait in waits)


def awaits_a_message(wait: Wait) -> bool:
    """Whether it reads from a queue, or from a socket that leads to no other machine."""
    if wait.idle or _is_accepting(wait):
        return True
    if wait.code == codes.NETWORK_IO:
        return wait.thread.resource is None or wait.thread.resource.idle_seconds is None
    if wait.code == codes.LOCK_WAIT:
        return any(frame.function.rpartition(".")[2] in _QUEUE_READS for frame in wait.thread.frames)
    return wait.code == codes.IPC_WAIT


def is_parked(wait: Wait) -> bool:
    """Whether it sleeps, or waits for an event, a thread or a child, as a server's main thread may."""
    if wait.code == codes.LOCK_WAIT:
        return wait.in_plumbing
    return wait.code in (codes.SLEEP, codes.CHILD_WAIT)


def is_parked_for_good(wait: Wait) -> bool:
    """Whether it is parked, and never woke to look for work."""
    if awaits_a_message(wait) or not is_parked(wait):
        return False
    return wait.activity is not None and not wait.activity.slices


def longest_unanswered(members: Iterable[Member]) -> float | None:
    """For how many seconds some client of the job has waited for a first byte in answer to its request."""
    fronts = (member for member in members if member.unanswered_seconds and accepts_requests(member))
    return max((member.unanswered_seconds or 0.0 for member in fronts), default=None)


def stuck_engines(front: Wait, neighbours: Sequence[Member]) -> list[Wait]:
    """The children and threads of an idle front end that wait, in the user's code, for something other than work.

    A healthy server has threads that wait for all sorts of things, so those count only while a client waits too.
    """
    member = front.member
    if is_worker(front):
        return []
    children = [wait_of(one) for one in neighbours if one.parent == member.pid and one.role == "other"]
    stuck = [wait for wait in children if _is_blocked(wait)]
    if member.unanswered_seconds:
        stuck += (wait for wait in _thread_waits(member) if _is_blocked(wait))
        stuck += (wait for wait in children if is_parked_for_good(wait))
    return [wait for wait in stuck if read_stack(wait.thread.frames).user_frame]


def _thread_waits(member: Member) -> list[Wait]:
    return [wait_of(member, thread) for thread in member.threads if thread.frames and not is_helper(thread)]


def _is_accepting(wait: Wait) -> bool:
    return wait.thread.syscall is not None and wait.thread.syscall.name.startswith("accept")


def _is_blocked(wait: Wait) -> bool:
    """Whether it was seen in a wait that is no usual way to wait for work."""
    if wait.guessed or awaits_a_message(wait) or is_parked(wait):
        return False
    return wait.mechanism in (*_NEVER_AN_INBOX, codes.LOCK_WAIT, codes.NETWORK_IO)
