"""The verdict on a job, from `why-hang` and `explain` alike."""

from typing import Literal

from msgspec import Struct

from gpudoctor.model.findings import Citation, Exit, Result
from gpudoctor.model.job import Overview
from gpudoctor.model.logs import Stage
from gpudoctor.model.output import LastOutput
from gpudoctor.model.starts import StartRow

JobState = Literal["starting", "idle", "dead", "absent"]
# Why a hung job will not go on by itself: ranks wait in a collective or a rendezvous, nothing is left that
# could end the waits, or storage does not answer.
Proof = Literal["collective", "closed", "file"]
RankState = Literal["culprit", "victim", "moving", "other", "unseen"]
Verdict = Literal["hung", "failed", "unclear", "progressing", "healthy"]


class Link(Struct, kw_only=True):
    """One step on the way from the victims to the end of their wait."""

    ranks: list[int] = []
    pid: int | None = None
    host: str | None = None
    node: str | None = None  # Where the host is a Kubernetes pod: its node.
    code: str | None = None
    file: str | None = None
    line: int | None = None
    function: str | None = None
    resource: str | None = None
    who: str
    doing: str
    source: str | None = None
    victim: bool = False
    pid_implied: bool = False  # `who` gives the pid, or the link before it is of the same process.
    depth: int = 0
    waits_for: list[int] = []  # Positions in the chain.


class RankGroup(Struct, kw_only=True):
    """Ranks of one host that are in the same state."""

    host: str | None
    ranks: list[int]
    state: RankState
    code: str | None = None


class Attempt(Struct, kw_only=True):
    number: int
    verdict: Verdict
    cause: str | None
    culprit_ranks: list[int]
    headline: str


class Survey(Struct, kw_only=True):
    """What the jobs of one folder have in common."""

    headline: str
    order: list[str]  # Their names, oldest first.
    nodes: dict[str, str]  # For each job that went wrong, where it did, if its log says.
    repeated_causes: dict[str, int]
    repeated_nodes: dict[str, int]


class Report(Result, kw_only=True):
    verdict: Verdict
    headline: str
    cause: str | None = None
    first_wait: str | None = None  # What the rank at the end of the waits is itself waiting in.
    last_wait: str | None = None  # What the last worker, thread or child on its path is blocked in.
    culprit_ranks: list[int] = []
    stalled_seconds: float | None = None
    proof: Proof | None = None  # Of a live job that is `hung`. None: it may only be waiting for work.
    lasting: bool = False  # The standstill is permanent, or has a proof and is over a minute old.
    step_seconds: float | None = None  # Of a job that is running, where its steps could be told.
    timeout_seconds: float | None = None  # The job's own collective timeout.
    watchdog_seconds: float | None = None  # How long until that timeout fires.
    restart_helps: bool | None = None
    finish_logged: bool = False  # The job failed, but its log also shows that the work finished.
    suspended: bool = False  # Every rank is stopped, as by Ctrl-Z or `scontrol suspend`.
    at_terminal: bool = False  # A prompt waits on a terminal, where somebody may yet answer.
    phase: str | None = None  # The checkpoint or compile that a progressing job is inside.
    state: JobState | None = None  # Of a live job that is neither at work nor hung, or is not there.
    job: str | None = None
    overview: Overview | None = None
    last_output: LastOutput | None = None
    stage: Stage | None = None  # How far the job had got where its log ends, failures aside.
    stopped: bool = False  # It failed only in that somebody ended it.
    last_lines: list[Citation] = []  # Of one log in which nothing went wrong.
    ranks_seen: int = 0
    world_size: int | None = None
    chain: list[Link] = []
    start: list[StartRow] = []  # Where the nodes do not all meet: how far each has come.
    rank_groups: list[RankGroup] = []
    evidence_index: int = 0  # Which of the jobs or attempts that were judged together it is about.
    attempts: list[Attempt] = []  # Every attempt, where the input holds several.
    other_jobs: "list[Report]" = []  # The node's other jobs, when no pid was given; or the folder's.
    survey: Survey | None = None  # Where files of several jobs were read together.

    @property
    def went_wrong(self) -> bool:
        return self.verdict in ("hung", "failed") and not self.stopped

    @property
    def cannot_go_on(self) -> bool:
        """Whether a live job is proven to be stuck. Only then is its standstill called a problem."""
        return self.verdict == "hung" and self.proof is not None and not self.suspended

    @property
    def only_stops(self) -> bool:
        """Whether it is about a log that leaves off at work or idle, with nothing against the job."""
        return (
            self.verdict == "unclear" and self.stage in ("working", "idle") and not (self.cause or self.chain)
        )

    @property
    def exit_status(self) -> Exit:
        if self.verdict in ("hung", "failed"):
            return Exit.PROBLEM
        return Exit.UNCLEAR if self.verdict == "unclear" else Exit.OK
