"""Find a rank that spends its time elsewhere than its peers, where no wait of theirs could be recognised."""

from collections import Counter, defaultdict
from statistics import median

from msgspec.structs import replace

from gpudoctor.causes import slow_codes as codes
from gpudoctor.diagnose.slowness.attribution import describe_late_ranks
from gpudoctor.diagnose.slowness.estimates import estimate, is_surely_positive
from gpudoctor.diagnose.slowness.imbalance import Imbalance
from gpudoctor.diagnose.slowness.loss import WORTH_REPORTING, Loss
from gpudoctor.diagnose.slowness.rounds import Round
from gpudoctor.diagnose.slowness.survey import Survey
from gpudoctor.diagnose.slowness.timelines import WAITING
from gpudoctor.model.stacks import Frame

_STANDARD_ERRORS = 5.0  # Every line of every rank gets its chance.
_NEARLY_ALWAYS = 0.9
_SOME_WAITING = 0.02


def odd_rank_loss(survey: Survey) -> Loss | None:
    """What is lost if the odd rank is late. That is in doubt, unless the recorder shows it to trail far behind."""
    trailing = _trailing_rank(survey)
    if len(survey.timelines) < 2 or (trailing is None and _waits_are_known(survey)):
        return None
    by_round = [_seconds_by_line(one) for one in survey.rounds]
    usual = [{line: median(seconds.values()) for line, seconds in one.items()} for one in by_round]
    ranks = list(survey.timelines) if trailing is None else [trailing]
    extra = {rank: _extra_seconds(rank, by_round, usual) for rank in ranks}
    odd = max(extra, key=lambda rank: sum(extra[rank]))
    is_pair = len(survey.timelines) == 2  # Each is then as odd as the other, and their median is halfway.
    lost = [seconds * (2 if is_pair else 1) for seconds in extra[odd]]
    loss = Loss(cause=codes.SLOW_RANK, estimate=estimate(lost, survey.seconds))
    if loss.share < WORTH_REPORTING:
        return None
    if trailing is not None or not is_pair:
        loss.culprits = [odd]
        describe_late_ranks(loss, replace(survey, imbalance=Imbalance([odd], [odd] * len(lost), lost)))
    if trailing is None:
        loss.doubt = "the ranks spend their time in different places, but none was seen to wait for another"
    return loss


def _trailing_rank(survey: Survey) -> int | None:
    """The rank that is always more than a step behind. On a GPU its peers' CPUs need not wait in any call."""
    behind = Counter(one.last for one in survey.steps if one.spread > one.seconds)
    for rank, times in behind.most_common(1):
        if times >= _NEARLY_ALWAYS * len(survey.steps) and rank in survey.timelines:
            return rank
    return None


def _waits_are_known(survey: Survey) -> bool:
    sampled = (one.whole.seconds_in(*WAITING) / one.seconds for one in survey.timelines.values())
    return survey.recorded or max(sampled) >= _SOME_WAITING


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
