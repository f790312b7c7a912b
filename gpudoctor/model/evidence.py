"""Everything known about one attempt of one job. This is what `--save` writes and nodes exchange."""

from msgspec import Struct

from gpudoctor.model.collectives import RasReply, Track
from gpudoctor.model.findings import Citation, Gap
from gpudoctor.model.job import Overview
from gpudoctor.model.links import Links
from gpudoctor.model.memory import NodeMemory
from gpudoctor.model.output import Output
from gpudoctor.model.process import Role
from gpudoctor.model.profile import Neighbour, Profile, RankGpu
from gpudoctor.model.stacks import CounterSample, StackSeries, Thread
from gpudoctor.model.starts import Bystander, Joiner

FORMAT = "gpudoctor-evidence"
VERSION = 3


class Member(Struct, kw_only=True, omit_defaults=True):
    """A process of the job, or an outsider that it waits for."""

    role: Role = "rank"
    rank: int | None = None  # Global. A worker or child carries its rank's number.
    host: str | None = None
    pid: int | None = None
    inner_pid: int | None = None
    parent: int | None = None
    name: str | None = None
    command: str | None = None
    state: str | None = None
    tracer: int | None = None
    forked: bool = False
    outsider: bool = False
    uses_gpu: bool = False
    communicates: bool = False
    listens: bool = False  # It has a TCP port open for connections.
    has_inbox: bool = False  # It awaits a message on a ZeroMQ address of its own that its job does not use.
    has_remote_peer: bool = False  # It has a TCP connection to another machine.
    has_client: bool = False  # A connection to its port is open, and has brought data.
    unanswered_seconds: float | None = None  # For how long a client has waited for its first byte from it.
    left_over: bool = False  # A rank started it, and has died.
    child_ended: bool = False  # A child of its exited during the look, and has not been waited for yet.
    failed_child: int | None = None  # The pid of one that died with an error, and has not been waited for.
    answered_late: bool = False  # Its wait on a socket ended while we searched for the other end.
    threads: list[Thread] = []
    other_threads: list[CounterSample] = []  # The sum of those not listed, and of ended threads and children.
    signalled: bool = False  # We had it dump its stacks, which adds to its counters between two looks.
    profile: Profile | None = None
    profiled_worker: "Member | None" = None  # One of its DataLoader workers, for as long as that lived.
    citation: Citation | None = None

    @property
    def recording(self) -> StackSeries | None:
        """The series of the thread that does the process's work, if that was sampled all through a window."""
        return next((one.series for one in self.threads if one.series and one.series.rate), None)

    def add_recording(self, series: StackSeries, tid: int | None) -> None:
        """Make a recording the series of thread `tid`, or else of the main one. It stands for the dumps' stacks."""
        thread = max(self.threads, key=lambda one: (one.tid == tid, one.main), default=None)
        if thread is None:
            self.threads.append(thread := Thread(tid=tid, main=True))
        series.facts = thread.earlier_facts
        thread.series = series

    @property
    def was_forked(self) -> bool:
        """A stack dump does not say, but a DataLoader forks its workers unless it is told otherwise."""
        return self.forked or (self.state is None and self.role == "dataloader-worker")


class GpuSample(Struct, gc=False):
    """One reading of a GPU that the job uses."""

    at: float
    gpu: int
    memory_utilisation: int  # Percent. A kernel that only spins keeps a GPU busy, but moves no memory.
    utilisation: int | None = None  # Percent of the time in which a kernel ran.


class Node(Struct, kw_only=True, omit_defaults=True):
    host: str
    runs_on: str | None = None  # Where the host is a Kubernetes pod: its node.
    addresses: list[str] = []  # RAS names nodes by address.
    answered: bool = True
    gpu_samples: list[GpuSample] = []
    links: Links | None = None  # Only where all its ranks waited, or the job was profiled.
    unread: list[int] = []  # Pids of the job that live, and that we could not read at all.
    memory: NodeMemory | None = None  # Only where the look was about that.

    # Only where the job was profiled.
    cpu_count: int | None = None
    neighbours: list[Neighbour] = []
    rank_gpus: list[RankGpu] = []
    ended: dict[int, int | None] = {}  # The ranks that exited during the look: each one's number, by its pid.


class RasService(Struct, omit_defaults=True):
    """The job runs NCCL's RAS, and we did not ask it."""

    nccl_version: tuple[int, int, int] | None = None


class Evidence(Struct, kw_only=True, omit_defaults=True):
    job: str | None = None  # A label for people.
    program: str | None = None  # Its script, or else the name of its first process.
    job_id: str | None = None  # Equal in every look at this job, and in no look at another.
    job_key: str | None = None  # Equal on all nodes of one job.
    slurm_job: str | None = None
    overview: Overview | None = None  # Only where a node has several jobs.
    attempt: int = 0  # Its place among the attempts that were read together.
    taken_at: float | None = None
    window: float | None = None  # How long we watched the live job; None for logs and dumps.
    profiled: bool = False  # The look was about its speed.
    stalled_before: float = 0.0  # How long earlier looks had already found it standing still.
    world_size: int | None = None
    gone_ranks: list[int] = []  # Their launcher ran them on a node that we saw, but they have exited.
    nodes: list[Node] = []
    joiners: list[Joiner] = []  # Only while the job's nodes are trying to meet.
    bystanders: list[Bystander] = []  # With those: the other nodes that were looked at.
    members: list[Member] = []
    tracks: list[Track] = []
    groups: dict[str, list[int]] = {}  # The global ranks of each group, where a source lists them.
    ras: list[RasReply] = []  # Oldest first.
    unasked_ras: RasService | None = None
    output: list[Output] = []
    memory_looks: "list[Evidence]" = []  # Saved looks at its memory, where they were read with other files.
    gaps: list[Gap] = []

    @property
    def is_of_memory(self) -> bool:
        return any(node.memory for node in self.nodes)

    @property
    def silent_hosts(self) -> list[str]:
        return [node.host for node in self.nodes if not node.answered]


class SavedEvidence(Struct):
    format: str
    version: int
    jobs: list[Evidence]
