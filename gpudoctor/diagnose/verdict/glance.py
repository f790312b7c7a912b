"""Put together what the judges of hangs, speed, memory and nodes make of one short look.

Seconds can show that something is wrong, but not that a job is well. So what they only suggest is a suspicion, and
what they cannot show is a question, each with the command that settles it.
"""

import os
from collections.abc import Hashable, Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import replace

from gpudoctor.diagnose.memory.outlook import PoolView, view_pools
from gpudoctor.diagnose.memory.pressure import fullness, pressure_on
from gpudoctor.diagnose.slowness.history import add_pace
from gpudoctor.diagnose.slowness.unjudged import NO_CAUSE
from gpudoctor.diagnose.timing.gpu_loads import gpu_loads, load_gaps
from gpudoctor.diagnose.verdict.judge import judge
from gpudoctor.diagnose.verdict.live import seconds_worth_waiting
from gpudoctor.diagnose.verdict.memory import judge_memory
from gpudoctor.diagnose.verdict.standstill import LASTING_SECONDS
from gpudoctor.model.checkup import Check
from gpudoctor.model.commands import as_typed
from gpudoctor.model.evidence import Evidence
from gpudoctor.model.findings import Finding, Gap
from gpudoctor.model.glance import Glance, GlanceVerdict, Headroom, JobGlance, Question, Sighting, Trouble
from gpudoctor.model.hosts import host_list
from gpudoctor.model.report import Report
from gpudoctor.model.structs import copy_as
from gpudoctor.model.wording import count, duration, listing, percent

_MOSTLY_IDLE = 0.5
_SOON = 600.0
_LONGER_WINDOW = "30"
_GPU_FAULTS = ("driver", "xids")  # These lines of `check` come before the jobs, whose hangs they may explain.
_NO_OUTPUT = Gap("whether the loss is NaN", "the job prints to no file", "read its terminal")
_STATES = {
    "progressing": "the job is progressing",
    "hung": "the job stands still",
    "unclear": "the job showed no progress",
    "failed": "the job has failed",
    "starting": "the job is starting",
    "idle": "the job waits for work",
    "dead": "the job is dead",
}


class Scope(NamedTuple):
    """What the user asked about."""

    pid: int | None = None
    nodes: Sequence[str] = ()  # The options that name other nodes, as typed.

    def command(self, name: str, pid: int | None, *options: str) -> str:
        """On other nodes a pid means something only if the user gave it."""
        pid = self.pid if self.nodes else pid
        return as_typed(["gpudoctor", name, *([str(pid)] if pid else []), *self.nodes, *options])

    def command_for_nodes(self, name: str) -> str:
        return as_typed(["gpudoctor", name, *self.nodes])


class _JudgedJob(NamedTuple):
    row: JobGlance
    troubles: list[Trouble]
    gaps: list[Gap]

    @property
    def urgency(self) -> tuple[bool, bool, bool, bool]:
        report, severities = self.row.report, {one.severity for one in self.troubles}
        return not report.lasting, "error" not in severities, report.verdict != "hung", not severities


def judge_glance(seen: Sighting, scope: Scope) -> Glance:
    jobs = sorted((_judge_job(job, scope) for job in seen.jobs), key=lambda job: job.urgency)
    rows, checks = [job.row for job in jobs], seen.checkup.checks
    troubles = [
        *_node_troubles([check for check in checks if check.name in _GPU_FAULTS], scope),
        *(trouble for job in jobs for trouble in job.troubles),
        *_node_troubles([check for check in checks if check.name not in _GPU_FAULTS], scope),
    ]
    troubles.sort(key=lambda trouble: trouble.severity != "error")
    drivers = [check.kind for check in checks if check.name == "driver"]
    no_gpu = bool(drivers) and set(drivers) == {"no-gpu"}
    # Whoever names a job does not ask about its node, and a machine with no job and no GPU has nothing to hide.
    asks_about_node = scope.pid is None and (bool(rows) or not no_gpu)
    is_blind = bool(seen.gaps) or (asks_about_node and any(check.status == "unknown" for check in checks))
    verdict = _verdict(troubles, is_blind or any(row.report.verdict == "unclear" for row in rows))
    gaps = [*seen.gaps, *(gap for job in jobs for gap in job.gaps), *seen.checkup.gaps]
    return Glance(
        verdict=verdict,
        headline=_headline(rows, troubles, no_gpu, is_blind, scope),
        findings=troubles,
        gaps=list(dict.fromkeys(gaps)),
        jobs=rows,
        checks=checks,
        no_gpu=no_gpu,
        questions=list(_questions(rows, troubles, no_gpu, scope)),
    )


