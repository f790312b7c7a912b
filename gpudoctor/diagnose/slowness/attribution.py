"""Put a job's lost time down to its causes.

Whatever the late rank spends more time on than its peers explains the wait for it. What all the ranks
spend on input, checkpoints, collections or queueing for a CPU is lost as well, though nobody waits for it.
"""

from collections.abc import Callable
from statistics import fmean
from typing import NamedTuple

from gpudoctor.causes import slow_codes as codes
from gpudoctor.diagnose.slowness.cpus import are_placed_apart, contention, describe_starvation
from gpudoctor.diagnose.slowness.estimates import estimate
from gpudoctor.diagnose.slowness.gpus import add_gpu_losses
from gpudoctor.diagnose.slowness.hot_spots import spots_of_late_ranks
from gpudoctor.diagnose.slowness.loss import WORTH_REPORTING, Loss
from gpudoctor.diagnose.slowness.pauses import describe_checkpoints, describe_collections, describe_input
from gpudoctor.diagnose.slowness.survey import Survey, is_pipeline
from gpudoctor.diagnose.slowness.timelines import Usage
from gpudoctor.model.wording import Phrase, rank_list, seconds_text

Measure = Callable[[Usage], float]

_EXPLAINS = 0.5  # Of the wait for the late rank.
_MORE_WORK = 1.3  # Times the peers' CPU time.
_SOME = 0.1
_EVERY_JOB_PAYS = (
    0.05  # A share that the culprit's peers may spend on the same thing without its being a fault.
)


class _Thief(NamedTuple):
    cause: str
    measure: Measure
    describe: Callable[[Loss, Survey], None]


# The first that explains the wait is its cause: a collection or a starved CPU also draws out the others.
_THIEVES = (
    _Thief(codes.GC_PAUSES, lambda usage: usage.collecting, describe_collections),
    _Thief(codes.SLOW_CHECKPOINT, lambda usage: usage.seconds_in("checkpoint"), describe_checkpoints),
    _Thief(codes.INPUT_BOUND, lambda usage: usage.seconds_in("input"), describe_input),
    _Thief(codes.CPU_STARVED, lambda usage: usage.queued, describe_starvation),
)


def find_losses(survey: Survey) -> list[Loss]:
    """Every loss that could be measured, the one to report first."""
    if not survey.rounds:
        return []
    behind_the_wait = _cause_of_waiting(survey)
    thieves = _THIEVES if survey.timelines else ()
    losses = [_loss_to(thief, survey, thief.cause == behind_the_wait) for thief in thieves]
    if behind_the_wait is None:
        losses.append(_loss_to_late_ranks(survey))
    add_gpu_losses(losses, survey)
    return sorted(losses, key=_importance, reverse=True)


def _importance(loss: Loss) -> tuple[bool, float]:
    """A fault in the job comes before a load that all its ranks share, which may well pass."""
    is_shared_load = loss.cause == codes.CPU_STARVED and not loss.culprits
    return loss.share >= WORTH_REPORTING and not is_shared_load, loss.share


def _late_and_rest(survey: Survey, measure: Measure) -> tuple[list[float], list[float]]:
    """For each round, the late rank's seconds and the mean of its peers'. What was not sampled counts as alike."""
    own, rest = [], []
    for one, late in zip(survey.rounds, survey.imbalance.late, strict=True):
        excluded = {late, *survey.imbalance.culprits}
        peers = [measure(usage) for rank, usage in one.usages.items() if rank not in excluded]
        mine = [measure(one.usages[late])] if late in one.usages else []
        own.append(fmean(mine or peers or [0.0]))
        rest.append(fmean(peers or mine or [0.0]))
    return own, rest


def _excess(survey: Survey, measure: Measure) -> float:
    own, rest = _late_and_rest(survey, measure)
    return sum(own) - sum(rest)


