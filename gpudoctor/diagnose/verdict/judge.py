"""From evidence to a report. Every command that gives a verdict gets it here.

There are two engines. `deaths` finds the failure that came first in a log, and `ranks` finds where a standstill
ends. `judge` runs both, and is the one place that chooses between them.
"""

from collections import defaultdict
from collections.abc import Sequence

from gpudoctor.causes import wait_codes as codes
from gpudoctor.causes.catalogue import traits_of
from gpudoctor.diagnose.deaths.root_cause import examine
from gpudoctor.diagnose.explanation.advice import advise
from gpudoctor.diagnose.explanation.chain import build_chain
from gpudoctor.diagnose.explanation.headline import headline_of
from gpudoctor.diagnose.explanation.log_advice import advise_from_log
from gpudoctor.diagnose.explanation.next_look import offer_ras, suggest_a_better_look
from gpudoctor.diagnose.ranks.blame import Blame, find_blame
from gpudoctor.diagnose.ranks.rank_table import named
from gpudoctor.diagnose.verdict.failed_start import explain_start
from gpudoctor.diagnose.verdict.last_words import add_ending
from gpudoctor.diagnose.verdict.live import ReasonedVerdict, ends_in_a_loop, judge_live
from gpudoctor.diagnose.verdict.postmortem import (
    citations_of,
    death_report,
    death_that_explains_it,
    judge_files,
    own_verdict_report,
)
from gpudoctor.diagnose.verdict.proof import find_proof
from gpudoctor.diagnose.verdict.standstill import (
    LASTING_SECONDS,
    is_permanent,
    last_output,
    overdue_seconds,
    stalled_seconds,
)
from gpudoctor.diagnose.verdict.without_ranks import is_dead, report_dead_job
from gpudoctor.diagnose.waits.collective_rates import age_of
from gpudoctor.diagnose.waits.printed import bad_loss_warnings
from gpudoctor.model.evidence import Evidence
from gpudoctor.model.failures import Death, Failures
from gpudoctor.model.findings import SKIMMED, Finding
from gpudoctor.model.logs import LogFacts
from gpudoctor.model.report import RankGroup, RankState, Report
from gpudoctor.model.wording import duration, ranks_in_sight

_BY_URGENCY = ("hung", "failed", "unclear", "progressing", "healthy")
_ALL_WELL = ("progressing", "healthy")


def judge(evidence: Evidence, log: LogFacts | None = None) -> Report:
    """The verdict on one attempt of one job, and on its logs if they were read."""
    failures = examine(log) if log else Failures()
    blame = find_blame(evidence, failures)
    ranks_seen = _count_ranks_seen(evidence, blame, failures)
    if log and log.own_verdict and not blame.live:
        report = own_verdict_report(log.own_verdict)
    else:
        root = death_that_explains_it(evidence, blame, failures)
        report = death_report(root, failures) if root else _wait_report(evidence, blame, failures, ranks_seen)
        report = explain_start(report, evidence)
        if log and not blame.live:
            advise_from_log(report, root or failures.symptom, log, evidence, blame)
    if log and not blame.live:
        add_ending(report, failures, log, blame.cause)
    _correct_the_launcher(report, failures)
    report.findings += [*failures.notes, *bad_loss_warnings(evidence.output)]
    report.gaps += [gap for gap in evidence.gaps if gap.kind != SKIMMED or not _is_settled(report, failures)]
    report.job, report.world_size = evidence.job, blame.rank_table.world_size
    report.ranks_seen, report.overview = ranks_seen, evidence.overview
    _name_pods_nodes(report, evidence)
    report.last_output = last_output(evidence)
    report.lasting |= _is_lasting(report, evidence, blame, failures)
    report.rank_groups = _rank_groups(report, blame)
    return report


def _is_settled(report: Report, failures: Failures) -> bool:
    """Whether the job died of a failure of its own, which no unknown line in a long log's middle would replace."""
    root = failures.root
    return root is not None and root.code == report.cause and traits_of(root.code).fault_of != "scheduler"


