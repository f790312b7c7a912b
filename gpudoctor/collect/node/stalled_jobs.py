"""Look for hung jobs, for `check`."""

import time

from msgspec.structs import replace

from gpudoctor.collect.live.observe import Look, observe_targets
from gpudoctor.collect.live.targets import Targets, find_targets
from gpudoctor.collect.live.watch import watch
from gpudoctor.diagnose.processes.tree import ProcessTree
from gpudoctor.model.checkup import Check, Measure
from gpudoctor.model.evidence import Evidence
from gpudoctor.model.findings import Finding, Gap
from gpudoctor.model.report import Report
from gpudoctor.model.wording import count, duration
from gpudoctor.probes.proc.procfs import ProcFs


def check_jobs(hang_after: float, seconds: float, own_pid: int) -> Check:
    """A job that stands still is watched until `hang_after`, if that takes no more than `seconds`."""
    proc, stop = ProcFs(), time.monotonic() + seconds
    targets = Targets([], {}, [])

    def look(_: object) -> list[Evidence]:
        nonlocal targets
        targets = _targets(proc, own_pid)
        return observe_targets(proc, targets, Look())

    for watched in watch(look):
        pids = [(job.ranks or list(job.places))[0] for job in targets.jobs]
        reports = {pid: one.report for pid, one in zip(pids, watched, strict=True)}
        missing = [
            hang_after - (report.stalled_seconds or 0) for report in reports.values() if _stalled(report)
        ]
        if not any(0 < left <= stop - time.monotonic() for left in missing):
            break
    return _check(reports, targets.gaps, hang_after)


def _targets(proc: ProcFs, own_pid: int) -> Targets:
    """Without the Python in which the CUDA check is importing torch."""
    targets = find_targets(proc, None)
    ours = {process.pid for process in ProcessTree(targets.table).descendants(targets.table[own_pid])}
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
