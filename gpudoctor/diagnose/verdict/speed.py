"""Slow, fine, hung or unclear: the verdict on a job's speed."""

import math
import shlex
from collections import Counter
from collections.abc import Sequence

from gpudoctor.causes import slow_codes as codes
from gpudoctor.causes.findings import make_finding
from gpudoctor.diagnose.slowness.attribution import find_losses
from gpudoctor.diagnose.slowness.findings import coverage_of, finding_of, summary_of
from gpudoctor.diagnose.slowness.gpus import slow_gpus
from gpudoctor.diagnose.slowness.history import straggler_in, target_of
from gpudoctor.diagnose.slowness.loss import WORTH_REPORTING, Loss
from gpudoctor.diagnose.slowness.odd_ranks import odd_rank_loss
from gpudoctor.diagnose.slowness.survey import (
    FEWEST_STEPS,
    Survey,
    is_pipeline,
    survey_history,
    survey_profile,
)
from gpudoctor.diagnose.slowness.tables import detail_of, rank_shares
from gpudoctor.diagnose.verdict.judge import judge
from gpudoctor.model.evidence import Evidence
from gpudoctor.model.findings import Finding, Gap
from gpudoctor.model.report import Report
from gpudoctor.model.slowness import Judged, SlowDetail, SlowReport
from gpudoctor.model.structs import copy_as
from gpudoctor.model.wording import count, duration, percent, rank_list, seconds_text

_BY_URGENCY = ("hung", "slow", "unclear", "fine")
_STEPS_WANTED = 20
_LONGEST_WINDOW = 600
_FEWEST_CHANGES = 20  # A stack that changes so often belongs to a loop whose steps are too quick to see.
_ONE_LINE_PERCENT = 95
_ONE_EPISODE = 1.5
_LONG_SILENCE = 0.4  # Of the window.
_STEPS_OF_SILENCE = 3
_NO_CAUSE = "unexplained"
_OUT_OF_SIGHT = (
    "A slow kernel or a congested fabric cannot be seen from outside. If the job is slower than it should be, "
    "use torch.profiler or Nsight Systems, and NCCL Inspector for the collectives."
)


def judge_speed(evidence: Evidence) -> Judged:
    """The verdict on a job that was profiled."""
    standstill = judge(evidence)
    survey = survey_profile(evidence)
    if standstill.verdict == "hung" and not _moves_between_lines(survey):
        return Judged(as_slow_report(standstill), SlowDetail())
    if not evidence.profiled:
        gap = Gap(
            "where the ranks spend their time", "a node's gpudoctor is too old", "upgrade it on every node"
        )
        standstill.gaps.append(gap)
    losses = find_losses(survey)
    if doubt := _why_too_little_was_seen(survey, standstill):
        report = _too_little(survey, doubt, standstill)
    elif losses and losses[0].share >= WORTH_REPORTING:
        report = _lossy(survey, losses)
    else:
        report = _without_a_loss(survey, losses, standstill)
    return _completed(report, survey, standstill)


def judge_history(evidence: Evidence, standstill: Report) -> Judged | None:
    """The verdict on flight-recorder dumps, if they show that time is lost."""
    survey = survey_history(evidence)
    if loss := straggler_in(survey):
        return _completed(_lossy(survey, [loss]), survey, standstill)
    if doubt := _clock_or_straggler(survey):
        return _completed(doubt, survey, standstill)
    return None


def most_costly(judged: Sequence[Judged]) -> list[Judged]:
    """A node's jobs, the worst first. Its report carries the others'."""
    for index, one in enumerate(judged):
        one.report.evidence_index = index
    ordered = sorted(
        judged, key=lambda one: (_BY_URGENCY.index(one.report.verdict), -(one.report.lost_share or 0))
    )
    ordered[0].report.other_jobs = [one.report for one in ordered[1:]]
    return ordered


def as_slow_report(report: Report) -> SlowReport:
    """For a report whose verdict is `hung` or `unclear`."""
    return copy_as(SlowReport, report)


