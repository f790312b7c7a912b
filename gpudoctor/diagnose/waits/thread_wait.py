"""What one thread is waiting for, from its frames, its system call and what that call points at."""

import re

from msgspec import Struct

from gpudoctor.causes.entry import FrameSign
from gpudoctor.causes.waits import CAUSES
from gpudoctor.causes.waits_peers import BACKWARD
from gpudoctor.diagnose.waits.frames import StackReading, read_stack
from gpudoctor.model.evidence import Member
from gpudoctor.model.stacks import Frame, Thread

BUSY_SHARE = 0.25
_BY_SYSCALL = {name: cause.code for cause in CAUSES for name in cause.syscalls.split()}
_BY_SOURCE = [(re.compile(cause.source), cause.code) for cause in CAUSES if cause.source]
_BY_RESOURCE = {
    "file": "file-io",
    "fifo": "file-io",
    "lock": "file-lock",
    "pipe": "ipc-wait",
    "unix-socket": "ipc-wait",
    "socket": "network-io",
    "terminal": "stdin-wait",
    "child": "child-wait",
}
_WRITES = ("write", "writev")
_POLLS = ("poll", "ppoll", "select", "pselect6")
# A FUSE waiter shows state S, so the state alone does not tell.
_STORAGE_WCHAN = re.compile(
    r"request_wait_answer|fuse_|nfs|rpc_wait|ptlrpc|ceph_|folio_wait|wait_on_page|io_sched"
)
_WORK_WAIT = re.compile(r"\.wait\(\)")


class Wait(Struct, kw_only=True):
    member: Member
    thread: Thread
    code: str | None  # The phase if there is one, else the mechanism. None: the stack does not say.
    mechanism: str | None
    sign: FrameSign | None = None  # Of the mechanism, where a frame showed it.
    phase: FrameSign | None = None
    doing: str | None = None
    frame: Frame | None = None  # The user's line, or failing that the innermost.
    operation: str | None = None
    idle: bool = False
    guessed: bool = False  # The mechanism is the likeliest reading rather than something seen.


def main_thread(member: Member) -> Thread:
    for thread in member.threads:
        if thread.main:
            return thread
    return member.threads[0] if member.threads else Thread(main=True)


def is_stopped(member: Member) -> bool:
    return member.state in ("T", "t")


def wait_of(member: Member, thread: Thread | None = None) -> Wait:
    thread = thread or main_thread(member)
    reading = read_stack(thread.frames)
    frame = reading.user_frame or next((frame for frame in thread.frames if not frame.native), None)
    if is_stopped(member):
        return Wait(member=member, thread=thread, code="stopped", mechanism="stopped", frame=frame)
    seen = _mechanism(member, thread, reading)
    mechanism = seen or _guess(member, thread, reading)
    sign = reading.mechanism.sign if reading.mechanism and reading.mechanism.cause.code == mechanism else None
    phase = None if mechanism == "stdin-wait" else reading.phase
    polling_worker = member.role == "dataloader-worker" and not thread.frames and mechanism == "ipc-wait"
    return Wait(
        member=member,
        thread=thread,
        code=phase.cause.code if phase else mechanism,
        mechanism=mechanism,
        sign=sign,
        phase=phase.sign if phase else None,
        doing=phase.sign.doing if phase else sign.doing if sign else None,
        frame=frame,
        operation=reading.operation,
        idle=(reading.idle and mechanism != "network-io") or polling_worker,
        guessed=seen is None,
    )


def _mechanism(member: Member, thread: Thread, reading: StackReading) -> str | None:
    framed = reading.mechanism
    if thread.activity and thread.activity.cpu >= BUSY_SHARE:
        return _while_running(member, thread, reading)
    if framed and not framed.sign.generic:
        return framed.cause.code
    blocked = _by_kernel(thread)
    if blocked == "network-io" and _by_source(thread, reading) == "rendezvous-wait":
        return "rendezvous-wait"  # A key in the store is for another rank to set.
    if blocked == "lock-wait" and not framed and _in_collective(member, thread):
        return "collective-wait"
    if blocked == "lock-wait" and member.communicates and not thread.frames:
        return None
    if framed and (blocked is None or framed.cause.code in ("lock-wait", "ipc-wait")):
        return framed.cause.code
    return blocked or _by_source(thread, reading)


def _while_running(member: Member, thread: Thread, reading: StackReading) -> str | None:
    """CUDA, NCCL and MPI wait by spinning, so a running thread may well be waiting."""
    if thread.holds_gil or any(sample[:1] != thread.frames[:1] for sample in thread.earlier):
        return "busy-loop"
    framed = reading.mechanism
    if framed and framed.cause.code in ("collective-wait", "gpu-sync-wait"):
        if member.uses_gpu or framed.sign is not BACKWARD:
            return framed.cause.code
    if not member.uses_gpu:
        return "busy-loop"
    return "gpu-sync-wait" if _by_source(thread, reading) == "gpu-sync-wait" else None


def _by_kernel(thread: Thread) -> str | None:
    call, resource = thread.syscall, thread.resource
    if thread.wchan and _STORAGE_WCHAN.search(thread.wchan):
        return "file-io"
    if call is None:
        return None
    if call.fd in (1, 2) and call.name in _WRITES and not (resource and resource.kind == "file"):
        return "stdout-blocked"
    if resource and resource.kind == "terminal" and call.name in _WRITES:
        return "stdout-blocked"
    if call.fd == 0 and not (resource and resource.kind == "file"):
        return "stdin-wait"
    if resource:
        return _BY_RESOURCE[resource.kind]
    return _BY_SYSCALL.get(call.name) or ("file-io" if thread.state == "D" else None)


def _by_source(thread: Thread, reading: StackReading) -> str | None:
    if not (reading.user_on_top and thread.source):
        return None
    return next((code for pattern, code in _BY_SOURCE if pattern.search(thread.source)), None)


def _in_collective(member: Member, thread: Thread) -> bool:
    """`work.wait()` is a call into C, so it looks like any lock."""
    if not (thread.main and member.communicates):
        return False
    if thread.source and _WORK_WAIT.search(thread.source):
        return True
    # gloo's threads wait with a timeout inside a collective, and without one when idle.
    return any(
        other.name == "pt_gloo_runloop" and other.syscall and other.syscall.timed for other in member.threads
    )


def _guess(member: Member, thread: Thread, reading: StackReading) -> str | None:
    call = thread.syscall
    if thread.activity:
        if thread.activity.cpu >= BUSY_SHARE:
            return "gpu-sync-wait"
        if call and call.name == "futex":
            return "collective-wait"
        if call and call.name in _POLLS:
            return "ipc-wait"
        return None
    # In a dump, only C code runs without the GIL, and in a GPU job that is mostly CUDA waiting.
    if thread.active and thread.holds_gil:
        return "busy-loop"
    return "gpu-sync-wait" if thread.active and thread.frames and not reading.phase else None
