"""Samples of what a job prints."""

from msgspec import Struct


class OutputLine(Struct, frozen=True, gc=False, omit_defaults=True):
    text: str  # With secrets masked.
    pattern: int  # Equal for lines that differ only in their numbers.
    counters: tuple[int, ...] = ()  # The epoch, step or place in a progress bar that it states.


class OutputSample(Struct, omit_defaults=True):
    at: float
    lines: list[OutputLine] = []  # The last few that differ in pattern or counters, oldest first.


class Output(Struct, omit_defaults=True):
    """One file or stream that the job prints to."""

    name: str
    samples: list[OutputSample] = []  # Oldest first.
