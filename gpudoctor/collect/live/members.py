"""Join what py-spy, the counters and the kernel say about one process."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from gpudoctor.diagnose.waits.frames import own_frames
from gpudoctor.diagnose.waits.motion import is_gloo
from gpudoctor.model.evidence import Member
from gpudoctor.model.job import Placement
from gpudoctor.model.process import Process
from gpudoctor.model.stacks import Activity, Thread
from gpudoctor.probes.proc.threads import ENDED, Counters
from gpudoctor.readers.stacks.pyspy_json import CHECKSUM

_LONGEST_COMMAND = 400
_SHORTEST_BUSY_SLICE = 0.0002  # Seconds.
_ROUNDING_SECONDS = 0.02  # A whole process's user and system times are each counted in hundredths.
_CUDA_THREADS = ("cuda-EvtHandlr", "pt_nccl")


def build_member(
    process: Process,
    place: Placement,
    kernel_threads: Sequence[Thread],
    dumps: Sequence[Sequence[Thread]],
    activities: Mapping[int, Activity],
) -> Member:
    """The dumps are oldest first, and their thread ids are ours."""
    by_tid = {thread.tid: thread for thread in kernel_threads}
    for thread in kernel_threads:
        thread.activity = activities.get(thread.tid or 0)
    threads = [_with_history(thread, dumps[:-1]) for thread in dumps[-1]] if dumps else []
    for thread in threads:
        kernel = by_tid.pop(thread.tid if thread.tid in by_tid or not thread.main else process.pid, None)
        changed = thread.earlier_facts.pop(CHECKSUM, None) != thread.facts.pop(CHECKSUM, None)
        if kernel:
            thread.tid, thread.state, thread.wchan = kernel.tid, kernel.state, kernel.wchan
            thread.syscall, thread.activity, thread.active = (
                kernel.syscall,
                kernel.activity,
                kernel.state == "R",
            )
        if thread.activity:
            thread.activity.locals_changed = changed and bool(thread.earlier)
    has_main = any(thread.main for thread in threads)
    threads += (thread for thread in by_tid.values() if _tells_something(thread, has_main))
    listed = {thread.tid for thread in threads}
    others = _sum([one for tid, one in activities.items() if tid not in listed]) if activities else None
    for thread in threads:
        if thread.tid is None and others:
            thread.activity = replace(others)  # It is one of those, and all of their work may be its own.
    return Member(
        role=place.role,
        rank=place.rank,
        pid=process.pid,
        inner_pid=process.inner_pid,
        parent=process.parent,
        name=process.name,
        command=" ".join(process.command)[:_LONGEST_COMMAND] or None,
        state=next((thread.state for thread in kernel_threads if thread.state != "Z"), process.state),
        tracer=process.tracer,
        forked=process.forked,
        uses_gpu=any((thread.name or "").startswith(_CUDA_THREADS) for thread in kernel_threads),
        communicates=process.communicates,
        threads=threads,
        other_threads=others,
    )


def activities(
    before: Mapping[int, Counters], after: Mapping[int, Counters], seconds: float
) -> dict[int, Activity]:
    found = {}
    for tid, now in after.items():
        then = before.get(tid, Counters())
        ran, slices = now.ran - then.ran, now.slices - then.slices
        if tid == ENDED:
            ran = max(0.0, ran - _ROUNDING_SECONDS)
        # On a loaded node a quick poll queues for a CPU as long as real work does, but gives it back at once.
        queued = now.queued - then.queued if ran >= _SHORTEST_BUSY_SLICE * slices else 0.0
        found[tid] = Activity(
            cpu=round(min(1.0, (ran + queued) / seconds), 3),
            cpu_seconds=round(ran, 6),
            slices=slices,
            io_bytes=max(0, now.io_bytes - then.io_bytes),
            total_io_bytes=now.io_bytes,
            total_cpu_seconds=round(now.ran, 3),
            total_slices=now.slices,
            seconds=round(seconds, 3),
            io_hidden=now.io_hidden,
        )
    return found


def _sum(activities: Sequence[Activity]) -> Activity:
    return Activity(
        cpu=max((one.cpu for one in activities), default=0.0),
        cpu_seconds=round(sum(one.cpu_seconds for one in activities), 6),
        slices=sum(one.slices for one in activities),
        io_bytes=sum(one.io_bytes for one in activities),
        total_io_bytes=sum(one.total_io_bytes for one in activities),
        total_cpu_seconds=round(sum(one.total_cpu_seconds for one in activities), 3),
        total_slices=sum(one.total_slices for one in activities),
        seconds=max((one.seconds for one in activities), default=0.0),
        io_hidden=any(one.io_hidden for one in activities),
    )


def _with_history(latest: Thread, earlier: Sequence[Sequence[Thread]]) -> Thread:
    same = [one for dump in earlier for one in dump if _is_same_thread(one, latest)]
    return Thread(
        tid=latest.tid,
        name=latest.name,
        main=latest.main,
        holds_gil=latest.holds_gil,
        frames=list(own_frames(latest.frames)),
        facts=dict(latest.facts),
        # Of a thread that stands still, one earlier copy says so as well as five.
        earlier=[list(frames) for frames in dict.fromkeys(tuple(own_frames(one.frames)) for one in same)],
        earlier_facts=dict(same[0].facts) if same else {},
    )


def _is_same_thread(one: Thread, other: Thread) -> bool:
    if one.main and other.main:
        return True
    if one.tid and other.tid:
        return one.tid == other.tid
    return one.handle is not None and one.handle == other.handle


def _tells_something(thread: Thread, has_main: bool) -> bool:
    """A rank has hundreds of threads that Python does not know; only these bear on a verdict."""
    if thread.main:
        return not has_main
    return is_gloo(thread) or (thread.name or "").startswith("pt_autograd")
