"""Reports for when there is no evidence to judge."""

from gpudoctor.model.findings import Gap
from gpudoctor.model.report import Report


def report_no_job(why: str, gaps: list[Gap]) -> Report:
    """`gaps` say why there may be a job after all."""
    return Report(verdict="unclear", state=None if gaps else "absent", headline=why, gaps=gaps)


def report_success(how: str) -> Report:
    """`how` completes "the job ...", here and below."""
    return Report(verdict="healthy", headline=f"the job {how}")


def report_stop(how: str) -> Report:
    """A job that was told to stop has neither failed nor finished."""
    return Report(verdict="unclear", headline=f"the job {how}")


def report_unread_failure(how: str, why_unread: str) -> Report:
    gap = Gap("the job's output", why_unread, "run `gpudoctor explain` on the job's log")
    return Report(verdict="failed", headline=f"the job {how}", gaps=[gap])
