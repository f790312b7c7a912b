"""How long to put up with a job that stands still."""

from typing import Literal

from gpudoctor.model.report import Report
from gpudoctor.model.supervision import DEFAULT_HANG_AFTER, Plan

Standstill = Literal["hung", "unclear", "suspended", "prompt", "phase"]

_SECONDS_BEFORE_WATCHDOG = 60.0
_LONGEST_PAUSE = 30.0  # Seeing a hang this late still ends it before NCCL's watchdog does.
_LONGEST_LOOK = 30.0
_LIVELIEST_LAST = ("hung", "unclear", "progressing")


def pause_between_looks(plan: Plan) -> float:
    limits = [limit for limit in (plan.hang_after, plan.stall_limit) if limit is not None]
    return min([_LONGEST_PAUSE, *(limit * _LONGEST_PAUSE / DEFAULT_HANG_AFTER for limit in limits)])


def main_job(reports: list[Report]) -> Report:
    """A script may start other programs beside its training. Among equals, any that moves speaks for all."""
    return max(reports, key=lambda report: (report.ranks_seen, _LIVELIEST_LAST.index(report.verdict)))


class Patience:
    """Follows the verdicts on one attempt."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._last_look: float | None = None
        self._job_timeout = 0.0
        self._hung_seconds = 0.0
        self._still_seconds = 0.0
        self.standstill: Standstill | None = None

    def note(self, report: Report, now: float, window: float = 0.0) -> None:
        # Time in which we were suspended ourselves counts for nothing.
        elapsed = min(
            now - (now if self._last_look is None else self._last_look), _LONGEST_PAUSE + _LONGEST_LOOK
        )
        before, self.standstill, self._last_look = self.standstill, _standstill(report), now
        self._job_timeout = report.timeout_seconds or self._job_timeout
        self._still_seconds = self._still_seconds + elapsed if before and self.standstill else 0.0
        hung = self._hung_seconds + elapsed if before == self.standstill == "hung" else window
        # The engine's own clock starts again when anything has moved between two looks.
        self._hung_seconds = min(hung, report.stalled_seconds or 0.0)

    def start_again(self) -> None:
        self.standstill = None

    @property
    def seconds(self) -> float:
        """How long the present standstill has lasted."""
        return self._hung_seconds if self.standstill == "hung" else self._still_seconds

    @property
    def hang_after(self) -> float:
        if self._plan.hang_after is not None:
            return self._plan.hang_after
        return max(DEFAULT_HANG_AFTER, self._job_timeout - _SECONDS_BEFORE_WATCHDOG)

    @property
    def limit(self) -> float | None:
        return self.hang_after if self.standstill == "hung" else self._plan.stall_limit

    @property
    def exhausted(self) -> bool:
        return self.standstill is not None and self.limit is not None and self.seconds >= self.limit

    @property
    def worth_telling(self) -> bool:
        """A hang is announced early, so that people can look. The rest may be ordinary work."""
        if self.standstill == "hung":
            return self.seconds >= min(self.hang_after / 2, _SECONDS_BEFORE_WATCHDOG)
        return self.standstill is not None and self.seconds >= self.hang_after


def _standstill(report: Report) -> Standstill | None:
    if report.suspended:
        return "suspended"
    if report.at_terminal:
        return "prompt"
    if report.verdict == "hung":
        return "hung"
    if report.phase:
        return "phase"
    return "unclear" if report.verdict == "unclear" else None
