"""What one process was doing at each moment of a profile."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from itertools import pairwise
from typing import Literal, NamedTuple

from msgspec import Struct

from gpudoctor.causes import wait_codes as codes
from gpudoctor.causes.catalogue import traits_of
from gpudoctor.causes.waits_peers import POINT_TO_POINT
from gpudoctor.diagnose.waits.activity import BUSY_SHARE
from gpudoctor.diagnose.waits.frames import own_frames, read_stack
from gpudoctor.diagnose.waits.thread_wait import Wait, wait_of, waits_for_work
from gpudoctor.frameworks.registry.stacks import is_users
from gpudoctor.model.evidence import Evidence, Member
from gpudoctor.model.profile import Profile, StackTrace
from gpudoctor.model.stacks import Frame, Thread

State = Literal["input", "checkpoint", "collective", "transfer", "backward", "gpu", "idle", "other"]
Span = tuple[float, float]
Lines = tuple[Frame, ...]  # The user's lines on a stack, innermost first.

# A rank may be waiting for its peers in any of these. In the last two it may as well be at work.
WAITING: tuple[State, ...] = ("collective", "transfer", "backward", "gpu")

_SPINNING = 0.8  # Of the time that it waits.
_COUNTER_LAG = 0.025  # From a change in the kernel's counters to our reading of it.


class Place(NamedTuple):
    state: State
    lines: Lines


class Usage(Struct, kw_only=True):
    """The seconds that a process spent on each thing in some span."""

    places: Counter[Place]
    collecting: float  # In Python's garbage collector.
    ran: float
    queued: float  # Ready to run and without a CPU, while that held it up.

    def seconds_in(self, *states: State) -> float:
        return sum(seconds for place, seconds in self.places.items() if place.state in states)


class Timeline:
    """Its times are those of the process's own node, less `clock_offset`."""

    def __init__(self, member: Member, profile: Profile, trace: StackTrace, clock_offset: float) -> None:
        self.member, self.profile, self.rate = member, profile, trace.rate
        self.stacks = [own_frames([trace.frames[index] for index in stack]) for stack in trace.stacks]
        self.sources = {trace.frames[index]: text for index, text in trace.sources.items()}
        self._places = [self._place(list(frames)) for frames in self.stacks]
        self.collections = [
            (start - clock_offset, end - clock_offset) for start, end in profile.collections or ()
        ]
        # A change shows in the first sample after it, which on average comes one interval late.
        lag = clock_offset + 1 / trace.rate
        self._times = [at - lag for at, _ in trace.changes] + [trace.end - lag]
        self._visits = [stack for _, stack in trace.changes]
        self._counted_at = [sample.at - clock_offset - _COUNTER_LAG for sample in profile.counters]
        self.start, self.end = self._times[0], self._times[-1]
        waited = sum(
            seconds for place, seconds in self.places(self.start, self.end).items() if place.state in WAITING
        )
        # CUDA waits by spinning, unless it has been told to block.
        self._spins = member.uses_gpu and sum(self._counted(self.start, self.end)) >= max(
            _SPINNING * waited, BUSY_SHARE * self.seconds
        )

    @property
    def seconds(self) -> float:
        return max(self.end - self.start, 0.001)

    @property
    def change_count(self) -> int:
        return len(self._visits) - 1

    def visits(self, start: float, end: float) -> Iterator[tuple[int, float]]:
        """The position in `stacks` of each stack that it went through, and for how long."""
        for index in range(max(0, bisect_right(self._times, start) - 1), len(self._visits)):
            if self._times[index] >= end:
                return
            yield self._visits[index], min(end, self._times[index + 1]) - max(start, self._times[index])

    def places(self, start: float, end: float) -> Counter[Place]:
        seconds: Counter[Place] = Counter()
        for stack, lasted in self.visits(start, end):
            seconds[self._places[stack]] += lasted  # type: ignore[assignment]
        return seconds

    def usage(self, start: float, end: float) -> Usage:
        overlaps = (min(end, stop) - max(start, begin) for begin, stop in self.collections)
        ran, queued = self._counted(start, end)
        usage = Usage(
            places=self.places(start, end),
            collecting=sum(seconds for seconds in overlaps if seconds > 0),
            ran=ran,
            queued=min(queued, end - start),
        )
        if self._spins and ran + queued:  # It loses nothing when its spinning has to queue.
            spun = min(1.0, usage.seconds_in(*WAITING) / (ran + queued))
            usage.ran, usage.queued = ran * (1 - spun), usage.queued * (1 - spun)
        return usage

    @cached_property
    def whole(self) -> Usage:
        return self.usage(self.start, self.end)

    def stretches(self, wanted: Callable[[Place], bool]) -> list[Span]:
        """The spans in which it never left the wanted places."""
        spans: list[Span] = []
        for stack, (start, end) in zip(self._visits, pairwise(self._times), strict=True):
            if not wanted(self._places[stack]):
                continue
            if spans and spans[-1][1] == start:
                spans[-1] = (spans[-1][0], end)
            else:
                spans.append((start, end))
        return spans

    def waited_for_workers(self) -> bool:
        """Whether any of its waits for input was on a queue, and not in the dataset's own code."""
        stacks = (
            frames for frames, place in zip(self.stacks, self._places, strict=True) if place.state == "input"
        )
        mechanisms = (read_stack(frames).mechanism for frames in stacks)
        return any(one and one.cause.code == codes.IPC_WAIT for one in mechanisms)

    def _counted(self, start: float, end: float) -> tuple[float, float]:
        if not self._counted_at:
            return 0.0, 0.0
        before, after = (
            self.profile.counters[max(0, bisect_right(self._counted_at, at) - 1)] for at in (start, end)
        )
        return after.ran - before.ran, after.queued - before.queued

    def _place(self, frames: list[Frame]) -> Place:
        lines = tuple(filter(is_users, frames))
        thread = Thread(main=True, frames=frames, source=self.sources.get(lines[0]) if lines else None)
        wait = wait_of(self.member, thread)
        if wait.frame in lines:  # A library that runs from a checkout has been left out.
            lines = lines[lines.index(wait.frame) :]
        elif wait.frame:
            lines = (wait.frame,)
        return Place(_state_of(wait), lines)


