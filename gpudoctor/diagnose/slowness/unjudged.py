"""The reports on a look that cannot judge a job's speed, each with what to do instead."""

import math
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from gpudoctor.diagnose.slowness.findings import lost_to, summary_of
from gpudoctor.diagnose.slowness.history import lateness_on_cpus, straggler_in, target_of
from gpudoctor.diagnose.slowness.interruptions import Stop, ended_ranks, find_stop
from gpudoctor.diagnose.slowness.loss import WORTH_REPORTING, Loss
from gpudoctor.diagnose.timing.survey import FEWEST_STEPS, Survey, survey_history
from gpudoctor.model.findings import Finding
from gpudoctor.model.report import Report
from gpudoctor.model.slowness import SlowReport
from gpudoctor.model.wording import count, duration, percent, rank_list, seconds_text

NO_CAUSE = "unexplained"
STEPS_WANTED = 20

_LONGEST_WINDOW = 600
_NEARLY = 0.9
_FEWEST_CHANGES = 20  # A stack that changes so often belongs to a loop whose steps are too quick to see.


class NextLook(NamedTuple):
    advice: str  # The end of a sentence.
    commands: list[str]

    @property
    def sentence(self) -> str:
        return f"{self.advice.capitalize()}."


def unclear(why: str, remedy: str = "", *commands: str) -> SlowReport:
    finding = Finding(code=NO_CAUSE, severity="warning", summary=why, remedy=remedy, commands=list(commands))
    return SlowReport(verdict="unclear", headline=why, findings=[finding])


def interrupted(survey: Survey, standstill: Report) -> SlowReport | None:
    """The report on a job that ended or stopped during the look."""
    if ranks := ended_ranks(survey.evidence):
        report = _ended(ranks, survey, standstill)
    elif stop := find_stop(survey):
        report = _stopped(stop, survey)
    else:
        return None
    report.last_output = standstill.last_output
    survey.pace = None  # It would be a mean over time in which the job no longer ran.
    return report


def too_little_seen(survey: Survey, standstill: Report) -> SlowReport | None:
    """The report on a look that was too short. The recorder's history may already name a suspect."""
    why = _why_too_little_was_seen(survey, standstill)
    if why is None:
        return None
    earlier = survey_history(survey.evidence)
    if earlier.pace and not survey.pace:
        survey.pace = earlier.pace._replace(steps=0)
    look = next_look(survey)
    report = unclear(why, look.sentence, *look.commands)
    finding = report.findings[0]
    if not survey.uses_gpus and (loss := straggler_in(earlier)):
        report.culprit_ranks = loss.culprits
        finding.evidence.append(f"by the flight recorder's history, {summary_of(loss, earlier)}")
    if standstill.verdict != "progressing":
        finding.remedy = f"See whether it is hung. If it is not, {look.advice}."
        finding.commands.insert(0, _why_hang(survey))
    return report


def cpus_alone(survey: Survey, losses: Sequence[Loss]) -> SlowReport:
    """The report on a job that uses GPUs, when only its CPUs were seen. Nothing is blamed, and nothing cleared."""
    large = [loss for loss in losses if loss.share >= WORTH_REPORTING]
    if survey.timelines:
        report = unclear(
            "how busy the job's GPUs are was not seen, and only that shows whether time is lost",
            "If the GPUs are often idle, begin with the functions above. If they are busy, those cost nothing.",
        )
        seen = [
            f"the CPUs give up {percent(loss.share)} of their time {lost_to(loss, survey)}" for loss in large
        ]
    else:
        report = unclear(
            "collectives alone do not show whether a job on GPUs loses time",
            "Run `gpudoctor why-slow` on the live job, with leave to read its stacks.",
        )
        seen = [lateness_on_cpus(loss, survey) for loss in large[:1] if survey.pace]
    report.findings[0].evidence = seen
    if seen:
        report.findings[0].inferred = ["a CPU runs ahead of its GPU, so that may cost nothing"]
    return report


def clock_or_straggler(survey: Survey) -> SlowReport | None:
    """The report on dumps in which a rank is late, unless its clock is ahead."""
    if not survey.pace or survey.pace.steps < FEWEST_STEPS:
        return None
    least = WORTH_REPORTING * survey.pace.step_seconds
    if not (ranks := [rank for rank, seconds in survey.clocks.doubtful.items() if seconds >= least]):
        return None
    late = seconds_text(max(survey.clocks.offsets[rank] for rank in ranks))
    why = f"the calls of {rank_list(ranks)} are timed {late} after the others', which may be only a clock's doing"
    return unclear(why, "Compare the nodes' clocks, or run `gpudoctor why-slow` on the live job.")


def next_look(survey: Survey) -> NextLook:
    """How to see more steps than this look did."""
    seen = survey.evidence.window or 0.0
    if seen >= _NEARLY * _LONGEST_WINDOW:
        return NextLook("time more steps from inside the job, since no look lasts longer than this", [])
    enough = STEPS_WANTED * survey.pace.step_seconds if survey.pace else 0.0
    window = min(_LONGEST_WINDOW, 10 * math.ceil(max(enough, 4 * seen) / 10))
    command = ["gpudoctor", "why-slow", *target_of(survey.evidence), "--window", str(window)]
    return NextLook("look for longer", [shlex.join(command)] if seen else [])


def _ended(ranks: list[int], survey: Survey, standstill: Report) -> SlowReport:
    is_over = not any(member.role == "rank" for member in survey.evidence.members)
    who = "the job" if is_over else rank_list(ranks)
    report = unclear(
        f"{who} ended during the look", "To learn why, run `gpudoctor explain` on the job's log."
    )
    report.state = "dead" if is_over else None
    if standstill.last_output and len(survey.evidence.nodes) == 1:
        report.findings[0].commands = [shlex.join(["gpudoctor", "explain", standstill.last_output.file])]
    return report


def _stopped(stop: Stop, survey: Survey) -> SlowReport:
    look = next_look(survey)
    report = unclear(
        f"the job stopped during the look: for the last {duration(stop.seconds)}, {stop.sign}",
        f"See whether it is hung. If it was only a long pause, {look.advice}.",
        _why_hang(survey),
        *look.commands,
    )
    report.stalled_seconds = round(stop.seconds, 1)
    if line := stop.line:
        report.findings[0].evidence.append(f"it stands in {line.function}, at {line.file}:{line.line}")
    return report


def _why_too_little_was_seen(survey: Survey, standstill: Report) -> str | None:
    window, pace = duration(survey.evidence.window or 0.0), survey.pace
    if not survey.rounds:
        return "neither the job's stacks nor its collectives could be read"
    if pace:
        return (
            None
            if pace.steps >= FEWEST_STEPS
            else f"{window} held only {count(pace.steps, 'step')}, too few to judge"
        )
    progresses = standstill.verdict == "progressing"
    if progresses and survey.sees_gpus:  # A CPU that is far ahead hardly leaves the call that it blocks in.
        return None
    if max(one.change_count for one in survey.timelines.values()) < _FEWEST_CHANGES:
        return f"no step was seen in {window}"
    if not (progresses or _goes_round_a_loop(survey)):
        return f"the job runs, but no step was seen in {window}"
    return None


def _goes_round_a_loop(survey: Survey) -> bool:
    """Whether a rank comes back to the same stacks again and again, as one that is starting up does not."""
    return any(one.change_count >= 2 * len(one.stacks) for one in survey.timelines.values())


def _why_hang(survey: Survey) -> str:
    return shlex.join(["gpudoctor", "why-hang", *target_of(survey.evidence)])
