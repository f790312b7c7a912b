"""From evidence to a report. Every command that gives a verdict gets it here."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from gpudoctor.causes.catalogue import CATALOGUE
from gpudoctor.diagnose.deaths.root_cause import examine
from gpudoctor.diagnose.verdict.advice import advise, offer_ras
from gpudoctor.diagnose.verdict.chain import build_chain
from gpudoctor.diagnose.verdict.live import judge_live, stalled_seconds
from gpudoctor.diagnose.verdict.phrases import agree, doing, who
from gpudoctor.diagnose.verdict.postmortem import citations_of, death_report, judge_files
from gpudoctor.diagnose.waits.blame import Blame, find_blame
from gpudoctor.diagnose.waits.rank_table import named
from gpudoctor.model.evidence import Evidence
from gpudoctor.model.failures import Failures
from gpudoctor.model.findings import Finding
from gpudoctor.model.hosts import fold_hosts, host_list
from gpudoctor.model.report import Attempt, RankGroup, RankState, Report
from gpudoctor.model.wording import duration, rank_list

# The scheduler ends a hung job too, and then the hang is what needs explaining.
_OUTSIDE_ENDS = ("time-limit", "preempted")
_PEER_CAUSES = (
    "collective-wait",
    "collective-mismatch",
    "collective-timeout",
    "rendezvous-wait",
    "gpu-sync-wait",
)
_BY_URGENCY = ("hung", "failed", "unclear", "progressing", "healthy")


def judge(evidence: Evidence) -> Report:
    log_failures = examine(evidence.log) if evidence.log else Failures()
    blame = find_blame(evidence, log_failures)
    hung_first = blame.culprits and blame.victims and not log_failures.working
    if log_failures.root and not (log_failures.root.code in _OUTSIDE_ENDS and hung_first):
        report = death_report(log_failures.root, log_failures)
    else:
        report = _wait_report(evidence, blame, log_failures)
    blamed = log_failures.launcher_blames
    if blamed is not None and report.culprit_ranks and blamed not in report.culprit_ranks:
        report.findings[0].inferred.append(
            f'torchrun\'s "Root Cause" is wrong: rank {blamed} is only a victim'
        )
    report.findings += log_failures.notes
    report.gaps += evidence.gaps
    report.job, report.world_size = evidence.job, blame.rank_table.world_size
    report.ranks_seen = _ranks_seen(evidence, blame, log_failures)
    report.rank_groups = _rank_groups(report, blame)
    return report


def judge_attempts(attempts: Sequence[Evidence]) -> Report:
    """The latest attempt that went wrong, with a line for each of the others."""
    late_output = {id(later) for earlier, later in pairwise(attempts) if _is_late_output(later, earlier)}
    reports = [judge(one) for one in attempts or [Evidence()] if id(one) not in late_output]
    looks = [evidence for evidence in attempts if evidence.window]
    if len({look.job for look in looks}) > len({look.attempt for look in looks}):  # Jobs side by side.
        return most_urgent(reports)
    wrong = [report for report in reports if report.verdict in ("hung", "failed")]
    chosen = (wrong or reports)[-1]
    if len(reports) > 1:
        chosen.attempts = [
            Attempt(
                number=n,
                verdict=one.verdict,
                cause=one.cause,
                culprit_ranks=one.culprit_ranks,
                headline=one.headline,
            )
            for n, one in enumerate(reports)
        ]
    return chosen


def _is_late_output(later: Evidence, earlier: Evidence) -> bool:
    """Buffered output follows the traceback, so "attempt 2" in it can part a failure from its exit status."""
    before, after = (one.log.events if one.log else [] for one in (earlier, later))
    failures = [event for event in after if event.code or event.status]
    bare_exit = bool(failures) and not any(event.code for event in failures)
    return bare_exit and any(event.raised for event in before) and not any(event.status for event in before)


def most_urgent(reports: Sequence[Report]) -> Report:
    """One report for a node's jobs: the worst, carrying the others."""
    first, *others = sorted(reports, key=lambda report: _BY_URGENCY.index(report.verdict))
    first.other_jobs = others
    return first


