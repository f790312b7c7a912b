"""One row of a node's process table."""

import re
from typing import Literal

from msgspec import Struct

Role = Literal["rank", "dataloader-worker", "compile-worker", "launcher", "system-daemon", "monitor", "other"]

_PYTHON = re.compile(r"(?:.*/)?(?:python|pypy|platform-python)[\d.]*[dmt]?(?: \(deleted\))?")
_PF_EXITING = 0x4
_PF_FORKNOEXEC = 0x40
_PF_KTHREAD = 0x200000


class Coordinator(Struct, frozen=True, kw_only=True):
    """The service that one process of a job runs, and that all of them stay connected to."""

    pid: int  # Of the process that runs it.
    clients: int  # On all nodes, and counting that process.


class Process(Struct, kw_only=True):
    # From /proc/PID/stat, which anybody can read and which never blocks.
    pid: int
    name: str  # The kernel's `comm`: up to 15 bytes, chosen by the process.
    state: str
    parent: int
    group: int
    session: int
    flags: int = 0
    thread_count: int = 1
    start_ticks: int = 0
    stack_start: int = 0  # Shared along a line of forks; 0 when we may not see it.
    failed: bool = False  # A zombie whose status is not 0.
    age: float | None = None

    # Filled in by `ProcFs.describe`; None or empty where unread.
    uid: int | None = None
    inner_pid: int | None = None  # Its pid in its own namespace, where that is not ours.
    tracer: int | None = None
    command: list[str] = []  # With secrets masked.
    executable: str | None = None
    environment: dict[str, str] | None = None  # Allow-listed keys; None when denied or wiped.
    cgroup: str | None = None
    pid_namespace: str | None = None
    has_framework: bool = False  # A Python that has loaded torch, JAX, TensorFlow or CUDA.
    libraries: list[str] = []  # Those that it has loaded, of the ones that the frameworks' files name.
    communicates: bool = False  # It runs the threads of a process group. Forked children do not.
    in_actor_cluster: bool = False  # It runs the threads of a driver or worker of a cluster such as Ray's.

    coordinator: Coordinator | None = None  # Filled in only where we look for jobs.

    @property
    def python(self) -> bool:
        return any(_PYTHON.fullmatch(name) for name in (self.executable or "", self.name, *self.command[:1]))

    @property
    def forked(self) -> bool:
        """It has not called exec since it was forked, so it carries its creator's descriptors."""
        return bool(self.flags & _PF_FORKNOEXEC)

    @property
    def exiting(self) -> bool:
        return bool(self.flags & _PF_EXITING)

    @property
    def kernel_thread(self) -> bool:
        return bool(self.flags & _PF_KTHREAD)

    @property
    def dead(self) -> bool:
        """A zombie leader with live threads is not dead: it still holds its files."""
        return self.state in "ZX" and self.thread_count <= 1