def _completed(report: SlowReport, survey: Survey, standstill: Report) -> Judged:
    evidence = survey.evidence
    report.job, report.world_size, report.ranks_seen = (
        evidence.job,
        standstill.world_size,
        standstill.ranks_seen,
    )
    report.gaps = standstill.gaps + _collector_gaps(survey, report)
    report.ranks = rank_shares(survey)
    if survey.pace:
        report.step_seconds, report.steps_seen = round(survey.pace.step_seconds, 4), survey.pace.steps
    report.findings[0].evidence.append(coverage_of(survey, report.ranks_seen))
    if not any(finding.code == codes.GPU_THROTTLED for finding in report.findings):
        seen = dict.fromkeys(gpu.seen for gpu in slow_gpus(evidence))
        report.findings += [make_finding(codes.GPU_THROTTLED, "warning", text) for text in seen]
    return Judged(report, detail_of(survey, report.culprit_ranks))


def _moves_between_lines(survey: Survey) -> bool:
    """Whether a job without collectives keeps changing lines. The two dumps that a hang is judged by can miss that."""
    if survey.evidence.tracks:
        return False
    for timeline in survey.timelines.values():
        lines = Counter[object]()
        for place, seconds in timeline.whole.places.items():
            lines[place.lines] += round(100 * seconds / timeline.seconds)
        if timeline.change_count >= FEWEST_STEPS and max(lines.values(), default=0) <= _ONE_LINE_PERCENT:
            return True
    return False


def _why_too_little_was_seen(survey: Survey, standstill: Report) -> str | None:
    window, pace = survey.evidence.window or 0.0, survey.pace
    if not survey.rounds:
        return "neither the job's stacks nor its collectives could be read"
    if (silence := _silence(survey)) > _LONG_SILENCE * window:
        return f"the job made no collective in the last {duration(silence)}, so it may be stalling"
    if pace and pace.steps < FEWEST_STEPS:
        return f"{duration(window)} held only {count(pace.steps, 'step')}, which is too few to judge"
    if pace is None and max(one.change_count for one in survey.timelines.values()) < _FEWEST_CHANGES:
        return f"no step was seen in {duration(window)}"
    if pace is None and standstill.verdict != "progressing" and not _goes_round_a_loop(survey):
        return f"the job runs, but no step was seen in {duration(window)}"
    return None


def _silence(survey: Survey) -> float:
    """Seconds since the last collective, if the recorder's history has never shown such a pause."""
    tracks = [track for track in survey.evidence.tracks if track.history and track.at]
    if not (tracks and survey.steps):
        return 0.0
    silence = min((track.at or 0.0) - track.history[-1][1] for track in tracks)
    return silence if silence > _STEPS_OF_SILENCE * max(step.seconds for step in survey.steps) else 0.0


def _goes_round_a_loop(survey: Survey) -> bool:
    """Whether it comes back to the same stacks again and again, as a job that is starting up does not."""
    return any(one.change_count >= 2 * len(one.stacks) for one in survey.timelines.values())


def _too_little(survey: Survey, why: str, standstill: Report) -> SlowReport:
    """A longer look is needed. The recorder's history may already name a suspect."""
    earlier = survey_history(survey.evidence)
    finding = Finding(code=_NO_CAUSE, severity="warning", summary=why, remedy="Look for longer.")
    report = SlowReport(verdict="unclear", headline=why, findings=[finding])
    if earlier.pace and not survey.pace:
        survey.pace = earlier.pace._replace(steps=0)
    if loss := straggler_in(earlier):
        report.culprit_ranks = loss.culprits
        finding.evidence.append(f"by the flight recorder's history, {summary_of(loss, earlier)}")
    if standstill.verdict != "progressing" or _silence(survey):
        finding.remedy = "See whether it is hung. If it is not, look for longer."
        finding.commands.append(shlex.join(["gpudoctor", "why-hang", *target_of(survey.evidence)]))
    finding.commands.append(_longer_look(survey))
    return report


def _lossy(survey: Survey, losses: Sequence[Loss]) -> SlowReport:
    worst = losses[0]
    found = worst.estimate
    too_few = _too_few_episodes(worst, survey)
    is_sure = not (too_few or worst.doubt)
    finding = finding_of(worst, survey, "error" if is_sure else "warning")
    finding.inferred += filter(None, [worst.doubt, too_few])
    if too_few:
        finding.remedy = f"Look for longer. If it lasts: {finding.remedy[0].lower()}{finding.remedy[1:]}"
        finding.commands += [_longer_look(survey)] if survey.evidence.window else []
    losses = [worst, *(loss for loss in losses if loss.cause != worst.cause)]
    others = [finding_of(loss, survey, "warning") for loss in losses[1:] if loss.share >= WORTH_REPORTING]
    return SlowReport(
        verdict="slow" if is_sure else "unclear",
        headline=finding.summary,
        cause=worst.cause,
        culprit_ranks=worst.culprits,
        lost_share=round(found.share, 3),
        lost_share_margin=round(found.margin, 3),
        hot_spots=worst.hot_spots,
        findings=[finding, *others],
    )