def _wait_report(evidence: Evidence, blame: Blame, log_failures: Failures) -> Report:
    if evidence.window:
        verdict, reason = judge_live(evidence, blame)
        ranks = _ranks_seen(evidence, blame, log_failures)
        seen = [f"saw {ranks:,} of {blame.rank_table.world_size or ranks:,} ranks; {reason}"]
    else:
        verdict, reason = judge_files(evidence, blame, log_failures)
        seen = citations_of(blame, log_failures)
    if verdict in ("progressing", "healthy"):
        codes = {local_chain.code for local_chain in blame.local_chains.values()}
        phase = next((code for code in ("checkpoint-wait", "compile-wait") if code in codes), None)
        return Report(verdict=verdict, headline=reason, phase=phase)
    symptom = log_failures.symptom
    cause = blame.cause if blame.shape in ("ranks", "ring") or not symptom else None
    cause = cause or (symptom.code if symptom else "collective-wait" if blame.sync_points else None)
    report = Report(verdict=verdict, headline=_headline(blame, cause, evidence) or reason, cause=cause)
    report.culprit_ranks, report.chain = named(blame.culprits), build_chain(blame, evidence.silent_hosts)
    if symptom and not report.chain:
        return death_report(symptom, log_failures, is_symptom=True)
    if blame.shape == "unseen" and evidence.silent_hosts:
        report.culprit_ranks = blame.rank_table.unseen()
    _add_clocks(report, evidence, blame)
    finding = Finding(
        code=cause or "unexplained",
        severity="warning" if verdict == "unclear" else "error",
        summary=report.headline,
        evidence=seen + _watchdog_note(report),
        inferred=blame.inferred
        + ([reason] if not evidence.window and reason not in ("", report.headline) else []),
        remedy="",
        restart_helps=report.restart_helps,
    )
    advise(finding, evidence, blame)
    if verdict == "unclear" or not cause:
        _suggest_a_better_look(finding, evidence, blame)
    offer_ras(finding, evidence, blame)
    report.findings = [finding]
    return report


def _headline(blame: Blame, cause: str | None, evidence: Evidence) -> str | None:
    subject, several = who(blame, blame.culprits), len(blame.culprits) > 1
    if blame.shape == "ring" and cause == "collective-mismatch":
        if all(sync_point.kind == "exchange" for sync_point in blame.sync_points):
            return f"{subject} wait for each other in a cycle of sends and receives"
        if blame.culprits:
            return f"{subject} {agree('is in another collective than its peers', several)}"
    local_chains = {
        rank_id: blame.local_chains[rank_id] for rank_id in blame.culprits if rank_id in blame.local_chains
    }
    if alike := [rank_id for rank_id, local_chain in local_chains.items() if local_chain.code == blame.cause]:
        aside = "; this is not a collective problem" if blame.victims and cause not in _PEER_CAUSES else ""
        if others := sorted(set(blame.culprits).difference(alike)):
            aside = f", and {who(blame, others)} {agree('is stuck elsewhere', len(others) > 1)}"
        return f"{who(blame, alike)} {agree(doing(local_chains[alike[0]].waits[0]), len(alike) > 1)}{aside}"
    if blame.culprits:
        gone = set(blame.culprits) <= set(evidence.gone_ranks)
        return f"{subject} {agree('has exited' if gone else 'has not arrived', several)}, and the others wait"
    if blame.shape == "unseen":
        unseen = rank_list(blame.rank_table.unseen())
        if evidence.silent_hosts:
            return f"{host_list(evidence.silent_hosts)} did not answer, and the others wait for {unseen}"
        return f"the ranks seen are waiting, and {unseen} could not be seen"
    title = CATALOGUE[cause].title if cause else None
    return title and title[0].lower() + title[1:]


