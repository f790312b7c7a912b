"""One report for files that hold several attempts of a job."""

from collections.abc import Sequence
from itertools import pairwise

from gpudoctor.diagnose.verdict.judge import judge, most_urgent
from gpudoctor.model.evidence import Evidence
from gpudoctor.model.report import Attempt, Report


def judge_attempts(attempts: Sequence[Evidence]) -> Report:
    """The latest attempt that went wrong, with a line for each of the others."""
    late_output = {id(later) for earlier, later in pairwise(attempts) if _is_late_output(later, earlier)}
    reports = [judge(one) for one in attempts or [Evidence()] if id(one) not in late_output]
    looks = [evidence for evidence in attempts if evidence.window]
    if len({look.job for look in looks}) > len({look.attempt for look in looks}):  # Jobs side by side.
        return most_urgent(reports)
    wrong = [report for report in reports if report.verdict in ("hung", "failed")]
    chosen = (wrong or reports)[-1]
    if len(reports) > 1:
        chosen.attempts = [
            Attempt(
                number=n,
                verdict=one.verdict,
                cause=one.cause,
                culprit_ranks=one.culprit_ranks,
                headline=one.headline,
            )
            for n, one in enumerate(reports)
        ]
    return chosen


def _is_late_output(later: Evidence, earlier: Evidence) -> bool:
    """Buffered output follows the traceback, so "attempt 2" in it can part a failure from its exit status."""
    before, after = (one.log.events if one.log else [] for one in (earlier, later))
    failures = [event for event in after if event.code or event.status]
    bare_exit = bool(failures) and not any(event.code for event in failures)
    return bare_exit and any(event.raised for event in before) and not any(event.status for event in before)
