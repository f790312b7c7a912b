"""Judge a node's jobs from their reports, for `check`. Each job is known by the pid of its first rank."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from gpudoctor.model.checkup import Check, Measure
from gpudoctor.model.commands import as_typed
from gpudoctor.model.findings import Finding, Gap
from gpudoctor.model.report import Report
from gpudoctor.model.wording import count, duration


def worth_watching(reports: Iterable[Report], hang_after: float, seconds_left: float) -> bool:
    """Whether a stall that is younger than `hang_after` could reach that age in the time left."""
    ages = [report.stalled_seconds or 0 for report in reports if report.cannot_go_on]
    return any(0 < hang_after - age <= seconds_left for age in ages)


def judge_jobs(reports: Mapping[int, Report], gaps: Sequence[Gap], hang_after: float) -> Check:
    """The `jobs` line."""
    findings = [
        _finding(pid, report, hang_after) for pid, report in reports.items() if report.verdict == "hung"
    ]
    unclear = [pid for pid, report in reports.items() if report.verdict == "unclear"]
    # A job that is merely idle is unclear too, but then nothing was hidden from us.
    all_gaps = [*gaps, *(gap for pid in unclear for gap in reports[pid].gaps)]
    if not reports:
        return Check.of("jobs", "no training job is running", gaps=all_gaps, kind="no-job")
    moving = sum(report.verdict == "progressing" for report in reports.values())
    check = Check.of(
        "jobs", f"{count(moving, 'job')} progressing", findings, all_gaps, measures=_measures(reports)
    )
    if unclear and check.status == "ok":
        check.status, check.kind, check.command = "note", "maybe-idle", _why_hang(unclear[0])
        quiet = f"{count(len(unclear), 'job')} showed no progress, and may be idle or in a long step"
        check.summary = f"{check.summary}; {quiet}" if moving else quiet
    return check


def _measures(reports: Mapping[int, Report]) -> list[Measure]:
    return [
        Measure("job_stalled_seconds", report.stalled_seconds, {"pid": str(pid), "program": report.job or ""})
        for pid, report in reports.items()
        if report.verdict == "hung" and not report.suspended and report.stalled_seconds is not None
    ]


def _finding(pid: int, report: Report, hang_after: float) -> Finding:
    seconds = report.stalled_seconds or 0.0
    return replace(
        report.findings[0],
        severity="error" if report.cannot_go_on and seconds >= hang_after else "info",
        summary=f"{report.job} has stood still for at least {duration(seconds)}: {report.headline}",
        commands=[_why_hang(pid)],
    )


def _why_hang(pid: int) -> str:
    return as_typed(["gpudoctor", "why-hang", str(pid)])
