"""The shape of a catalogue entry."""

from typing import Literal

from msgspec import Struct

from gpudoctor.causes.line_sign import LineSign

WaitsFor = Literal[
    "peers",  # Other ranks, so whoever waits is a victim.
    "gpu",
    "signal",  # A lock, queue or message from another thread or process of the job.
    "child",
    "holder",  # Whoever has a file, a lock or the keyboard. Their work is the waiter's progress.
    "server",  # The other end of a stream, which has other things to do than serve the waiter.
    "unknown",  # Nothing in the wait says what would end it.
]
# Frames that the engine has a rule of its own for.
FrameTag = Literal[
    "backward",  # Gradients are computed there, and DDP's all-reduce hides there too.
    "build-lock",  # Held by creating a file, so a killed builder leaves it behind.
    "teardown",  # With NCCL it waits for the other ranks to get there too.
]


class FrameSign(Struct, frozen=True):
    """Frames that signal a cause: any of `functions` (all, if empty) in a file that `path` matches."""

    path: str  # A regular expression, searched for in the frame's file name.
    functions: str = ""  # Bare names, separated by spaces.
    doing: str | None = None  # What a thread with this frame is doing, if the title is too vague.
    generic: bool = False  # Plumbing, such as a queue or a socket: a caller's sign says more.
    idle: bool = False  # Waiting for work, which is no fault.
    tag: FrameTag | None = None


class Cause(Struct, frozen=True, kw_only=True):
    code: str
    kind: Literal["wait", "death", "node"]
    title: str
    explanation: str
    remedies: tuple[str, ...]  # The first is the one to try first.
    restart_helps: bool | None = None
    doing: str = (
        ""  # Completes "rank 1 ...". A wait's is a `Phrase` template, such as "wait{s} for {its} GPU".
    )

    # Traits of a wait.
    waits_for: WaitsFor | None = None
    phase: bool = False  # A phase names the cause; the mechanism under it goes in the chain.
    takes_long: bool = False  # A healthy job may spend many minutes in this phase.
    lasting: bool = False  # It never ends by itself, so one dump proves a hang.
    polls: bool = False  # Its thread wakes again and again, and that is not work.
    spins: bool = False  # On a GPU its thread keeps a CPU busy, and that is not work.
    other_end: str | None = None  # What to call the process that it waits for.

    # Signs.
    resources: str = ""  # Kinds of `Resource` behind a blocked call, separated by spaces.
    frames: tuple[FrameSign, ...] = ()
    syscalls: str = ""  # Names, separated by spaces.
    source: str | None = None  # A call into C leaves no frame: a regular expression for the user's line.
    lines: tuple[LineSign, ...] = ()
