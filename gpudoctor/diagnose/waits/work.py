"""Signs of work in any process, thread or output of a job, whatever the job seems to wait for.

A hung job is not silent: its victims spin, gloo wakes a hundred times a second, and heartbeat threads print
and poll. Work is what goes beyond that.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gpudoctor.diagnose.waits.motion import has_stepped, moves_data, uses_cpu
from gpudoctor.diagnose.waits.thread_wait import wait_of
from gpudoctor.model.evidence import Evidence, Member
from gpudoctor.model.output import Output, OutputLine, OutputSample
from gpudoctor.model.stacks import Activity, Thread
from gpudoctor.model.wording import listing

_SPINNING_WAITS = ("collective-wait", "gpu-sync-wait")
_IDLE_WAKES_A_SECOND = 2


class Work(NamedTuple):
    member: Member
    thread: Thread | None  # None: its threads that Python does not know, or its children that have ended.
    doing: str

    def __str__(self) -> str:
        process = f"{self.member.name or 'process'} (pid {self.member.pid})"
        if self.thread is None or self.thread.main:
            return f"{process} {self.doing}"
        return f"thread {self.thread.name or self.thread.tid} of {process} {self.doing}"


def work_in_window(evidence: Evidence, members: Iterable[Member]) -> Iterator[Work]:
    """What these members did while we watched."""
    in_a_call = _ranks_in_a_call(evidence)
    for member in members:
        for thread, activity, may_spin in _activities(member, in_a_call):
            if thread and has_stepped(thread):
                yield Work(member, thread, "runs steps")
            elif doing := _doing(activity, may_spin):
                yield Work(member, thread, doing)


def work_between(before: Evidence, after: Evidence, seconds: float) -> Iterator[Work]:
    """What the job did from the end of one look to the end of the next."""
    earlier = {(member.host, member.pid): member for member in before.members}
    in_a_call = _ranks_in_a_call(after)
    for member in after.members:
        known = earlier.get((member.host, member.pid))
        if known is None or member.outsider:
            continue
        totals = {thread.tid: thread.activity for thread in known.threads if thread.tid}
        for thread, activity, may_spin in _activities(member, in_a_call):
            then = totals.get(thread.tid or 0) if thread else known.other_threads
            if then and (doing := _doing(_since(then, activity, seconds), may_spin)):
                yield Work(member, thread, doing)


def unmeasured(evidence: Evidence) -> str | None:
    """What we could not measure, and so may be at work."""
    if hosts := evidence.silent_hosts:
        return f"{listing(hosts)} did not answer"
    if pids := [pid for node in evidence.nodes for pid in node.unmeasured]:
        return f"pid {listing(pids)} could not be measured"
    for member in evidence.members:
        activities = filter(None, [member.other_threads, *(thread.activity for thread in member.threads)])
        if not member.outsider and any(map(_may_hide_io, activities)):
            return f"pid {member.pid} runs, and its reads and writes are hidden from us"
    return None


def new_step(before: OutputSample, after: OutputSample) -> OutputLine | None:
    """The latest new line that takes a step counter or a progress bar further than a line like it."""
    seen = {(line.pattern, line.counters) for line in before.lines}
    counted = [line for line in (*before.lines, *after.lines) if line.counters]
    for line in reversed(after.lines):
        if (line.pattern, line.counters) in seen or not line.counters:
            continue
        if any(other.pattern == line.pattern and other.counters != line.counters for other in counted):
            return line
    return None


def new_message(before: OutputSample, after: OutputSample) -> OutputLine | None:
    """The latest line that does more than repeat an earlier one with other numbers, as a heartbeat does."""
    seen = {line.pattern for line in before.lines}
    return next((line for line in reversed(after.lines) if line.pattern not in seen), None)


def step_printed(outputs: Sequence[Output]) -> OutputLine | None:
    """A new step that was printed during the look."""
    steps = (new_step(output.samples[0], output.samples[-1]) for output in outputs if output.samples)
    return next(filter(None, steps), None)


def _ranks_in_a_call(evidence: Evidence) -> set[int]:
    return {track.rank for track in evidence.tracks if any(not call.done for call in track.calls)}


def _activities(member: Member, in_a_call: set[int]) -> Iterator[tuple[Thread | None, Activity, bool]]:
    """Each thread with its activity, and whether its CPU time may be only the spinning of a wait."""
    waits = [wait_of(member, thread) for thread in member.threads]
    spinning = [wait for wait in waits if wait.mechanism in _SPINNING_WAITS]
    # While a rank waits, NCCL's proxy, autograd's thread and MPI's progress thread spin with it.
    process_waits = any(wait.thread.main or not wait.guessed for wait in spinning if _is_python(wait.thread))
    process_waits |= member.role == "rank" and member.rank in in_a_call
    for wait in waits:
        if wait.thread.activity:
            waits_itself = wait.mechanism in _SPINNING_WAITS or not _is_python(wait.thread)
            yield wait.thread, wait.thread.activity, process_waits and waits_itself
    if member.other_threads:
        yield None, member.other_threads, process_waits


def _is_python(thread: Thread) -> bool:
    return thread.main or bool(thread.frames)


def _doing(activity: Activity, may_spin: bool) -> str | None:
    if moves_data(activity):
        return "reads or writes data"
    if uses_cpu(activity) and not may_spin:
        return "uses the CPU"
    return None


def _since(then: Activity, now: Activity, seconds: float) -> Activity:
    return Activity(
        cpu_seconds=now.total_cpu_seconds - then.total_cpu_seconds,
        slices=max(0, now.total_slices - then.total_slices),
        io_bytes=now.total_io_bytes - then.total_io_bytes,
        seconds=seconds,
    )


def _may_hide_io(activity: Activity) -> bool:
    return activity.io_hidden and activity.slices > _IDLE_WAKES_A_SECOND * max(1.0, activity.seconds)
