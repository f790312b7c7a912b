"""One report for files that hold several attempts of a job."""

from collections.abc import Sequence

from gpudoctor.diagnose.verdict.judge import judge, most_urgent
from gpudoctor.model.evidence import Evidence
from gpudoctor.model.logs import AttemptInput
from gpudoctor.model.report import Attempt, Report


def judge_attempts(attempts: Sequence[AttemptInput]) -> Report:
    """The latest attempt, with a line for each of the others."""
    reports = [judge(evidence, log) for evidence, log in attempts] or [judge(Evidence())]
    if _are_jobs_side_by_side(attempts):
        return most_urgent(reports)
    # An attempt of which nothing is known has nothing to report.
    known = [index for index, report in enumerate(reports) if report.verdict != "unclear" or report.cause]
    latest = max(known, default=len(reports) - 1)
    chosen = reports[latest]
    chosen.evidence_index = latest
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


def _are_jobs_side_by_side(attempts: Sequence[AttemptInput]) -> bool:
    """Whether these are a node's several jobs, saved in one look, and not attempts of one job."""
    looks = [evidence for evidence, _ in attempts if evidence.window]
    return len({look.job for look in looks}) > len({look.attempt for look in looks})
