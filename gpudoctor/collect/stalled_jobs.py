"""Look for hung jobs, for `check`."""

import time
from collections import defaultdict

from msgspec.structs import replace

from gpudoctor.collect.live import Look, observe_targets
from gpudoctor.collect.targets import Targets, find_targets
from gpudoctor.collect.watch import StallClock
from gpudoctor.diagnose.family import Family
from gpudoctor.diagnose.verdict import judge
from gpudoctor.model.checkup import Check, Measure
from gpudoctor.model.findings import Finding, Gap
from gpudoctor.model.report import Report
from gpudoctor.model.wording import count, duration
from gpudoctor.probes.procfs import ProcFs


def check_jobs(hang_after: float, watch: float, own_pid: int) -> Check:
    """A job that stands still is watched until `hang_after`, if `watch` allows for so long."""
    proc, stop = ProcFs(), time.monotonic() + watch
    clocks: dict[int, StallClock] = defaultdict(StallClock)
    while True:
        targets, reports = _targets(proc, own_pid), {}
        for job, evidence in zip(targets.jobs, observe_targets(proc, targets, Look()), strict=True):
            pid = (job.ranks or list(job.places))[0]
            reports[pid] = judge(evidence)
            clocks[pid].update(evidence, reports[pid])
        missing = [
            hang_after - (report.stalled_seconds or 0) for report in reports.values() if _stalled(report)
        ]
        if not any(0 < seconds <= stop - time.monotonic() for seconds in missing):
            return _check(reports, targets.gaps, hang_after)


def _targets(proc: ProcFs, own_pid: int) -> Targets:
    """Without the Python in which the CUDA check is importing torch."""
    targets = find_targets(proc, None)
    ours = {process.pid for process in Family(targets.table).descendants(targets.table[own_pid])}
    return targets._replace(jobs=[job for job in targets.jobs if ours.isdisjoint(job.ranks)])


def _stalled(report: Report) -> bool:
    return report.verdict == "hung" and not report.suspended


def _check(reports: dict[int, Report], gaps: list[Gap], hang_after: float) -> Check:
    findings = [
        _finding(pid, report, hang_after) for pid, report in reports.items() if report.verdict == "hung"
    ]
    # A job that is merely idle is unclear too, but then nothing was hidden from us.
    gaps = gaps + [gap for report in reports.values() if report.verdict == "unclear" for gap in report.gaps]
    moving = sum(report.verdict == "progressing" for report in reports.values())
    fine = f"{count(moving, 'job')} progressing" if reports else "no training job is running"
    measures = [
        Measure("job_stalled_seconds", report.stalled_seconds, {"pid": str(pid), "program": report.job or ""})
        for pid, report in reports.items()
        if _stalled(report) and report.stalled_seconds is not None
    ]
    check = Check.of("jobs", fine, findings, gaps, measures=measures)
    if check.status == "ok" and (unclear := [pid for pid in reports if reports[pid].verdict == "unclear"]):
        check.status, check.command = "note", f"gpudoctor why-hang {unclear[0]}"
        check.summary += f"; cannot tell whether {count(len(unclear), 'other')} should be moving"
    return check


def _finding(pid: int, report: Report, hang_after: float) -> Finding:
    seconds = report.stalled_seconds or 0.0
    return replace(
        report.findings[0],
        severity="error" if _stalled(report) and seconds >= hang_after else "info",
        summary=f"{report.job} has stood still for at least {duration(seconds)}: {report.headline}",
        commands=[f"gpudoctor why-hang {pid}"],
    )
