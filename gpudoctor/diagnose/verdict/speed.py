"""Slow, fine, hung or unclear: the verdict on a job's speed."""

from collections.abc import Sequence
from statistics import fmean

from gpudoctor.causes import slow_codes as codes
from gpudoctor.causes.findings import make_finding
from gpudoctor.diagnose.explanation.next_look import how_to_see_the_rest
from gpudoctor.diagnose.links.of_a_job import link_findings
from gpudoctor.diagnose.slowness.attribution import find_losses
from gpudoctor.diagnose.slowness.findings import coverage_of, finding_of, further_finding
from gpudoctor.diagnose.slowness.gpus import slow_gpus
from gpudoctor.diagnose.slowness.history import straggler_in
from gpudoctor.diagnose.slowness.loss import WORTH_REPORTING, Loss
from gpudoctor.diagnose.slowness.odd_ranks import odd_rank_loss
from gpudoctor.diagnose.slowness.tables import detail_of, rank_shares
from gpudoctor.diagnose.slowness.unjudged import (
    NO_CAUSE,
    STEPS_WANTED,
    clock_or_straggler,
    cpus_alone,
    interrupted,
    next_look,
    too_little_seen,
    unclear,
)
from gpudoctor.diagnose.timing.gpu_loads import load_gaps
from gpudoctor.diagnose.timing.survey import (
    Survey,
    is_pipeline,
    survey_history,
    survey_profile,
)
from gpudoctor.diagnose.timing.time_spent import time_spent
from gpudoctor.diagnose.verdict.judge import judge
from gpudoctor.model.evidence import Evidence
from gpudoctor.model.findings import Finding, Gap
from gpudoctor.model.report import Report
from gpudoctor.model.slowness import Judged, SlowDetail, SlowReport
from gpudoctor.model.structs import copy_as
from gpudoctor.model.wording import percent, rank_list

_BY_URGENCY = ("hung", "slow", "unclear", "fine")
_ONE_EPISODE = 1.5
_OFTEN_IDLE, _MOSTLY_IDLE = 0.15, 0.5
_UNEQUAL = 2 * WORTH_REPORTING  # Between the busy shares of two GPUs.
_SHORTEN_THE_FUNCTIONS = "If the job is slower than it should be, begin with the functions above."
_FEED_THE_GPU = (
    "The GPU waits while the CPU runs the functions above. Make them cheaper, or move them to a DataLoader or a "
    "thread. If the time goes in launching small kernels, try larger batches, torch.compile or CUDA graphs."
)
_OUT_OF_SIGHT = (
    "A busy GPU may still run slow kernels. If the job is slower than it should be, record a few steps with "
    "torch.profiler or Nsight Systems."
)
# The recorder's times are the CPU's, and a collective ends on all its ranks together. So nothing else shows it.
_WAITS_ON_GPUS = Gap(
    "whether the GPUs wait for a rank with more work, or for the network",
    "a GPU that waits in NCCL looks as busy as one that computes",
    "run torch.profiler on every rank. The others wait for the rank with the least time in NCCL's kernels; "
    "if all spend long there, suspect the network",
)


def judge_speed(evidence: Evidence) -> Judged:
    """The verdict on a job that was profiled."""
    standstill = judge(evidence)
    if standstill.verdict == "hung":
        return Judged(as_slow_report(standstill), SlowDetail())
    survey = survey_profile(evidence)
    report = (
        interrupted(survey, standstill) or too_little_seen(survey, standstill) or _weigh(survey, standstill)
    )
    return _completed(report, survey, standstill)


def judge_history(evidence: Evidence, standstill: Report) -> Judged | None:
    """The verdict on flight-recorder dumps, if they show that a rank is late."""
    survey = survey_history(evidence)
    if loss := straggler_in(survey):
        report = cpus_alone(survey, [loss]) if survey.uses_gpus else _lossy(survey, [loss])
        return _completed(report, survey, standstill)
    if doubt := clock_or_straggler(survey):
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


