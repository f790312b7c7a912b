"""What logs and dumps can and cannot show about a job that we did not watch."""

from gpudoctor.causes.catalogue import CATALOGUE
from gpudoctor.diagnose.blame import Blame
from gpudoctor.diagnose.chain import death_chain
from gpudoctor.diagnose.motion import collective_progress
from gpudoctor.diagnose.standstill import Standstill
from gpudoctor.model.autopsy import Autopsy, Death
from gpudoctor.model.evidence import Evidence
from gpudoctor.model.findings import Finding
from gpudoctor.model.report import Report
from gpudoctor.model.wording import rank_list

_MOST_CITATIONS = 4
# One dump is proof enough of these, since they never end by themselves.
_LASTING = ("collective-mismatch", "stopped", "stdin-wait", "stdout-blocked")
# These causes' titles describe the victims, and would mislead after a culprit's name.
_AWAITED = {
    "collective-wait": "did not arrive at a collective, and the others wait",
    "collective-timeout": "did not arrive at a collective, and the others timed out",
    "rendezvous-failed": "never joined the job",
    "peer-died": "went away, and nothing here says why",
}


def judge_remains(evidence: Evidence, blame: Blame, autopsy: Autopsy) -> Standstill:
    if autopsy.symptom:
        return Standstill("hung" if blame.meetings or blame.cause else "failed", "")
    if (
        any(meeting.track and meeting.track.source != "ras" for meeting in blame.meetings)
        and not autopsy.working
    ):
        return Standstill("hung", "")
    if progress := collective_progress(evidence):
        return Standstill("healthy", progress)
    if autopsy.failed and not blame.cause:
        return Standstill("failed", "the job failed, and nothing here says why")
    if autopsy.working and not autopsy.failed:
        ending = "the job finished" if autopsy.finished else "the log ends in ordinary progress"
        return Standstill("healthy", f"{ending}, with no failure")
    if blame.cause or blame.meetings:
        return _judge_dumps(blame, autopsy)
    if autopsy.finished:
        return Standstill("healthy", "the job finished, with no failure")
    if evidence.tracks and not evidence.members:
        return Standstill("healthy", "every recorded collective matches and has completed")
    return Standstill("unclear", "there is no failure here, and no sign that the job finished")


def _judge_dumps(blame: Blame, autopsy: Autopsy) -> Standstill:
    ends = [blame.trails[actor] for actor in blame.culprits or blame.trails if actor in blame.trails]
    if any(trail.motion for trail in ends):
        return Standstill("unclear", "the stack changes from one dump to the next, so the job may be moving")
    if ends and all(trail.waits[0].idle for trail in ends):
        return Standstill("unclear", "an idle server looks the same")
    repeated = bool(ends) and all(trail.last.thread.earlier for trail in ends)
    if blame.cause in _LASTING or autopsy.failed or (repeated and blame.cause != "busy-loop"):
        return Standstill("hung", "")
    return Standstill("unclear", "one dump shows a wait, but cannot show that it lasts")


def remains_evidence(blame: Blame, autopsy: Autopsy) -> list[str]:
    """Where in the input each step of the chain can be checked."""
    culprits = set(blame.culprits)
    citations = [
        *(blame.trails[actor].last.member.citation for actor in blame.culprits[:1] if actor in blame.trails),
        *[track.citation for track in blame.roster.tracks if track.rank in culprits][:1],
        *(meeting.track.citation for meeting in blame.meetings[-2:] if meeting.track),
    ]
    if not any(citations):
        citations += [autopsy.symptom.citation] if autopsy.symptom else []
        citations += [member.citation for member in blame.roster.members.values()][:1]
    return list(dict.fromkeys(str(citation) for citation in citations if citation))[:_MOST_CITATIONS]


def death_report(death: Death, autopsy: Autopsy, *, is_symptom: bool = False) -> Report:
    """`death` is the root, or a symptom under which nothing can be seen."""
    cause = CATALOGUE[death.code]
    culprits = autopsy.silent if is_symptom else death.ranks
    victims = [] if is_symptom else sorted(set(autopsy.victims).difference(culprits))
    timed_out = autopsy.symptom and autopsy.symptom.code == "collective-timeout"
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
        verdict="hung" if cause.kind == "wait" and not autopsy.failed else "failed",
        headline=headline,
        cause=death.code,
        culprit_ranks=list(culprits),
        restart_helps=restart_helps,
        finish_logged=death.finish_logged,
        chain=chain,
        findings=[finding],
    )
