"""What logs and dumps can and cannot show about a job that we did not watch."""

from gpudoctor.causes.catalogue import CATALOGUE, traits_of
from gpudoctor.causes.wait_codes import BUSY_LOOP
from gpudoctor.diagnose.verdict.chain import death_chain
from gpudoctor.diagnose.verdict.live import ReasonedVerdict
from gpudoctor.diagnose.waits.blame import Blame
from gpudoctor.diagnose.waits.motion import collective_progress
from gpudoctor.model.evidence import Evidence
from gpudoctor.model.failures import Death, Failures
from gpudoctor.model.findings import Finding
from gpudoctor.model.report import Report
from gpudoctor.model.wording import rank_list

_MOST_CITATIONS = 4
# These causes' titles describe the victims, and would mislead after a culprit's name.
_AWAITED = {
    "collective-wait": "did not arrive at a collective, and the others wait",
    "collective-timeout": "did not arrive at a collective, and the others timed out",
    "rendezvous-failed": "never joined the job",
    "peer-died": "went away, and nothing here says why",
}


def judge_files(evidence: Evidence, blame: Blame, log_failures: Failures) -> ReasonedVerdict:
    if log_failures.symptom:
        return ReasonedVerdict("hung" if blame.sync_points or blame.cause else "failed", "")
    if (
        any(sync_point.track and sync_point.track.source != "ras" for sync_point in blame.sync_points)
        and not log_failures.working
    ):
        return ReasonedVerdict("hung", "")
    if progress := collective_progress(evidence):
        return ReasonedVerdict("healthy", progress)
    if log_failures.failed and not blame.cause:
        return ReasonedVerdict("failed", "the job failed, and nothing here says why")
    if log_failures.working and not log_failures.failed:
        ending = "the job finished" if log_failures.finished else "the log ends in ordinary progress"
        return ReasonedVerdict("healthy", f"{ending}, with no failure")
    if blame.cause or blame.sync_points:
        return _judge_dumps(blame, log_failures)
    if log_failures.finished:
        return ReasonedVerdict("healthy", "the job finished, with no failure")
    if evidence.tracks and not evidence.members:
        return ReasonedVerdict("healthy", "every recorded collective matches and has completed")
    return ReasonedVerdict("unclear", "there is no failure here, and no sign that the job finished")


def _judge_dumps(blame: Blame, log_failures: Failures) -> ReasonedVerdict:
    ends = blame.end_chains
    if any(chain.motion for chain in ends):
        return ReasonedVerdict(
            "unclear", "the stack changes from one dump to the next, so the job may be moving"
        )
    if ends and all(chain.first.idle for chain in ends):
        return ReasonedVerdict("unclear", "an idle server looks the same")
    if traits_of(blame.cause).lasting or log_failures.failed:
        return ReasonedVerdict("hung", "")
    repeated = bool(ends) and all(chain.last.thread.sampled_twice for chain in ends)
    if repeated and blame.cause != BUSY_LOOP:
        return ReasonedVerdict("hung", "")
    return ReasonedVerdict("unclear", "one dump shows a wait, but cannot show that it lasts")


def citations_of(blame: Blame, log_failures: Failures) -> list[str]:
    """Where in the input each step of the chain can be checked."""
    culprits = set(blame.culprits)
    citations = [
        *(
            blame.local_chains[rank_id].last.member.citation
            for rank_id in blame.culprits[:1]
            if rank_id in blame.local_chains
        ),
        *[track.citation for track in blame.rank_table.tracks if track.rank in culprits][:1],
        *(sync_point.track.citation for sync_point in blame.sync_points[-2:] if sync_point.track),
    ]
    if not any(citations):
        citations += [log_failures.symptom.citation] if log_failures.symptom else []
        citations += [member.citation for member in blame.rank_table.members.values()][:1]
    return list(dict.fromkeys(str(citation) for citation in citations if citation))[:_MOST_CITATIONS]


def death_report(death: Death, log_failures: Failures, *, is_symptom: bool = False) -> Report:
    """`death` is the root, or a symptom under which nothing can be seen."""
    cause = CATALOGUE[death.code]
    culprits = log_failures.silent if is_symptom else death.ranks
    victims = [] if is_symptom else sorted(set(log_failures.victims).difference(culprits))
    timed_out = log_failures.symptom and log_failures.symptom.code == "collective-timeout"
    chain = death_chain(death, victims, "then timed out" if timed_out else "then failed too")
    title = cause.title if cause.title[1:2].isupper() else cause.title[0].lower() + cause.title[1:]
    headline = f"{rank_list(culprits)}: {title}" if culprits else title
    if is_symptom and culprits and death.code in _AWAITED:
        headline = f"{rank_list(culprits)} {_AWAITED[death.code]}"
    restart_helps = cause.restart_helps if death.restart_helps is None else death.restart_helps
    finding = Finding(
        code=death.code,
        severity="error",
        summary=headline,
        evidence=[str(death.citation)] if death.citation else [],
        inferred=list(death.inferred),
        remedy=death.remedy or " ".join(cause.remedies),
        restart_helps=restart_helps,
        host=death.host,
    )
    return Report(
        verdict="hung" if cause.kind == "wait" and not log_failures.failed else "failed",
        headline=headline,
        cause=death.code,
        culprit_ranks=list(culprits),
        restart_helps=restart_helps,
        finish_logged=death.finish_logged,
        chain=chain,
        findings=[finding],
    )
