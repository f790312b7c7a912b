"""Signs of work in any process, thread or output of a job, whatever the job seems to wait for.

A hung job is not silent: its victims spin, gloo wakes a hundred times a second, and heartbeat threads print
and poll. Work is what goes beyond that.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gpudoctor.diagnose.waits.activity import Activity, activity_of
from gpudoctor.diagnose.waits.motion import has_stepped
from gpudoctor.diagnose.waits.thread_wait import Wait, wait_of
from gpudoctor.model.evidence import Evidence, Member
from gpudoctor.model.output import Output, OutputLine, OutputSample
from gpudoctor.model.stacks import CounterSample, Thread
from gpudoctor.model.wording import listing

_IDLE_WAKES_A_SECOND = 2


class _Worker(NamedTuple):
    """A thread, or with None all those that are not listed."""

    thread: Thread | None
    counters: list[CounterSample]
    may_spin: bool  # Its CPU time may be only the spinning of a wait.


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
        for worker in _workers(member, in_a_call):
            if worker.thread and has_stepped(worker.thread):
                yield Work(member, worker.thread, "runs steps")
            elif doing := _doing(worker, worker.counters):
                yield Work(member, worker.thread, doing)


def work_between(before: Evidence, after: Evidence) -> Iterator[Work]:
    """What the job did from the end of one look to the end of the next."""
    earlier = {(member.host, member.pid): member for member in before.members}
    in_a_call = _ranks_in_a_call(after)
    for member in after.members:
        known = earlier.get((member.host, member.pid))
        if known is None or member.outsider:
            continue
        counters = {thread.tid: thread.counters for thread in known.threads if thread.tid}
        for worker in _workers(member, in_a_call):
            then = counters.get(worker.thread.tid or 0, []) if worker.thread else known.other_threads
            if doing := _doing(worker, then[-1:] + worker.counters[-1:], with_io=not known.signalled):
                yield Work(member, worker.thread, doing)


def unmeasured(evidence: Evidence) -> str | None:
    """What we could not measure, and so may be at work."""
    if hosts := evidence.silent_hosts:
        return f"{listing(hosts)} did not answer"
    members = [member for member in evidence.members if not member.outsider]
    pids: list[int | None] = [pid for node in evidence.nodes for pid in node.unread]
    pids += (member.pid for member in members if not member.other_threads)
    if pids:
        return f"pid {listing(pids)} could not be measured in full"
    for member in members:
        every = (member.other_threads, *(thread.counters for thread in member.threads))
        if any(_may_hide_io(activity_of(counters)) for counters in every):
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


def _workers(member: Member, in_a_call: set[int]) -> Iterator[_Worker]:
    waits = [wait_of(member, thread) for thread in member.threads]
    has_open_call = member.role == "rank" and member.rank in in_a_call
    # While a rank waits, NCCL's proxy, autograd's thread and MPI's progress thread spin with it.
    process_waits = has_open_call or any(map(_surely_spins, waits))
    for wait in waits:
        is_native = not (wait.thread.main or wait.thread.frames)
        yield _Worker(wait.thread, wait.thread.counters, process_waits and (wait.spins or is_native))
    yield _Worker(None, member.other_threads, process_waits)


def _surely_spins(wait: Wait) -> bool:
    """Whether it waits for peers or the GPU. Another thread that is merely busy in C code may be computing."""
    return wait.spins and (wait.thread.main or not wait.guessed)


def _doing(worker: _Worker, counters: list[CounterSample], with_io: bool = True) -> str | None:
    activity = activity_of(counters, whole_process=worker.thread is None or worker.thread.tid is None)
    if activity is None:
        return None
    if with_io and activity.moves_data:
        return "reads or writes data"
    if activity.computes and not worker.may_spin:
        return "uses the CPU"
    return None


def _may_hide_io(activity: Activity | None) -> bool:
    if activity is None or not activity.io_hidden:
        return False
    return activity.slices > _IDLE_WAKES_A_SECOND * max(1.0, activity.seconds)