def _verdict(troubles: Sequence[Trouble], is_in_doubt: bool) -> GlanceVerdict:
    if any(trouble.severity == "error" for trouble in troubles):
        return "problem"
    return "unclear" if troubles or is_in_doubt else "nothing-found"


def _judge_job(evidence: Evidence, scope: Scope) -> _JudgedJob:
    report, pid = judge(evidence), _first_pid(evidence)
    views = sorted(view_pools(evidence), key=fullness, reverse=True)
    loads = gpu_loads(evidence).values()
    busy = round(1 - fmean(load.idle() for load in loads), 3) if loads else None
    troubles = [
        *_standstill(report, evidence, scope, pid),
        *_notes(report),
        *_memory(evidence, views, scope.command("why-oom", pid)),
    ]
    gaps = report.gaps + load_gaps(evidence)
    if report.verdict == "progressing":
        troubles += _slowness(report, evidence, busy, scope.command("why-slow", pid))
        gaps += [] if evidence.output else [_NO_OUTPUT]
    for trouble in troubles:
        trouble.job = evidence.job
    row = JobGlance(
        program=evidence.program,
        pid=pid,
        hosts=[node.host for node in evidence.nodes if node.answered],
        step_seconds=report.step_seconds,
        gpu_busy=busy,
        headroom=[_headroom(view) for view in views if view.pool.limit],
        report=report,
    )
    return _JudgedJob(row, troubles, gaps)


def _problem(finding: Finding, command: str) -> Trouble:
    return copy_as(Trouble, finding, severity="error", command=command)


def _suspicion(finding: Finding, command: str, why_look: str) -> Trouble:
    """The finding's own fix is left out, since there may be nothing to mend."""
    return copy_as(Trouble, finding, severity="warning", command=command, remedy=why_look, commands=[])


def _standstill(report: Report, evidence: Evidence, scope: Scope, pid: int | None) -> Iterator[Trouble]:
    if report.verdict == "progressing" or report.state == "idle":
        return
    finding = replace(report.findings[0], evidence=_last_place(report) or report.findings[0].evidence)
    why_hang = scope.command("why-hang", pid)
    if report.state == "dead":
        yield _problem(finding, scope.command_for_nodes("fds"))
    elif report.lasting and not report.suspended:
        yield _problem(finding, why_hang)
    elif report.suspended or (report.verdict == "hung" and (report.stalled_seconds or 0) > LASTING_SECONDS):
        # Somebody may mean it to stand still, and no longer look will tell.
        yield copy_as(Trouble, finding, severity="warning", command=why_hang)
    elif report.cannot_go_on and not seconds_worth_waiting(evidence):
        finding.inferred = ["a pause would look the same, so look again before you cancel", *finding.inferred]
        yield _problem(finding, why_hang)
    else:
        longer = scope.command("why-hang", pid, "--window", _LONGER_WINDOW)
        yield _suspicion(finding, longer, "A longer look may tell a hang from a pause.")


def _last_place(report: Report) -> list[str]:
    """Where the waits end, such as "worker opens /data/7.tar, at data.py:31"."""
    ends = [link for link in report.chain if not link.victim]
    if not ends:
        return []
    end = ends[-1]
    subject = next((link.who for link in reversed(ends) if link.who != "it"), end.who)
    place = f", at {os.path.basename(end.file)}:{end.line}" if end.file and end.line else ""
    return [f"{subject} {end.doing}{place}"]


def _notes(report: Report) -> Iterator[Trouble]:
    """What the job's output shows beside its verdict, such as a loss that is NaN."""
    for note in report.findings[report.verdict != "progressing" :]:
        if note.severity != "info":
            yield _problem(note, as_typed(["gpudoctor", "causes", note.code]))


def _memory(evidence: Evidence, views: Sequence[PoolView], command: str) -> Iterator[Trouble]:
    pressed = (pressure_on(view, many_nodes=len(evidence.nodes) > 1) for view in views)
    if tightest := next(filter(None, pressed), None):
        yield _problem(tightest, command)
    report = judge_memory(evidence).report
    if report.seconds_left is not None and (report.verdict == "growing" or report.seconds_left < _SOON):
        why_look = "Loading and warming up look the same. A longer look tells, and names what holds a leak."
        yield _suspicion(replace(report.findings[0], inferred=[]), command, why_look)