def _add_clocks(report: Report, evidence: Evidence, blame: Blame) -> None:
    report.stalled_seconds = (
        stalled_seconds(evidence) if report.verdict == "hung" or evidence.window else None
    )
    calls = [call for track in evidence.tracks for call in track.calls if call.timeout]
    waiting = [call for call in calls if not call.done]
    report.timeout_seconds = min((call.timeout or 0.0 for call in waiting or calls), default=None)
    if evidence.window:
        left = [call.timeout - call.age for call in waiting if call.timeout and call.age is not None]
        report.watchdog_seconds = max(0.0, min(left)) if left else None
    report.restart_helps = CATALOGUE[report.cause].restart_helps if report.cause else None
    local_chains = blame.local_chains.values()
    report.suspended = bool(local_chains) and all(
        local_chain.waits[0].mechanism == "stopped" for local_chain in local_chains
    )
    prompts = (
        local_chain.last.thread.resource
        for local_chain in local_chains
        if local_chain.last.mechanism == "stdin-wait"
    )
    report.at_terminal = any(resource and resource.kind == "terminal" for resource in prompts)


def _watchdog_note(report: Report) -> list[str]:
    if not report.watchdog_seconds:
        return []
    return [f"the collective timeout fires in {duration(report.watchdog_seconds)}"]


def _suggest_a_better_look(finding: Finding, evidence: Evidence, blame: Blame) -> None:
    if not evidence.window:
        events = evidence.log.events if evidence.log else []
        if any(event.citation.text.startswith("gpudoctor: the job ") for event in events):
            finding.remedy += " Read the end of its output, any logs of its own, and the node's `dmesg -T`."
        else:
            finding.remedy += (
                " Add the other ranks' output and each node's `dmesg -T`, if you have them. Next time, start "
                "the job under `gpudoctor run`, or use `gpudoctor why-hang --save FILE` if it hangs."
            )
    elif evidence.silent_hosts and blame.shape == "unseen":
        finding.remedy = f"Check whether {host_list(evidence.silent_hosts)} is up."
        if evidence.slurm_job:
            finding.commands.append(
                shlex.join(["scontrol", "show", "node", fold_hosts(evidence.silent_hosts)])
            )
    elif blame.rank_table.unseen() and len(evidence.nodes) <= 1:
        finding.remedy = "Look at the job's other nodes too."
        hosts = sorted({one.address for one in blame.rank_table.known_from_ras.values() if one.address})
        reach = (
            ["--slurm-job", evidence.slurm_job]
            if evidence.slurm_job
            else ["--hosts", ",".join(hosts) or "HOSTS"]
        )
        finding.commands.append(shlex.join(["gpudoctor", "why-hang", *reach]))
    elif len(evidence.nodes) <= 1 and (
        pid := next((one.pid for one in blame.rank_table.members.values()), None)
    ):
        finding.remedy += " A longer look may settle it."
        finding.commands.append(f"gpudoctor why-hang {pid} --window 60")
    finding.remedy = finding.remedy.strip() or "Look again, with the missing nodes."


def _ranks_seen(evidence: Evidence, blame: Blame, log_failures: Failures) -> int:
    if evidence.window:
        return sum(member.role == "rank" for member in blame.rank_table.members.values())
    ranks = {
        *named(blame.rank_table.members),
        *(track.rank for track in evidence.tracks),
        *log_failures.victims,
    }
    return max(
        len(ranks.union(log_failures.root.ranks if log_failures.root else ())), len(blame.rank_table.members)
    )


def _rank_groups(report: Report, blame: Blame) -> list[RankGroup]:
    states: dict[int, tuple[RankState, str | None]]
    states = {rank: ("victim", link.code) for link in report.chain if link.victim for rank in link.ranks}
    states.update(dict.fromkeys(report.culprit_ranks, ("culprit", report.cause)))
    hosts = {rank: link.host for link in report.chain if not link.victim for rank in link.ranks}
    usual: RankState = "moving" if report.verdict in ("progressing", "healthy") else "other"
    groups: dict[tuple[str | None, RankState, str | None], list[int]] = defaultdict(list)
    for rank in sorted({*range(report.world_size or 0), *named(blame.local_chains), *states}):
        local_chain = blame.local_chains.get(rank)
        state = states.get(rank) or ((usual, local_chain.code) if local_chain else ("unseen", None))
        groups[(local_chain.waits[0].member.host if local_chain else hosts.get(rank), *state)].append(rank)
    return [
        RankGroup(host=host, ranks=ranks, state=state, code=code)
        for (host, state, code), ranks in groups.items()
    ]
