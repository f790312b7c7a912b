"""Whether anything moved while we watched. No single counter tells, so each is read in context."""

from enum import IntEnum
from typing import Final

from gpudoctor.causes.waits_peers import POINT_TO_POINT
from gpudoctor.diagnose.waits.frames import is_training, read_stack
from gpudoctor.diagnose.waits.thread_wait import BUSY_SHARE, Wait
from gpudoctor.model.evidence import Evidence, Member
from gpudoctor.model.stacks import Activity, Thread
from gpudoctor.model.wording import rank_list

STEP_FACTS: Final = ("step", "global_step", "iteration", "batch_idx")
BATCH_FACTS: Final = ("sample", "idx")
_BULK_BYTES = 64 * 1024  # More than a heartbeat or a polled status file moves in a window.
_BULK_SECONDS = 2.0  # Over a longer time, the same rate is asked for.
_WORKING_SHARE = 0.02  # Of one CPU. Telemetry that samples once a second takes less.
_WAKE_SECONDS = 0.0002  # What it costs a thread to wake, see that nothing has changed, and sleep again.
_LOG_LINE_BYTES = 200
_POLL_CPU_SECONDS = 0.0005  # A loop that only checks and sleeps again costs less than this a round.
_STRAY_SLICES = 2  # A signal, or the kernel moving a thread, wakes it this often by chance.
_KNOWN_POLLS = ("file-lock", "collective-wait", "stdin-wait")


class Motion(IntEnum):
    STILL = 0
    STIRRING = 1  # It runs, but so would an endless loop.
    WORKING = 2


def collective_progress(evidence: Evidence) -> str | None:
    """What shows that the ranks are still exchanging data, if anything does."""
    if advanced := {track.rank for track in evidence.tracks if track.advanced}:
        return f"collectives advanced on {rank_list(advanced)}"
    counts: dict[tuple[str, int], dict[str, int]] = {}
    for reply in evidence.ras:
        for communicator in reply.communicators:
            for rank in communicator.ranks:
                if (
                    rank.counts
                    and counts.setdefault((communicator.hash, rank.rank), rank.counts) != rank.counts
                ):
                    return "NCCL's collective counts advanced"
    if evidence.window and any(member.communicates and _gloo_sent(member) for member in evidence.members):
        return "data moved between the ranks"
    return None


def is_gloo(thread: Thread) -> bool:
    return thread.name in ("pt_gloo_runloop", "gloo_tcp_loop")


def motion_of(wait: Wait, window: float | None) -> Motion:
    """Of a thread that does the job's own work."""
    thread, activity = wait.thread, wait.thread.activity
    if activity is None:
        return Motion.STIRRING if _changed_place(thread) else Motion.STILL
    if wait.code == "stopped":
        return Motion.STILL
    if moves_data(activity) or _changed(thread, BATCH_FACTS) or _is_receiving(thread, window):
        return Motion.WORKING
    if wait.operation in POINT_TO_POINT and activity.io_bytes and activity.slices > _STRAY_SLICES:
        return Motion.WORKING  # gloo records no send or receive, but the caller writes each one's header.
    if wait.idle:
        return Motion.WORKING if activity.io_bytes else Motion.STILL
    if wait.mechanism == "gpu-sync-wait" or (wait.mechanism == "collective-wait" and wait.member.uses_gpu):
        return _motion_on_gpu(wait)
    if wait.mechanism == "busy-loop" or _changed_place(thread):
        return Motion.STIRRING
    return (
        Motion.STIRRING
        if wait.mechanism not in _KNOWN_POLLS and _did_more_than_poll(thread, activity)
        else Motion.STILL
    )


def motion_of_bystander(wait: Wait) -> Motion:
    """Of another thread or an outsider. These log and poll all day, so only real work counts."""
    activity = wait.thread.activity
    if activity is None or wait.mechanism in ("stopped", "collective-wait", "gpu-sync-wait"):
        return Motion.STILL
    if moves_data(activity):
        return Motion.WORKING
    return Motion.STIRRING if uses_cpu(activity) or has_stepped(wait.thread) else Motion.STILL


def moves_data(activity: Activity) -> bool:
    """Whether it reads or writes more than logging and polling do."""
    return activity.io_bytes >= _BULK_BYTES * max(1.0, activity.seconds / _BULK_SECONDS)


def uses_cpu(activity: Activity) -> bool:
    """Whether it computes, beyond what its wake-ups alone would cost."""
    if activity.cpu >= BUSY_SHARE:
        return True
    computing = activity.cpu_seconds - activity.slices * _WAKE_SECONDS
    return activity.seconds > 0 and computing >= _WORKING_SHARE * activity.seconds


def has_stepped(thread: Thread) -> bool:
    """Whether a variable that counts its steps, batches or samples has changed."""
    return _changed(thread, STEP_FACTS + BATCH_FACTS)


def is_stepping(wait: Wait) -> bool:
    """Whether a rank that stirs is going round a training loop. Sound only if nobody waits for it."""
    thread = wait.thread
    samples = [*thread.earlier, thread.frames]
    varied = any(sample != thread.frames for sample in samples)
    return _changed(thread, STEP_FACTS) or (varied and any(map(is_training, samples)))


def _motion_on_gpu(wait: Wait) -> Motion:
    """A spinning wait keeps its CPU. A rank that trains wakes its autograd thread at every step."""
    for other in wait.member.threads:
        if (other.name or "").startswith("pt_autograd") and other.activity:
            if other.activity.slices > _STRAY_SLICES and other.activity.cpu < 0.9:
                return Motion.WORKING
    activity = wait.thread.activity
    if activity and (activity.locals_changed or activity.io_bytes):  # A thread that spins writes nothing.
        return Motion.STIRRING
    return Motion.STIRRING if _changed_place(wait.thread) else Motion.STILL


def _did_more_than_poll(thread: Thread, activity: Activity) -> bool:
    # A loop that retries one sample may log each try.
    retrying = "sample" in thread.facts and activity.io_bytes <= _LOG_LINE_BYTES * activity.slices
    if (activity.io_bytes and not retrying) or activity.locals_changed:
        return True
    if not activity.slices:
        return False
    if thread.syscall and thread.syscall.timed:
        return activity.cpu_seconds / activity.slices > _POLL_CPU_SECONDS and activity.slices > 1
    return activity.slices > _STRAY_SLICES  # Only what it waits for wakes a call with no timeout.


def _is_receiving(thread: Thread, window: float | None) -> bool:
    socket = thread.resource
    if not (window and socket and socket.received and socket.idle_seconds is not None):
        return False
    return socket.idle_seconds < window and bool(thread.activity and thread.activity.slices)


def _changed(thread: Thread, facts: tuple[str, ...]) -> bool:
    before, after = thread.earlier_facts, thread.facts
    return bool(before) and any(
        name in before and name in after and before[name] != after[name] for name in facts
    )


def _changed_place(thread: Thread) -> bool:
    if not thread.earlier:
        return False
    here = read_stack(thread.frames).user_frame
    return any(read_stack(sample).user_frame != here for sample in thread.earlier if sample != thread.frames)


def _gloo_sent(member: Member) -> bool:
    return any(thread.activity and thread.activity.io_bytes and is_gloo(thread) for thread in member.threads)