def _slowness(report: Report, evidence: Evidence, busy: float | None, command: str) -> Iterator[Trouble]:
    why_look, earlier = "A longer look shows where the time goes.", len(report.findings)
    add_pace(report, evidence)
    for straggler in report.findings[earlier:]:
        summary = straggler.summary.partition("; ")[0]  # The rest names the command.
        yield _suspicion(replace(straggler, summary=summary), command, why_look)
    if busy is not None and busy <= _MOSTLY_IDLE:
        summary = f"its GPUs were idle for {percent(1 - busy)} of {duration(evidence.window or 0.0)}"
        yield Trouble(code=NO_CAUSE, severity="warning", summary=summary, remedy=why_look, command=command)


def _first_pid(evidence: Evidence) -> int | None:
    own = [member for member in evidence.members if not member.outsider]
    return next((member.pid for member in sorted(own, key=lambda member: member.role != "rank")), None)


def _headroom(view: PoolView) -> Headroom:
    pool, limit = view.pool, view.pool.limit or 0
    free = max(0, round(limit * (1 - fullness(view))))
    return Headroom(pool=pool.kind, host=view.use.host, gpu=pool.gpu, limit=limit, free=free)


def _node_troubles(checks: Sequence[Check], scope: Scope) -> Iterator[Trouble]:
    """One for all the nodes that have the same problem."""
    alike: dict[Hashable, list[Check]] = {}
    for check in checks:
        if check.status == "problem":
            alike.setdefault(check.group, []).append(check)
    for first, *others in alike.values():
        like = f"; the like on {host_list(other.host or '' for other in others)}" if others else ""
        finding = replace(first.findings[0], summary=first.summary + like)
        yield _problem(finding, scope.command_for_nodes("fds" if first.name == "memory" else "check"))


def _headline(
    jobs: Sequence[JobGlance], troubles: Sequence[Trouble], no_gpu: bool, is_blind: bool, scope: Scope
) -> str:
    problems = sum(trouble.severity == "error" for trouble in troubles)
    numbers = {"problem": problems, "suspicion": len(troubles) - problems}
    found = listing(count(number, noun) for noun, number in numbers.items() if number)
    if jobs:
        moving = sum(job.report.verdict == "progressing" for job in jobs)
        state = f"{moving:,} of {len(jobs):,} jobs {'is' if moving == 1 else 'are'} progressing"
        if len(jobs) == 1:
            state = _STATES[jobs[0].report.state or jobs[0].report.verdict]
        unseen = "nothing wrong in what could be seen" if is_blind else "nothing wrong shows in a short look"
        return f"{state}; {found or unseen}"
    place = "those nodes" if scope.nodes else "this node"
    state = (
        f"no training job could be seen on {place}" if is_blind else f"no training job is running on {place}"
    )
    if no_gpu and not is_blind:
        state += ", and there is no GPU"
    return f"{state}; {found}" if found else state


def _questions(
    jobs: Sequence[JobGlance], troubles: Sequence[Trouble], no_gpu: bool, scope: Scope
) -> Iterator[Question]:
    moving = [job for job in jobs if job.report.verdict == "progressing"]
    pid, subject = (moving[0].pid, "it") if len(moving) == 1 else (scope.pid, "a job")
    if moving and len(moving) == 1 < len(jobs):
        subject = moving[0].program or "a job"
    questions = []
    if moving:
        questions.append(Question(f"Is {subject} slower than it should be?", scope.command("why-slow", pid)))
        questions.append(Question(f"Does {subject} leak memory?", scope.command("why-oom", pid)))
    for idle in [job for job in jobs if job.report.state == "idle"][:1]:
        longer = scope.command("why-hang", idle.pid, "--window", _LONGER_WINDOW)
        questions.append(Question(f"Does {idle.program or 'the idle job'} ever work?", longer))
    if not no_gpu and scope.pid is None:
        questions.append(Question("Are the links, CUDA and limits sound?", scope.command_for_nodes("check")))
    given = {trouble.command for trouble in troubles}
    return (question for question in questions if question.command not in given)
