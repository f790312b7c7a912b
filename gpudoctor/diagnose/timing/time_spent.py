"""Divide a job's time among the user's own functions."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpudoctor.diagnose.timing.places import Lines, Place, State
from gpudoctor.diagnose.timing.timelines import Timeline
from gpudoctor.frameworks.registry.stacks import is_users
from gpudoctor.model.profile import Blocker
from gpudoctor.model.slowness import TimeSpent
from gpudoctor.model.stacks import Frame

_MOST_ROWS = 5
_SMALLEST_SHARE = 0.03
_NEARLY_ALWAYS = 0.9
_MODEL_CALL = "forward"

BLOCKER_NAMES: dict[Blocker | None, str] = {
    "socket": "a socket",
    "file": "a file",
    "pipe": "a pipe",
    "child": "a child process",
}
_WAITS: dict[State, str] = {
    "collective": "in a collective",
    "transfer": "in a send or receive",
    "gpu": "waiting for the GPU",
}
_ASLEEP: dict[State, str] = {"input": "waiting for input", "checkpoint": "waiting on a checkpoint"}
_AWAKE: dict[State, str] = {"input": "loading input", "checkpoint": "checkpointing"}


class _Row(NamedTuple):
    function: str
    file: str
    line: int | None  # Only in the loop's own function, whose lines are the parts of a step.
    caller: str | None
    phase: str | None
    blocked: bool
    doing: str


def time_spent(timelines: Mapping[int, Timeline]) -> list[TimeSpent]:
    """The largest parts of the ranks' mean time. They do not overlap."""
    shares = place_shares(timelines)
    loop = loop_functions(shares)
    rows: dict[_Row, dict[Frame, float]] = defaultdict(lambda: defaultdict(float))
    for place, share in shares.items():
        frame, row = _row_of(place, loop)
        rows[row][frame] += share
    largest = sorted(rows.items(), key=lambda item: -sum(item[1].values()))[:_MOST_ROWS]
    found = [_time_spent(row, lines, timelines) for row, lines in largest]
    return [one for one in found if one.share >= _SMALLEST_SHARE] or found


def cut_at_function(frames: Sequence[Frame], loop: set[tuple[str, str]]) -> tuple[Frame, ...]:
    """Return the stack without what lies inside the function that `time_spent` would credit it to."""
    lines = _outside_the_model(tuple(filter(is_users, frames)))
    if not lines:
        return tuple(frames)
    depth = frames.index(lines[0])
    if _function_of(lines[0]) not in loop:
        return _without_line(frames[depth]), *frames[depth + 1 :]
    called = frames[depth - 1 : depth] if depth else ()
    return *map(_without_line, called), *frames[depth:]


def _without_line(frame: Frame) -> Frame:
    return replace(frame, line=None)


def place_shares(timelines: Mapping[int, Timeline]) -> dict[Place, float]:
    """Each place's share of the ranks' mean time."""
    shares: dict[Place, float] = defaultdict(float)
    for timeline in timelines.values():
        for place, seconds in timeline.whole.places.items():
            if place.lines:
                shares[place] += seconds / timeline.seconds / len(timelines)
    return shares


def loop_functions(shares: Mapping[Place, float]) -> set[tuple[str, str]]:
    """The functions that are nearly always on the stack: the training loop's, and those that called it."""
    present: Counter[tuple[str, str]] = Counter()
    for place, share in shares.items():
        present.update(dict.fromkeys(map(_function_of, place.lines), share))
    return {function for function, share in present.items() if share >= _NEARLY_ALWAYS * sum(shares.values())}


def _row_of(place: Place, loop: set[tuple[str, str]]) -> tuple[Frame, _Row]:
    blocked, doing = _doing(place)
    lines = place.lines if blocked else _outside_the_model(place.lines)
    called = [frame for frame in lines if _function_of(frame) not in loop]
    frame = lines[0]
    caller = called[-1].function if called and _function_of(called[-1]) != _function_of(frame) else None
    line = None if called else frame.line
    return frame, _Row(frame.function, frame.file, line, caller, place.phase, blocked, doing)


def _outside_the_model(lines: Lines) -> Lines:
    """Credit the time in a model's layers to the whole model, or it would be spread too thin to show."""
    calls = [depth for depth, frame in enumerate(lines) if frame.function.rpartition(".")[2] == _MODEL_CALL]
    return lines[max(calls, default=0) :]


def _doing(place: Place) -> tuple[bool, str]:
    """Whether the thread is blocked in this place, and the words for what it does there."""
    if place.state == "backward":  # It sleeps while autograd's own thread works.
        return False, "in the backward pass"
    if place.state in _WAITS:
        return True, _WAITS[place.state]
    if place.state == "blocked":
        return True, f"blocked on {BLOCKER_NAMES[place.blocker]}"
    if place.asleep:
        return True, _ASLEEP.get(place.state, "asleep or blocked")
    return False, _AWAKE.get(place.state, "computing")


def _time_spent(row: _Row, lines: Mapping[Frame, float], timelines: Mapping[int, Timeline]) -> TimeSpent:
    busiest = max(lines, key=lines.__getitem__)
    return TimeSpent(
        function=row.function,
        file=row.file,
        line=busiest.line,
        share=round(sum(lines.values()), 3),
        blocked=row.blocked,
        doing=row.doing,
        caller=row.caller,
        phase=row.phase,
        source=next((one.sources[busiest] for one in timelines.values() if busiest in one.sources), None),
    )


def _function_of(frame: Frame) -> tuple[str, str]:
    return frame.file, frame.function
