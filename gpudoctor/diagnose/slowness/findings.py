"""Put a loss into words, with the remedy that fits it."""

from gpudoctor.causes import slow_codes as codes
from gpudoctor.causes.catalogue import CATALOGUE
from gpudoctor.causes.remedy import UNNAMED
from gpudoctor.diagnose.slowness.loss import Loss
from gpudoctor.diagnose.slowness.survey import Survey
from gpudoctor.model.findings import Finding, Severity
from gpudoctor.model.wording import count, percent, rank_list


def summary_of(loss: Loss, survey: Survey) -> str:
    doing = CATALOGUE[loss.cause].lost_to
    if loss.culprits and max(len(survey.timelines), len(survey.rounds[0].waits)) > 1:
        doing = doing.format(ranks=rank_list(loss.culprits))
    else:
        doing = doing.removesuffix(" on {ranks}").format(ranks="a rank")
    return f"{percent(loss.share)} of the job's time is lost {doing}"


def finding_of(loss: Loss, survey: Survey, severity: Severity) -> Finding:
    cause = CATALOGUE[loss.cause]
    fitting = (remedy.text for remedy in cause.remedies_if if remedy.when in loss.circumstances)
    return Finding(
        code=loss.cause,
        severity=severity,
        summary=summary_of(loss, survey),
        evidence=list(loss.seen),
        inferred=loss.inferred + _caveats(loss, survey),
        remedy=next(fitting, cause.remedies[0]).format_map(UNNAMED | loss.names),
    )


def coverage_of(survey: Survey, ranks_seen: int) -> str:
    """What the figures rest on."""
    seen = f"saw {ranks_seen:,} of {survey.evidence.world_size or ranks_seen:,} ranks"
    if survey.pace:
        seen += f" and {count(survey.pace.steps, 'step')}, by {survey.pace.source}"
    if ranks_seen > 1 and survey.rounds:
        seen += "; the waits are from " + _source_of_waits(survey)
    return seen


def _source_of_waits(survey: Survey) -> str:
    if not survey.recorded:
        return "sampled stacks"
    return "the process groups' counters" if survey.polled else "the flight recorder"


def _caveats(loss: Loss, survey: Survey) -> list[str]:
    caveats = []
    if survey.recorded and (trusted := set(loss.culprits) & set(survey.clocks.trusted)):
        caveats.append(
            f"the others keep pace with {rank_list(trusted)}, so the lateness is real, but its size holds only if "
            "the nodes' clocks agree"
        )
    on_gpus = any(one.member.uses_gpu for one in survey.timelines.values())
    if (on_gpus or not survey.timelines) and loss.cause != codes.GPU_THROTTLED:
        caveats.append("this is the CPU's side: if a GPU has work queued meanwhile, the loss is smaller")
    return caveats