def most_urgent(reports: Sequence[Report]) -> Report:
    """One report for a node's jobs: the worst, carrying the others."""
    for index, report in enumerate(reports):
        report.evidence_index = index
    first, *others = sorted(reports, key=_urgency)
    first.other_jobs = others
    return first


def _urgency(report: Report) -> tuple[bool, int]:
    """Sort key. A job that is idle, starting or long dead must not decide the status of a node that has others."""
    return report.state is not None, _BY_URGENCY.index(report.verdict)


def _wait_report(evidence: Evidence, blame: Blame, failures: Failures, ranks_seen: int) -> Report:
    if is_dead(evidence):
        return report_dead_job(evidence)
    ruling = judge_live(evidence, blame) if blame.live else judge_files(evidence, blame, failures)
    if ruling.verdict in _ALL_WELL:
        return Report(verdict=ruling.verdict, headline=ruling.reason, phase=_long_phase(blame))
    report = Report(verdict=ruling.verdict, headline=ruling.reason, state=ruling.state)
    report.chain = build_chain(blame, evidence.silent_hosts)
    if failures.symptom and not (report.chain or ruling.innocent):
        return death_report(failures.symptom, failures, is_symptom=True)
    if path := next((one for one in blame.end_chains if one.cause == blame.cause), None):
        report.first_wait, report.last_wait = path.first.code, path.last.mechanism
    _add_clocks(report, evidence, blame)
    if not ruling.innocent:
        report.cause, report.culprit_ranks = _cause(blame, failures.symptom), _culprit_ranks(evidence, blame)
        report.headline = headline_of(blame, report.cause, evidence) or ruling.reason
        report.suspended, report.at_terminal = _is_suspended(blame), _is_at_terminal(blame)
    finding = _finding(report, ruling, blame, failures, ranks_seen)
    if not ruling.innocent:
        advise(finding, evidence, blame)
    if report.verdict == "hung" and overdue_seconds(evidence) == report.stalled_seconds:
        finding.inferred.append("it has stood still since about when its next step was due to be printed")
    if report.verdict == "hung" and blame.live:
        report.proof = find_proof(blame)
        if report.proof is None:
            alike = "a loop that works slowly" if ends_in_a_loop(blame) else "a job that waits for work"
            finding.inferred.append(f"this wait may yet end: {alike} looks the same")
    if report.verdict == "unclear" or report.cause is None:
        suggest_a_better_look(finding, evidence, blame, failures)
    offer_ras(finding, evidence, blame)
    report.findings, report.restart_helps = [finding], finding.restart_helps
    return report


def _is_lasting(report: Report, evidence: Evidence, blame: Blame, failures: Failures) -> bool:
    if report.verdict != "hung":
        return False
    if is_permanent(evidence, blame):
        return True
    if (report.stalled_seconds or 0.0) > LASTING_SECONDS:
        return report.proof is not None or not blame.live
    # In a log, a wait that ran into a timeout or outlived the job never ended.
    return bool(failures.failed or failures.symptom or failures.root)


def _cause(blame: Blame, symptom: Death | None) -> str | None:
    """What the culprit itself is doing; where that is unseen, what its victims show."""
    if blame.cause and blame.shape in ("ranks", "ring"):
        return blame.cause
    # A server's watchdog says only that its steps have stopped, and any wait that was seen says more.
    if symptom and not (symptom.code == codes.ENGINE_STALLED and blame.cause):
        return symptom.code
    return blame.cause or (codes.COLLECTIVE_WAIT if blame.sync_points else None)


def _culprit_ranks(evidence: Evidence, blame: Blame) -> list[int]:
    if blame.shape == "unseen" and evidence.silent_hosts:
        return blame.rank_table.unseen()
    return named(blame.culprits)


