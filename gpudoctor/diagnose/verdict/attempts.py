"""One report for files that hold several attempts of a job."""

from collections.abc import Sequence

from gpudoctor.diagnose.verdict.judge import judge, most_urgent
from gpudoctor.model.evidence import Evidence
from gpudoctor.model.report import Attempt, Report


def judge_attempts(attempts: Sequence[Evidence]) -> Report:
    """The latest attempt that went wrong, with a line for each of the others."""
    reports = [judge(one) for one in attempts or [Evidence()]]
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