def _weigh(survey: Survey, standstill: Report) -> SlowReport:
    """The verdict on a job that ran all through the look."""
    losses = find_losses(survey)
    if survey.uses_gpus and not survey.sees_gpus:
        throttled = [loss for loss in losses if loss.cause == codes.GPU_THROTTLED and not loss.places]
        return _lossy(survey, throttled) if throttled else cpus_alone(survey, losses)
    if losses[0].share >= WORTH_REPORTING:
        return _lossy(survey, losses)
    return _hidden_loss(survey, losses[0], standstill) or _fine(survey, losses[0])


def _lossy(survey: Survey, losses: Sequence[Loss]) -> SlowReport:
    worst = losses[0]
    found = worst.estimate
    too_few = _too_few_episodes(worst, survey)
    is_sure = not (too_few or worst.doubt)
    finding = finding_of(worst, survey, "error" if is_sure else "warning")
    finding.inferred += filter(None, [worst.doubt, too_few])
    if too_few:
        look = next_look(survey)
        finding.remedy = f"{look.sentence} If it lasts: {finding.remedy[0].lower()}{finding.remedy[1:]}"
        finding.commands += look.commands
    further = (loss for loss in losses if loss.cause != worst.cause and loss.share >= WORTH_REPORTING)
    return SlowReport(
        verdict="slow" if is_sure else "unclear",
        headline=finding.summary,
        cause=worst.cause,
        culprit_ranks=worst.culprits,
        lost_share=round(found.share, 3),
        lost_share_margin=round(found.margin, 3),
        hot_spots=worst.hot_spots,
        findings=[finding, *(further_finding(loss, worst, survey) for loss in further)],
    )


def _too_few_episodes(loss: Loss, survey: Survey) -> str | None:
    if loss.estimate.episodes < _ONE_EPISODE and len(survey.rounds) > 1:
        return "it happened once while we looked, so how often it does is unknown"
    if loss.estimate.margin - survey.doubt >= loss.share and len(survey.rounds) < STEPS_WANTED // 2:
        return "the steps seen are too few, and too unlike, to be sure"
    return None


def _hidden_loss(survey: Survey, worst: Loss, standstill: Report) -> SlowReport | None:
    """What keeps a job from being `fine`, though no large loss was measured."""
    if not survey.timelines:
        return unclear("no rank holds the others up, but input and pauses do not show without stacks")
    if loss := odd_rank_loss(survey):
        return _lossy(survey, [loss])
    if not (survey.recorded or survey.uses_gpus or is_pipeline(survey)):
        earlier = survey_history(survey.evidence)
        if (loss := straggler_in(earlier)) and loss.culprits:
            return _lossy(earlier, [loss])
    if links := link_findings(survey.evidence):
        return _behind_a_bad_link(links[0])
    if (unseen := (standstill.world_size or 0) - len(survey.timelines)) > 0:
        remedy = how_to_see_the_rest(survey.evidence)
        return unclear(
            f"the ranks seen lose little time to each other, but {unseen:,} more were not seen", remedy
        )
    if (idle := _mean_idle(survey)) >= _MOSTLY_IDLE:
        return unclear(
            f"the job's GPUs are idle {percent(idle)} of the time, and no wait accounts for it", _FEED_THE_GPU
        )
    if any(gpu.speed < 1 for gpu in slow_gpus(survey.evidence)):
        return unclear("a GPU runs below its speed, though that costs little while it has so little to do")
    if worst.share + worst.estimate.margin >= 2 * WORTH_REPORTING and len(survey.rounds) < STEPS_WANTED // 2:
        look = next_look(survey)
        return unclear(
            "no loss shows, but the steps seen are too few to be sure", look.sentence, *look.commands
        )
    return _unequal_gpus(survey)


