"""Find a rank that spends its time elsewhere than its peers, where no wait of theirs could be recognised."""

from collections import Counter, defaultdict
from statistics import median

from gpudoctor.causes import slow_codes as codes
from gpudoctor.diagnose.slowness.estimates import estimate, is_surely_positive
from gpudoctor.diagnose.slowness.imbalance import Imbalance
from gpudoctor.diagnose.slowness.loss import WORTH_REPORTING, Loss
from gpudoctor.diagnose.slowness.rounds import Round
from gpudoctor.diagnose.slowness.survey import Survey
from gpudoctor.diagnose.slowness.timelines import WAITING
from gpudoctor.model.stacks import Frame

_STANDARD_ERRORS = 5.0  # Every line of every rank gets its chance.
_NEARLY_ALWAYS = 0.9


def always_last(survey: Survey) -> int | None:
    """The rank that the recorder shows to be last at nearly every step."""
    for rank, times in Counter(one.last for one in survey.steps).most_common(1):
        if times >= _NEARLY_ALWAYS * len(survey.steps):
            return rank
    return None


def odd_rank_loss(survey: Survey) -> Loss | None:
    """The loss if the odd rank is late and its peers wait for it. It has no culprit where two are equally odd."""
    if len(survey.timelines) < 2 or not survey.rounds:
        return None
    last = always_last(survey)
    by_round = [_seconds_by_line(one) for one in survey.rounds]
    usual = [{line: median(seconds.values()) for line, seconds in one.items()} for one in by_round]
    ranks = [last] if last is not None and last in survey.timelines else list(survey.timelines)
    extra = {rank: _extra_seconds(rank, by_round, usual) for rank in ranks}
    if len(survey.timelines) == 2:  # Their median is halfway between them.
        extra = {rank: [2 * one for one in seconds] for rank, seconds in extra.items()}
    odd = max(extra, key=lambda rank: sum(extra[rank]))
    found = estimate(extra[odd], survey.seconds)
    if found.share < WORTH_REPORTING:
        return None
    survey.imbalance = Imbalance([odd], [odd] * len(survey.rounds), extra[odd])
    is_known = odd == last or len(survey.timelines) > 2
    return Loss(cause=codes.SLOW_RANK, estimate=found, culprits=[odd] if is_known else [])


def _seconds_by_line(one: Round) -> dict[Frame, dict[int, float]]:
    seconds: dict[Frame, dict[int, float]] = defaultdict(lambda: dict.fromkeys(one.usages, 0.0))
    for rank, usage in one.usages.items():
        for place, spent in usage.places.items():
            if place.lines and place.state not in WAITING:
                seconds[place.lines[0]][rank] += spent
    return seconds


def _extra_seconds(
    rank: int, by_round: list[dict[Frame, dict[int, float]]], usual: list[dict[Frame, float]]
) -> list[float]:
    """For each round, its seconds beyond the usual on those lines where it surely spends more."""
    totals = [0.0] * len(by_round)
    for line in {line for one in by_round for line, seconds in one.items() if seconds[rank]}:
        extra = [
            own[line][rank] - typical[line] if line in own else 0.0
            for own, typical in zip(by_round, usual, strict=True)
        ]
        if is_surely_positive(extra, _STANDARD_ERRORS):
            totals = [before + more for before, more in zip(totals, extra, strict=True)]
    return totals
