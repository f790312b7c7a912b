"""The shape of a catalogue entry."""

from typing import Literal

from msgspec import Struct

from gpudoctor.causes.line_sign import LineSign


class FrameSign(Struct, frozen=True):
    """Frames that signal a cause: any of `functions` (all, if empty) in a file that `path` matches."""

    path: str  # A regular expression, searched for in the frame's file name.
    functions: str = ""  # Bare names, separated by spaces.
    doing: str | None = None  # What a thread with this frame is doing, if the title is too vague.
    generic: bool = False  # Plumbing, such as a queue or a socket: a caller's sign says more.
    idle: bool = False  # Waiting for work, which is no fault.


class Cause(Struct, frozen=True, kw_only=True):
    code: str
    kind: Literal["wait", "death", "node"]
    title: str
    explanation: str
    remedies: tuple[str, ...]  # The first is the one to try first.
    restart_helps: bool | None = None
    doing: str = ""  # Completes "rank 1 ...".
    phase: bool = False  # A phase names the cause; the mechanism under it goes in the chain.
    frames: tuple[FrameSign, ...] = ()
    syscalls: str = ""  # Names, separated by spaces.
    source: str | None = None  # A call into C leaves no frame: a regular expression for the user's line.
    lines: tuple[LineSign, ...] = ()
