"""Threads: where each one stands, what it is blocked on, and what it did while we watched."""

from typing import Literal

from msgspec import Struct


class Frame(Struct, frozen=True, gc=False, omit_defaults=True):
    function: str  # As the source gave it: bare or qualified.
    file: str  # A native frame without debug information has its library here.
    line: int | None = None
    native: bool = False


class Resource(Struct, kw_only=True, omit_defaults=True):
    """The thing at the far end of a blocked system call."""

    kind: Literal["file", "fifo", "lock", "pipe", "socket", "unix-socket", "terminal", "child"]
    name: str  # A path, an address, or `pipe:[inode]`.
    mount: str | None = None
    filesystem: str | None = None
    pids: list[int] = []  # Who holds the lock or the other end.
    idle_seconds: float | None = None  # A lock file's age, or a socket's silence.
    received: int | None = None  # Bytes, over a socket's life.


class Syscall(Struct, gc=False, omit_defaults=True):
    name: str  # `running` and `page-fault` stand for a thread that is in no call.
    fd: int | None = None
    address: int | None = None  # The futex word.
    timed: bool = False
    seconds_left: float | None = None  # Of a sleep.


class Activity(Struct, gc=False, omit_defaults=True):
    """What one thread did during the window."""

    cpu: float = 0.0  # The share of the window that it ran or was ready to run.
    slices: int = 0  # How often it was put on a CPU.
    io_bytes: int = 0
    cpu_seconds: float = 0.0
    locals_changed: bool = False  # Some variable of the user's code has another value.
    # Over the thread's life, to compare one look with the next.
    total_io_bytes: int = 0
    total_cpu_seconds: float = 0.0
    total_slices: int = 0
    seconds: float = 0.0  # How long it was watched.
    io_hidden: bool = False  # We may not read its I/O counters.


class Thread(Struct, kw_only=True, omit_defaults=True):
    tid: int | None = None
    handle: int | None = None  # Its pthread_t, which is how Python knows it.
    name: str | None = None  # Python's name for it, else the kernel's.
    main: bool = False
    frames: list[Frame] = []  # Innermost first, from the latest sample.
    earlier: list[list[Frame]] = []  # Earlier samples of the same thread, oldest first.
    active: bool | None = None  # On a CPU when sampled. A spinning wait is active too.
    holds_gil: bool | None = None
    source: str | None = None  # The text of the innermost line of the user's own code.
    facts: dict[str, str] = {}  # Allow-listed locals.
    earlier_facts: dict[str, str] = {}

    # Known only for a live process.
    state: str | None = None
    wchan: str | None = None
    syscall: Syscall | None = None
    resource: Resource | None = None
    activity: Activity | None = None