def _cause_of_waiting(survey: Survey) -> str | None:
    """None where the late ranks simply have more to do, or do what we cannot see."""
    waited = sum(survey.imbalance.lost)
    if not survey.timelines or waited <= 0:
        return None
    own, rest = map(sum, _late_and_rest(survey, lambda usage: usage.ran))
    computes_more = own > _MORE_WORK * rest and own - rest > _SOME * waited
    for thief in _THIEVES:
        if _excess(survey, thief.measure) >= _EXPLAINS * waited:
            # On a busy node, a rank that has more to compute also queues for longer.
            return None if thief.cause == codes.CPU_STARVED and computes_more else thief.cause
    total = sum(survey.seconds)
    if computes_more or contention(survey) < _EXPLAINS * waited / total:
        return None
    # The ranks queue enough for that alone to scatter their arrivals. Only a line can show more than that.
    queued = sum(_late_and_rest(survey, lambda usage: usage.queued)[0])
    if not survey.imbalance.culprits and queued >= _EXPLAINS * waited:
        return codes.CPU_STARVED
    on_lines = sum(spot.share for spot in spots_of_late_ranks(survey, waited / total)) * total
    unexplained = on_lines - max(0.0, _excess(survey, lambda usage: usage.queued))
    return None if unexplained >= _EXPLAINS * waited else codes.CPU_STARVED


def _loss_to(thief: _Thief, survey: Survey, explains_the_wait: bool) -> Loss:
    if explains_the_wait:
        lost, culprits = _with_the_wait(thief, survey)
    else:
        lost, culprits = [fmean(map(thief.measure, one.usages.values())) for one in survey.rounds], []
    loss = Loss(cause=thief.cause, estimate=estimate(lost, survey.seconds), culprits=culprits)
    if loss.share >= WORTH_REPORTING:
        thief.describe(loss, survey)
    return loss


def _with_the_wait(thief: _Thief, survey: Survey) -> tuple[list[float], list[int]]:
    """The seconds lost in each round to a cause that also makes ranks late, and who is to blame."""
    culprits, seconds = survey.imbalance.culprits, survey.seconds
    _, shared = _late_and_rest(survey, thief.measure)
    waited = survey.imbalance.lost if culprits else _waits_for_the_last(survey)
    both = [one + other for one, other in zip(waited, shared, strict=True)]
    peers_share = estimate(shared, seconds).share
    # Where the others lose as much themselves, the late rank is merely the unluckiest.
    if not culprits or estimate(waited, seconds).share < min(WORTH_REPORTING, peers_share):
        return both, []
    if thief.cause != codes.CPU_STARVED:
        return (waited if peers_share < _EVERY_JOB_PAYS else both), culprits
    if not are_placed_apart(survey, culprits):
        return both, []
    # What crowds one rank's CPUs pushes a little work onto its peers'. A heavy load on them is another matter.
    return (both if peers_share < WORTH_REPORTING else waited), culprits


def _waits_for_the_last(survey: Survey) -> list[float]:
    """For each round, how much longer than the late rank its peers waited."""
    leads = []
    for one, late in zip(survey.rounds, survey.imbalance.late, strict=True):
        peers = [waited for rank, waited in one.waits.items() if rank != late]
        leads.append(fmean(peers) - one.waits[late])
    return leads


def _loss_to_late_ranks(survey: Survey) -> Loss:
    culprits = survey.imbalance.culprits
    found = estimate(survey.imbalance.lost, survey.seconds)
    loss = Loss(
        cause=codes.SLOW_RANK if culprits else codes.UNEVEN_WORK,
        estimate=found._replace(margin=min(1.0, found.margin + survey.doubt)),
        culprits=culprits,
    )
    if not survey.timelines:
        loss.circumstances.add("no-stacks")
    elif loss.share >= WORTH_REPORTING:
        describe_late_ranks(loss, survey)
    return loss


def describe_late_ranks(loss: Loss, survey: Survey) -> None:
    loss.hot_spots = spots_of_late_ranks(survey, loss.share)
    if loss.hot_spots:
        loss.circumstances.add("line-found")
    elif _waits_for_its_gpu(loss, survey):
        loss.doubt = (
            "the late rank waits for its GPU meanwhile, which may be slow, or may only be asked for a value "
            "that the other ranks do not wait for"
        )
    else:
        loss.inferred.append(
            "no line of Python accounts for it: the time goes in backward, in C or on the GPU"
        )
    if is_pipeline(survey):
        loss.circumstances.add("pipeline")
    if loss.culprits and survey.pace:
        takes = Phrase(
            "take{s} {extra} a step longer than {its} peers", extra=seconds_text(loss.share * survey.pace[0])
        )
        loss.seen.append(f"{rank_list(loss.culprits)} {takes.of(len(loss.culprits))}")


def _waits_for_its_gpu(loss: Loss, survey: Survey) -> bool:
    own, _ = _late_and_rest(survey, lambda usage: usage.seconds_in("gpu"))
    return sum(own) >= _EXPLAINS * loss.share * sum(survey.seconds)
