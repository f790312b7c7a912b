"""`py-spy record --format chrometrace --threads`, the one format of py-spy's that says when a stack changed."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import msgspec
from msgspec import Struct

from gpudoctor.model.profile import StackTrace
from gpudoctor.model.stacks import Frame

_THREAD = re.compile(r"thread \((\w+)\)(?:: (.*))?", re.DOTALL)


class _Place(Struct, gc=False):
    filename: str = ""
    line: int | None = None


class _Event(Struct, gc=False):
    ph: str  # B enters a frame, and E leaves one.
    name: str
    tid: int
    ts: int  # Microseconds since py-spy started. The events of one sample share it.
    args: _Place


class TracedThread(NamedTuple):
    tid: int | None  # The kernel's, where py-spy knows it.
    name: str | None
    trace: StackTrace


_DECODER = msgspec.json.Decoder(list[_Event])


def read_pyspy_trace(data: bytes, started: float, rate: float) -> list[TracedThread]:
    """Each thread's trace, given when py-spy started. Raises ValueError for anything else."""
    try:
        events = _DECODER.decode(data.decode(errors="replace"))
    except msgspec.DecodeError as error:
        raise ValueError(f"not a py-spy trace: {error}") from error
    by_thread = defaultdict(list)
    for event in events:
        if event.ph in ("B", "E"):
            by_thread[event.tid].append(event)
    return [_thread(own, started, rate) for own in by_thread.values()]


def _thread(events: Sequence[_Event], started: float, rate: float) -> TracedThread:
    frames: dict[tuple[str, str, int | None], int] = {}
    stacks: dict[tuple[int, ...], int] = {}
    changes = [
        (round(started + microseconds / 1e6, 4), stacks.setdefault(stack, len(stacks)))
        for microseconds, stack in _samples(events, frames)
    ]
    trace = StackTrace(
        rate=rate,
        frames=[Frame(*frame) for frame in frames],
        stacks=[list(stack) for stack in stacks],
        changes=changes,
        end=round(started + events[-1].ts / 1e6, 4),
    )
    found = _THREAD.fullmatch(events[0].name)
    if found is None:
        raise ValueError("the trace does not name its threads")
    return TracedThread(int(found[1]) if found[1].isdecimal() else None, found[2], trace)


def _samples(
    events: Sequence[_Event], frames: dict[tuple[str, str, int | None], int]
) -> Iterator[tuple[int, tuple[int, ...]]]:
    """The time and stack of each sample that changed it. New frames are numbered in `frames`."""
    stack: list[int] = []
    for event, following in pairwise(events):
        if event.ph == "E":
            del stack[-1:]
        elif event.args.filename or stack:  # The outermost frame only names the thread.
            place = event.name, event.args.filename, event.args.line or None
            stack.append(frames.setdefault(place, len(frames)))
        if following.ts != event.ts and stack:
            yield event.ts, tuple(reversed(stack))