def _too_few_episodes(loss: Loss, survey: Survey) -> str | None:
    if loss.estimate.episodes < _ONE_EPISODE and len(survey.rounds) > 1:
        return "it happened once while we looked, so how often it does is unknown"
    if loss.estimate.margin - survey.doubt >= loss.share and len(survey.rounds) < _STEPS_WANTED // 2:
        return "the steps seen are too few, and too unlike, to be sure"
    return None


def _without_a_loss(survey: Survey, losses: Sequence[Loss], standstill: Report) -> SlowReport:
    """`fine`, unless a loss could be hiding in what was not seen."""
    if not survey.timelines:
        return _unclear("no rank holds the others up, but input and pauses do not show without stacks")
    if loss := odd_rank_loss(survey):
        return _lossy(survey, [loss])
    if not survey.recorded and (loss := straggler_in(earlier := survey_history(survey.evidence))):
        if loss.culprits and not is_pipeline(survey):
            return _lossy(earlier, [loss])
    if (unseen := (standstill.world_size or 0) - len(survey.timelines)) > 0:
        remedy = "Look at all of the job's nodes, with --slurm-job or --hosts."
        return _unclear(
            f"the ranks seen lose little time to each other, but {unseen:,} more were not seen", remedy
        )
    worst = losses[0].estimate
    headline = f"no loss of {percent(WORTH_REPORTING)} or more shows from outside"
    finding = Finding(code=_NO_CAUSE, severity="info", summary=headline, remedy=_OUT_OF_SIGHT)
    if worst.share + worst.margin >= 2 * WORTH_REPORTING and len(survey.rounds) < _STEPS_WANTED // 2:
        return _unclear(
            "no loss shows, but the steps seen are too few to be sure", command=_longer_look(survey)
        )
    return SlowReport(
        verdict="fine",
        headline=headline,
        lost_share=round(worst.share, 3),
        lost_share_margin=round(worst.margin, 3),
        findings=[finding],
    )


def _clock_or_straggler(survey: Survey) -> SlowReport | None:
    if not survey.pace or survey.pace.steps < FEWEST_STEPS:
        return None
    least = WORTH_REPORTING * survey.pace.step_seconds
    if not (ranks := [rank for rank, seconds in survey.clocks.doubtful.items() if seconds >= least]):
        return None
    late = seconds_text(max(survey.clocks.offsets[rank] for rank in ranks))
    why = f"the calls of {rank_list(ranks)} are timed {late} after the others', which may be only a clock's doing"
    return _unclear(why, "Compare the nodes' clocks, or run `gpudoctor why-slow` on the live job.")


def _unclear(why: str, remedy: str = "", command: str | None = None) -> SlowReport:
    finding = Finding(code=_NO_CAUSE, severity="warning", summary=why, remedy=remedy)
    if command:
        finding.remedy, finding.commands = "Look for longer.", [command]
    return SlowReport(verdict="unclear", headline=why, findings=[finding])


def _longer_look(survey: Survey) -> str:
    enough = _STEPS_WANTED * survey.pace.step_seconds if survey.pace else 0.0
    window = min(_LONGEST_WINDOW, 10 * math.ceil(max(enough, 4 * (survey.evidence.window or 0.0)) / 10))
    return shlex.join(["gpudoctor", "why-slow", *target_of(survey.evidence), "--window", str(window)])


def _collector_gaps(survey: Survey, report: SlowReport) -> list[Gap]:
    """An unseen collection matters only where it could be behind the loss."""
    blind = [rank for rank, one in survey.timelines.items() if one.profile.collections is None]
    if not blind or report.cause not in (codes.SLOW_RANK, codes.UNEVEN_WORK, None):
        return []
    fix = "time its pauses from inside, with gc.callbacks"
    return [
        Gap(f"the garbage collector of {rank_list(blind)}", "its state was not found in this Python", fix)
    ]