def _finding(
    report: Report, ruling: ReasonedVerdict, blame: Blame, failures: Failures, ranks_seen: int
) -> Finding:
    finding = Finding(
        code=report.cause or "unexplained",
        severity="warning" if report.verdict == "unclear" else "error",
        summary=report.headline,
        inferred=[] if ruling.innocent else list(blame.inferred),
        remedy="",
        restart_helps=traits_of(report.cause).restart_helps,
    )
    if blame.live:
        ranks = ranks_in_sight(ranks_seen, blame.rank_table.world_size)
        seen = [ranks and f"saw {ranks}", None if ruling.innocent else ruling.reason]
        finding.evidence += filter(None, ["; ".join(filter(None, seen))])
    else:
        finding.evidence += citations_of(blame, failures)
        if ruling.reason not in ("", report.headline):
            finding.inferred.append(ruling.reason)
    if report.watchdog_seconds:
        finding.evidence.append(f"the collective timeout fires in {duration(report.watchdog_seconds)}")
    return finding


def _long_phase(blame: Blame) -> str | None:
    """The checkpoint or compile that some rank is in."""
    found = {chain.cause for chain in blame.local_chains.values() if chain.cause}
    return min((code for code in found if traits_of(code).takes_long), default=None)


def _is_suspended(blame: Blame) -> bool:
    return {chain.first.mechanism for chain in blame.local_chains.values()} == {codes.STOPPED}


def _is_at_terminal(blame: Blame) -> bool:
    ends = (chain.last for chain in blame.local_chains.values())
    prompts = (wait.thread.resource for wait in ends if wait.mechanism == codes.STDIN_WAIT)
    return any(resource and resource.kind == "terminal" for resource in prompts)


def _add_clocks(report: Report, evidence: Evidence, blame: Blame) -> None:
    """Note how long the job has stood still, and how long until its collective timeout fires."""
    if blame.live or report.verdict == "hung":
        report.stalled_seconds = stalled_seconds(evidence)
    timed = [(call, track) for track in evidence.tracks for call in track.calls if call.timeout]
    waiting = [(call, track) for call, track in timed if not call.done]
    report.timeout_seconds = min((call.timeout or 0.0 for call, _ in waiting or timed), default=None)
    ages = ((call.timeout or 0.0, age_of(call, track)) for call, track in waiting)
    left = [timeout - age for timeout, age in ages if age is not None]
    if blame.live and left:
        report.watchdog_seconds = max(0.0, min(left))


def _name_pods_nodes(report: Report, evidence: Evidence) -> None:
    runs_on = {node.host: node.runs_on for node in evidence.nodes}
    for link in report.chain:
        link.node = runs_on.get(link.host or "")


def _correct_the_launcher(report: Report, failures: Failures) -> None:
    blamed = failures.launcher_blames
    if blamed is not None and report.culprit_ranks and blamed not in report.culprit_ranks:
        report.findings[0].inferred.append(
            f'torchrun\'s "Root Cause" is wrong: rank {blamed} is only a victim'
        )


def _count_ranks_seen(evidence: Evidence, blame: Blame, failures: Failures) -> int:
    members = blame.rank_table.members
    if blame.live:
        return sum(member.role == "rank" for member in members.values())
    ranks = {*named(members), *(track.rank for track in evidence.tracks), *failures.victims}
    if failures.root:
        ranks.update(failures.root.ranks)
    return max(len(ranks), len(members))


def _rank_groups(report: Report, blame: Blame) -> list[RankGroup]:
    """Every rank of the job, grouped by host and state."""
    states: dict[int, tuple[RankState, str | None]]
    states = {rank: ("victim", link.code) for link in report.chain if link.victim for rank in link.ranks}
    states.update(dict.fromkeys(report.culprit_ranks, ("culprit", report.cause)))
    hosts = {rank: link.host for link in report.chain if not link.victim for rank in link.ranks}
    usual: RankState = "moving" if report.verdict in _ALL_WELL else "other"
    for rank in named(blame.local_chains):
        chain = blame.local_chains[rank]
        states.setdefault(rank, (usual, chain.cause))
        hosts[rank] = chain.first.member.host
    groups: dict[tuple[str | None, RankState, str | None], list[int]] = defaultdict(list)
    for rank in sorted({*range(report.world_size or 0), *states}):
        state, code = states.get(rank, ("unseen", None))
        groups[hosts.get(rank), state, code].append(rank)
    return [
        RankGroup(host=host, ranks=ranks, state=state, code=code)
        for (host, state, code), ranks in groups.items()
    ]