def timelines_of(evidence: Evidence, clock_offsets: Mapping[int, float]) -> dict[int, Timeline]:
    """By rank, for those whose stacks were sampled."""
    timelines = {}
    for position, member in enumerate(one for one in evidence.members if one.role == "rank"):
        rank = position if member.rank is None else member.rank
        if member.profile and (trace := member.profile.trace) and trace.changes:
            timelines[rank] = Timeline(member, member.profile, trace, clock_offsets.get(rank, 0.0))
    return timelines


def worker_timelines(ranks: Mapping[int, Timeline]) -> dict[int, Timeline]:
    """By rank, for the one of its DataLoader workers that was sampled."""
    worker = Member(role="dataloader-worker")
    profiles = ((rank, timeline.profile.worker) for rank, timeline in ranks.items())
    return {
        rank: Timeline(worker, profile, profile.trace, 0.0)
        for rank, profile in profiles
        if profile and profile.trace and profile.trace.changes
    }


def _state_of(wait: Wait) -> State:
    member, waits_for = wait.member, traits_of(wait.mechanism).waits_for
    if wait.idle and member.role != "rank":
        return "idle"
    if waits_for == "peers" and wait.shows("backward"):
        return "backward" if member.communicates else "other"
    if waits_for == "peers":  # Before any phase: those who do not write a checkpoint wait inside it.
        return "transfer" if wait.operation in POINT_TO_POINT else "collective"
    if wait.code == codes.DATALOADER_WAIT:
        return "input"
    if wait.code == codes.CHECKPOINT_WAIT:
        return "checkpoint"
    if member.communicates and wait.mechanism is None and waits_for_work(wait.thread):
        return "collective"
    return "gpu" if waits_for == "gpu" and member.uses_gpu else "other"
