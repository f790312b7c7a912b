"""What `why-hang` and `explain` say about a job's speed. The rules are loaded only for a job that has one."""

from collections.abc import Sequence

from gpudoctor.model.evidence import Evidence
from gpudoctor.model.report import Report
from gpudoctor.model.slowness import Judged

_MOST_TRACKS_FOR_A_NOTE = 512  # Beside a hang, a straggler is not worth seconds of searching.


def add_paces(reports: Sequence[Report], jobs: Sequence[Evidence]) -> None:
    """Give each progressing job's report its step time, and a note on any straggler."""
    for report, job in zip(reports, jobs, strict=True):
        if report.verdict == "progressing":
            from gpudoctor.diagnose.slowness.history import add_pace

            add_pace(report, job)


def speed_in_files(report: Report, jobs: Sequence[Evidence]) -> list[Judged]:
    """Verdicts on speed that are to replace the files' `report`, the worst first. Otherwise it may gain a note."""
    job = jobs[report.evidence_index] if jobs else Evidence()
    if job.window and not job.profiled:
        reports = [report, *report.other_jobs]
        add_paces(reports, [jobs[one.evidence_index] for one in reports])
        return []
    if report.verdict == "failed" or not (job.profiled or any(track.history for track in job.tracks)):
        return []
    from gpudoctor.diagnose.slowness.history import note_earlier_straggler
    from gpudoctor.diagnose.verdict.speed import judge_history, judge_speed, most_costly

    if job.profiled:
        return most_costly([judge_speed(one) for one in jobs if one.profiled])
    if report.verdict != "hung":
        return list(filter(None, [judge_history(job, report)]))
    if len(job.tracks) <= _MOST_TRACKS_FOR_A_NOTE:
        note_earlier_straggler(report, job)
    return []