def _unequal_gpus(survey: Survey) -> SlowReport | None:
    """Ranks that wait on the CPU, as in gloo, leave their GPUs idle. The busiest may work, or spin in NCCL."""
    busy = {rank: 1 - gpu.idle() for rank, gpu in survey.gpus.items()}
    most, least = (pick(busy, key=busy.__getitem__, default=0) for pick in (max, min))
    if not busy or busy[most] - busy[least] < _UNEQUAL:
        return None
    return unclear(
        f"the GPU of rank {most} is busy {percent(busy[most])} of the time, and that of rank {least} only "
        f"{percent(busy[least])}",
        "Compare the kernels of those two ranks with torch.profiler. If one has more work, share it out.",
    )


def _behind_a_bad_link(link: Finding) -> SlowReport:
    report = unclear(f"no rank holds the others up, but {link.summary}", link.remedy, *link.commands)
    report.findings[0].inferred.append(
        "a GPU that waits for a slow link looks busy, so that loss cannot be measured"
    )
    return report


def _fine(survey: Survey, worst: Loss) -> SlowReport:
    headline = f"no loss of {percent(WORTH_REPORTING)} or more shows from outside"
    remedy = _SHORTEN_THE_FUNCTIONS
    has_peers = survey.sees_gpus and len(survey.gpus) > 1
    if survey.sees_gpus:
        headline = f"no wait leaves a GPU idle for {percent(WORTH_REPORTING)} of the time"
        headline += "; waits inside NCCL cannot be seen" if has_peers else ""
        remedy = _FEED_THE_GPU if _mean_idle(survey) >= _OFTEN_IDLE else _OUT_OF_SIGHT
    return SlowReport(
        verdict="fine",
        headline=headline,
        lost_share=round(worst.share, 3),
        lost_share_margin=round(worst.estimate.margin, 3),
        findings=[Finding(code=NO_CAUSE, severity="info", summary=headline, remedy=remedy)],
        gaps=[_WAITS_ON_GPUS] if has_peers else [],
    )


def _mean_idle(survey: Survey) -> float:
    return fmean([gpu.idle() for gpu in survey.gpus.values()] or [0.0])


def _completed(report: SlowReport, survey: Survey, standstill: Report) -> Judged:
    """Add what every report has, whatever its verdict."""
    evidence = survey.evidence
    report.job, report.world_size = evidence.job, standstill.world_size
    report.ranks_seen = standstill.ranks_seen
    report.gaps += (
        standstill.gaps + _collector_gaps(survey, report) + (load_gaps(evidence) if evidence.profiled else [])
    )
    report.ranks, report.time_spent = rank_shares(survey), time_spent(survey.timelines)
    report.gpu_busy = round(1 - _mean_idle(survey), 3) if survey.gpus else None
    if survey.pace:
        report.step_seconds, report.steps_seen = round(survey.pace.step_seconds, 4), survey.pace.steps
    if report.ranks_seen:
        report.findings[0].evidence.append(coverage_of(survey, report.ranks_seen))
    if not any(finding.code == codes.GPU_THROTTLED for finding in report.findings):
        seen = dict.fromkeys(gpu.seen for gpu in slow_gpus(evidence))
        report.findings += [make_finding(codes.GPU_THROTTLED, "warning", text) for text in seen]
    report.findings += [link for link in link_findings(evidence) if link.summary not in report.headline]
    return Judged(report, detail_of(survey, report.culprit_ranks))


def _collector_gaps(survey: Survey, report: SlowReport) -> list[Gap]:
    """An unseen collection matters only where it could be behind the loss."""
    blind = [rank for rank, one in survey.timelines.items() if one.profile.collections is None]
    if not blind or report.cause not in (codes.SLOW_RANK, codes.UNEVEN_WORK, None):
        return []
    fix = "time its pauses from inside, with gc.callbacks"
    return [
        Gap(f"the garbage collector of {rank_list(blind)}", "its state was not found in this Python", fix)
    ]
