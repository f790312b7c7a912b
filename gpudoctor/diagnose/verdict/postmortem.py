"""What logs and dumps can and cannot show about a job that we did not watch."""

from gpudoctor.causes.catalogue import CATALOGUE, traits_of
from gpudoctor.causes.death_codes import COLLECTIVE_TIMEOUT
from gpudoctor.causes.entry import Cause
from gpudoctor.causes.wait_codes import BUSY_LOOP
from gpudoctor.diagnose.verdict.chain import death_chain
from gpudoctor.diagnose.verdict.live import ReasonedVerdict
from gpudoctor.diagnose.waits.blame import Blame
from gpudoctor.diagnose.waits.motion import collective_progress
from gpudoctor.model.evidence import Evidence
from gpudoctor.model.failures import Death, Failures
from gpudoctor.model.findings import Citation, Finding
from gpudoctor.model.report import Report
from gpudoctor.model.wording import rank_list

_MOST_CITATIONS = 4


def judge_files(evidence: Evidence, blame: Blame, failures: Failures) -> ReasonedVerdict:
    """The verdict on files that hold no root failure. The first rule that fits decides."""
    shows_a_wait = bool(blame.cause or blame.sync_points)
    if failures.symptom:
        return ReasonedVerdict("hung" if shows_a_wait else "failed", "")
    if _has_unfinished_collective(blame) and not failures.working:
        return ReasonedVerdict("hung", "")
    if progress := collective_progress(evidence):
        return ReasonedVerdict("healthy", progress)
    if failures.failed and not blame.cause:
        return ReasonedVerdict("failed", "the job failed, and nothing here says why")
    if failures.working and not failures.failed:
        ending = "the job finished" if failures.finished else "the log ends in ordinary progress"
        return ReasonedVerdict("healthy", f"{ending}, with no failure")
    if shows_a_wait:
        return _judge_dumps(blame, failures)
    if failures.finished:
        return ReasonedVerdict("healthy", "the job finished, with no failure")
    if evidence.tracks and not evidence.members:
        return ReasonedVerdict("healthy", "every recorded collective matches and has completed")
    return ReasonedVerdict("unclear", "there is no failure here, and no sign that the job finished")


def _has_unfinished_collective(blame: Blame) -> bool:
    """Whether a recorder or a watchdog shows one. A single RAS reply may catch a healthy job inside a call."""
    return any(point.track and point.track.source != "ras" for point in blame.sync_points)


def _judge_dumps(blame: Blame, failures: Failures) -> ReasonedVerdict:
    """Whether the wait that stack dumps show is a hang."""
    ends = blame.end_chains
    if any(chain.motion for chain in ends):
        return ReasonedVerdict(
            "unclear", "the stack changes from one dump to the next, so the job may be moving"
        )
    if ends and all(chain.first.idle for chain in ends):
        return ReasonedVerdict("unclear", "an idle server looks the same")
    if traits_of(blame.cause).lasting or failures.failed:
        return ReasonedVerdict("hung", "")
    repeated = bool(ends) and all(chain.last.thread.sampled_twice for chain in ends)
    if repeated and blame.cause != BUSY_LOOP:
        return ReasonedVerdict("hung", "")
    return ReasonedVerdict("unclear", "one dump shows a wait, but cannot show that it lasts")


def citations_of(blame: Blame, failures: Failures) -> list[str]:
    """Where in the input each step of the chain can be checked."""
    citations = _culprit_citations(blame)
    citations += [point.track.citation for point in blame.sync_points[-2:] if point.track]
    if not any(citations):
        if failures.symptom:
            citations.append(failures.symptom.citation)
        citations += [member.citation for member in blame.rank_table.members.values()][:1]
    return list(dict.fromkeys(str(citation) for citation in citations if citation))[:_MOST_CITATIONS]


def _culprit_citations(blame: Blame) -> list[Citation | None]:
    """The first culprit's stack, and the first record of a culprit's collectives."""
    culprits = set(blame.culprits)
    chains = [blame.local_chains[rank] for rank in blame.culprits[:1] if rank in blame.local_chains]
    tracks = [track for track in blame.rank_table.tracks if track.rank in culprits][:1]
    return [chain.last.member.citation for chain in chains] + [track.citation for track in tracks]


def death_report(death: Death, failures: Failures, *, is_symptom: bool = False) -> Report:
    """The report on a root failure, or on a symptom under which nothing can be seen."""
    cause = CATALOGUE[death.code]
    if is_symptom:
        culprits, victims = failures.silent, []
    else:
        culprits, victims = death.ranks, sorted(set(failures.victims).difference(death.ranks))
    timed_out = failures.symptom and failures.symptom.code == COLLECTIVE_TIMEOUT
    chain = death_chain(death, victims, "then timed out" if timed_out else "then failed too")
    headline = _headline(cause, culprits, is_symptom)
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
        verdict="hung" if cause.kind == "wait" and not failures.failed else "failed",
        headline=headline,
        cause=death.code,
        culprit_ranks=list(culprits),
        restart_helps=restart_helps,
        finish_logged=death.finish_logged,
        chain=chain,
        findings=[finding],
    )


def _headline(cause: Cause, culprits: list[int], is_symptom: bool) -> str:
    title = cause.title
    if not title[1:2].isupper():  # A first word such as CUDA keeps its capital.
        title = title[0].lower() + title[1:]
    if not culprits:
        return title
    if is_symptom and cause.awaited:
        return f"{rank_list(culprits)} {cause.awaited}"
    return f"{rank_list(culprits)}: {title}"
