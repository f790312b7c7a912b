"""Who holds a node's GPUs: what was seen in /proc, and what `fds` makes of it."""

from typing import Literal

from msgspec import Struct

from gpudoctor.model.findings import Exit, Gap, Result
from gpudoctor.model.gpus import Client, DriverState
from gpudoctor.model.process import Process, Role

# `orphan` is proven junk, and `doubtful` may be. `live` is a program in its own right. `protected` is
# never ended, even by name: a system daemon, or a worker whose rank would crash without it.
Standing = Literal["orphan", "doubtful", "live", "protected"]

OUTSIDE_CONTAINER = Gap("processes outside this container", "it has its own PID namespace", "run on the host")


class Hold(Struct, kw_only=True):
    """One process's use of one file."""

    device: str
    fds: list[int] = []
    writes: bool = False
    mapped: bool = False
    path_only: bool = False  # Every descriptor is O_PATH, so the driver was never opened.
    other_node: bool = False  # Through a container's own node, or one that has since been replaced.
    links: list[str] = []  # Which of `root`, `cwd` and `exe` it is.

    @property
    def pins_memory(self) -> bool:
        """Descriptors keep a dead process's GPU memory allocated. Inherited mappings do not."""
        return bool(self.fds) and not self.path_only


class Survey(Struct, kw_only=True):
    """One look at a node's processes."""

    devices: list[str] = []  # The GPU device nodes that exist here.
    table: dict[int, Process] = {}  # Holders, their ancestors and their sessions' leaders.
    holds: dict[int, list[Hold]] = {}
    stuck_in_exit: dict[int, str | None] = {}  # With where in the kernel each waits.
    uninspected: set[int] = set()
    unfinished: set[int] = set()  # Those of them that we may inspect, but where a read blocked or failed.
    hidden: bool = False  # `hidepid` keeps other users' processes from us.
    hidden_pids: set[int] = set()  # Those of them that we know to exist.
    contained: bool = False  # We are in a PID namespace of our own.
    pipes: dict[int, set[str]] = {}  # Only where they were needed and could be read.
    stack_roles: dict[int, Role] = {}  # For workers that torch did not name.
    shares_with: dict[int, int] = {}  # A live program with the very same open files.
    abandoned_engines: set[int] = set()  # Parts of inference engines that no request can reach.
    users: dict[int, str] = {}
    slurm_jobs: dict[str, str] = {}  # Job ids, by the SLUID that names a job's cgroup.
    gaps: list[Gap] = []

    def alive(self, pid: int) -> bool:
        return pid in self.hidden_pids or (pid in self.table and not self.table[pid].dead)


class Context(Client, kw_only=True):
    """An entry of NVML's list that was traced to a live process."""

    gpu: int


class Holder(Struct, kw_only=True):
    pid: int
    parent: int
    start_ticks: int  # With the pid, this tells it from a later process.
    name: str
    command: str
    uid: int | None
    user: str | None
    role: Role
    rank: int | None
    orphan: bool
    standing: Standing
    reason: str
    devices: list[str]
    access: Literal["fd", "mapping", "path"] | None  # None where only NVML knows of it.
    age_seconds: float | None
    slurm_job: str | None
    container: str | None
    notes: list[str] = []
    gpu: int | None = None  # The GPU that it is chiefly on.
    memory: int | None = None  # Its own, on all GPUs; None where NVML gives no figure for it.
    contexts: list[Context] = []
    host: str | None = None


class PossibleHolder(Struct, kw_only=True):
    """A process stuck in exit: its descriptors no longer show, but may not be closed yet."""

    pid: int
    name: str
    waits_on: str | None
    host: str | None = None


class Leak(Struct, kw_only=True):
    """GPU memory that no live process that we can see has allocated."""

    memory: int | None
    owner: int | None = None  # The pid that NVML has on record, if any.
    owner_dead: bool = False
    pinned_by: list[int] = []
    inferred: bool = False  # Nothing but the lack of another explanation links it to `pinned_by`.
    maybe_owned_by: list[int] = []  # Live holders that NVML may know by other pids.


class GpuUse(Struct, kw_only=True):
    index: int  # NVML's; without NVML, the minor number.
    device: str | None
    name: str | None = None
    uuid: str | None = None
    memory_used: int | None = None
    memory_total: int | None = None
    leaks: list[Leak] = []
    host: str | None = None


class Selection(Struct, frozen=True, kw_only=True):
    """The part of the node that the user asked about. Empty means all of it."""

    devices: tuple[str, ...] = ()
    gpus: tuple[int, ...] = ()
    uid: int | None = None
    slurm_job: str | None = None
    pids: tuple[int, ...] = ()


class Holders(Result, kw_only=True):
    holders: list[Holder] = []
    possible_holders: list[PossibleHolder] = []
    gpus: list[GpuUse] = []
    devices: list[str] = []
    nvml: DriverState = "absent"
    uninspected: int = 0
    unread_gpus: list[int] = []
    blind: bool = False  # A holder that matters may be among the processes that we could not inspect.
    silent_hosts: list[str] = []  # Nodes that were asked and gave no answer.

    @property
    def no_gpu(self) -> bool:
        return not (self.devices or self.gpus or self.holders) and self.nvml in ("absent", "not-loaded", "ok")

    @property
    def incomplete(self) -> bool:
        """Whether something that we could not see may hide a problem."""
        if self.silent_hosts:
            return True
        if self.no_gpu:
            return False
        return self.blind or bool(self.unread_gpus) or self.nvml not in ("ok", "absent")

    @property
    def exit_status(self) -> Exit:
        if any(finding.severity != "info" for finding in self.findings):
            return Exit.PROBLEM
        return Exit.UNCLEAR if self.incomplete else Exit.OK
