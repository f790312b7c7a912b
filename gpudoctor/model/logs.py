"""What one attempt's logs say."""

from typing import Literal, NamedTuple

from msgspec import Struct

from gpudoctor.model.evidence import Evidence
from gpudoctor.model.findings import Citation
from gpudoctor.model.stacks import Frame

Weight = Literal[
    "cause",  # A failure that explains itself.
    "vague",  # A failure of the process's own that a better line may explain.
    "outside",  # The scheduler or a person ended the job.
    "timeout",  # The process gave up waiting for others.
    "echo",  # What a process says when another one has failed.
    "wait",  # A wait that was still going on.
    "fallback",  # The job went on without its GPU.
    "hint",  # No failure, but it may explain one.
    "noise",
]


class Event(Struct, kw_only=True, omit_defaults=True, gc=False):
    """A line that matters. What a process repeats is kept once."""

    code: str | None  # None for a failure that does not say why.
    weight: Weight  # Decided when the line is read, and never changed.
    citation: Citation
    detail: str = ""
    superseded: bool = False  # An exception that was being handled when another was raised.
    rank: int | None = None  # Global.
    rank_assumption: str | None = None  # What we took for granted to get `rank` from a local rank.
    host: str | None = None
    pid: int | None = None
    time: float | None = None  # Seconds into the year by the log's own clock; most logs omit year and zone.
    uptime: float | None = None  # The kernel's own clock.
    fatal: bool = False  # An uncaught exception or an exit, as opposed to a line that was merely logged.
    raised: bool = False  # A Python exception.
    repeats: int = 0  # Further appearances with the same speaker, which may be several nameless processes.
    kernel: bool = False  # From the kernel's log, which also covers other jobs.
    status: int | None = None  # The exit status that a launcher saw; minus the signal's number.
    named: list[int] = []  # Ranks that the line itself accuses.
    frame: Frame | None = None
    progress_after: int = 0  # Lines of ordinary progress between its last repeat and the end of its file.
    finish_after: bool = False
    finish_before: bool = False
    clean_exit_after: bool = False
    silence: float | None = None  # Seconds from the last progress to the scheduler's ending the job.
    remedy: str | None = None
    restart_helps: bool | None = None  # Where this line calls for another answer than its cause does.

    @property
    def is_hint(self) -> bool:
        """It ended nothing, but it may explain a death for which there is no better line."""
        return self.weight == "hint" or self.superseded

    @property
    def work_followed(self) -> bool:
        return self.progress_after > 0 or self.finish_after

    @property
    def finish_logged(self) -> bool:
        return self.finish_before or self.finish_after


class LogFacts(Struct, kw_only=True, omit_defaults=True):
    events: list[Event] = []  # File by file, each in its own order.
    ranks: list[int] = []  # The ranks whose output the logs cover.
    waiting: list[int] = []  # Ranks whose counters show an unfinished collective.
    world_size: int | None = None
    launcher_blames: int | None = None
    finished: bool = False
    working: bool = False
    dumped: bool = False  # Stacks were dumped, and no progress followed.
    used_gpu: bool = False
    supervised: bool = False  # gpudoctor itself ran the job.


class AttemptInput(NamedTuple):
    """All that was read about one attempt. The log's events are our reading of it, and are never saved."""

    evidence: Evidence
    log: LogFacts | None = None
