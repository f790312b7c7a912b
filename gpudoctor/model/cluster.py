"""What we ask of other nodes, and what they answer."""

from typing import Generic, Literal, TypeVar

from msgspec import Struct

from gpudoctor.model.checkup import Checkup
from gpudoctor.model.evidence import Evidence
from gpudoctor.model.findings import Gap
from gpudoctor.model.holders import Selection
from gpudoctor.model.memory import MemoryLook
from gpudoctor.model.preflight import AllReduce, Describe, Talk
from gpudoctor.model.reaping import Reaping
from gpudoctor.model.site_causes import SiteCause
from gpudoctor.model.starts import Network

Answer = TypeVar("Answer")

PID_IS_GONE = "pid-is-gone"  # The kind of a node's refusal to look at a process that has exited.


class Observe(Struct, tag=True, kw_only=True):
    """Answered with a `NodeView`."""

    window: float
    stacks: Literal["py-spy", "faulthandler", "fallback"] = "py-spy"
    native: bool = False
    pid: int | None = None
    slurm_job: str | None = None
    slurm_components: list[str] = []  # The further ids of a heterogeneous job.
    supervisor: str | None = None  # Only the jobs that this `gpudoctor run` started.
    ask_ras_on: list[str] = []  # Each RAS reply covers a whole job, so a few nodes speak for all.
    profile: bool = False
    glance: bool = False  # Also read the jobs' memory and GPUs, and check the node.
    memory: MemoryLook | None = None
    launchers: bool = False  # Also those that have started no rank yet.


class FindHolders(Struct, tag=True):
    """Answered with `Holders`."""

    selection: Selection
    user: str | None  # A name may have another uid on each node.


class PlanReaping(Struct, tag=True):
    """Answered with a `Reaping`."""

    selection: Selection
    user: str | None


class CarryOut(Struct, tag=True):
    """Answered with a `Reaping`."""

    plan: Reaping
    grace: float


class CheckNode(Struct, tag=True):
    """Answered with a `Checkup`."""

    hang_after: float
    watch: float


class ReadGpus(Struct, tag=True):
    """Answered with a list of `Gpu`."""


class Sweep(Struct, tag=True):
    """End what is left of a supervised attempt. Answered with `Swept`."""

    slurm_job: str
    supervisor: str
    slurm_components: list[str] = []
    only_orphans: bool = False  # The attempt succeeded, so the rest may be its last work.


Task = (
    Observe
    | FindHolders
    | PlanReaping
    | CarryOut
    | CheckNode
    | ReadGpus
    | Sweep
    | Describe
    | Talk
    | AllReduce
)


class Request(Struct):
    task: Task | None  # None: the whole request is private, and follows on the input.
    host: str | None  # What we call the node; None where one srun asks many, and Slurm's name stands.
    hold: float  # The longest to wait for the other nodes before starting.
    causes: dict[str, SiteCause] = {}  # The site's own, by code.

    @property
    def is_private(self) -> bool:
        """Whether it has a token or the user's own text, which a command line would show to everyone on a node."""
        return isinstance(self.task, Talk | AllReduce) or bool(self.causes)


class Reply(Struct, Generic[Answer], omit_defaults=True):
    answer: Answer | None = None
    refusal: Gap | None = None


class JobPart(Struct, kw_only=True, omit_defaults=True):
    """One node's share of a job, with what it takes to find the other shares."""

    evidence: Evidence
    numbered: bool = True  # By a launcher. Otherwise each node may count its ranks from 0.
    master_address: str | None = None
    master_port: str | None = None


class NodeView(Struct, kw_only=True):
    hostname: str
    addresses: list[str] = []
    network: Network | None = None
    parts: list[JobPart] = []
    checkup: Checkup | None = None  # Only from a glance.
    gaps: list[Gap] = []  # Why there may be jobs that it did not find.


class Swept(Struct):
    ended: list[int]
    survivors: list[int]
    spared: list[int]


class Answers(Struct, Generic[Answer]):
    """From every node that was asked, by the name that it was asked under."""

    by_host: dict[str, Answer] = {}
    silent: dict[str, Gap] = {}
    spread: float = 0.0  # Seconds from the first node's start to the last one's, by our own clock.
    aliases: list[str] = []  # Further names of a node that has answered already.

    def each_node_once(self) -> "Answers[Answer]":
        by_host = {host: answer for host, answer in self.by_host.items() if host not in self.aliases}
        return Answers(by_host, self.silent, self.spread)


class SlurmJob(Struct, frozen=True):
    id: str  # As its processes know it: a plain number, even for a task of an array.
    uid: int | None
    hosts: list[str]
    ending: bool = False
    components: dict[str, str] = {}  # In a heterogeneous job, the id of each host's component.
    het_groups: dict[str, int] = {}  # The same component's position in the job, by which srun knows it.
