"""What `gpudoctor run` is asked to do, what happens on the way, and how it ends."""

from typing import Literal

from msgspec import Struct

from gpudoctor.model.findings import Result
from gpudoctor.model.report import Report, Verdict

DEFAULT_HANG_AFTER = 540.0  # Just before NCCL's watchdog would end the job, and the evidence with it.


class Plan(Struct, kw_only=True, frozen=True):
    command: tuple[str, ...]
    max_restarts: int = 3
    hang_after: float | None = None  # None: the default, or the job's own timeout if that is longer.
    stall_limit: float | None = None  # For a job that stands still without being `hung`; None: no limit.
    restart_delay: float = 1.0
    stop_codes: frozenset[int] = frozenset()
    guard_forks: bool = False
    ras: bool = False  # Ask NCCL's RAS once the job stands still.
    evidence: str | None = None
    notify: tuple[str, ...] = ()  # The command that tells somebody.


class AttemptProgress(Struct, kw_only=True):
    """How far an attempt got, as far as that shows from outside."""

    position: tuple[int, int] | None = None  # The highest epoch and step that it printed.
    checkpoints: frozenset[str] = frozenset()  # Digests of the checkpoint files that it left.
    working_seconds: float = 0.0


class AttemptEnd(Struct, kw_only=True):
    """How one attempt ended."""

    status: int  # As a shell reports it.
    report: Report
    progress: AttemptProgress
    ended_by_us: bool = False
    stop_signal: str | None = None  # The signal that told us to stop.
    rank_statuses: frozenset[int] = frozenset()  # Those that the launcher lists, and hides behind its own.
    obstacle: str | None = None  # Why this node is not fit for another attempt.


class Decision(Struct, frozen=True):
    action: Literal["done", "restart", "stop"]
    reason: str


class AttemptRow(Struct, kw_only=True):
    number: int
    started_at: float
    seconds: float
    status: int
    verdict: Verdict
    cause: str | None
    culprit_ranks: list[int]
    headline: str
    action: Literal["done", "restart", "stop"]
    reason: str


class Supervision(Result, kw_only=True):
    command: list[str]  # With secrets masked.
    evidence: str | None
    attempts: list[AttemptRow] = []
    exit_status: int | None = None  # None until supervision has ended.


class Notice(Struct, frozen=True):
    text: str


RunEvent = Notice | Report | Supervision
