"""The share of a job's time that is lost, and how sure that is, from the seconds lost in each round."""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import stdev
from typing import NamedTuple

_SMALLEST_MARGIN = 0.02  # The lag of sampling and polling biases a share by about this much.
_HEAVY = 1 / 3  # Of the worst round's loss.
_STEADY_SPACING = 1.25


class Estimate(NamedTuple):
    share: float
    margin: float  # The true share is this close, 19 times in 20.
    episodes: float  # About how many rounds the loss is spread over.


def estimate(lost: Sequence[float], seconds: Sequence[float]) -> Estimate:
    squares = sum(one**2 for one in lost if one > 0)
    episodes = sum(one for one in lost if one > 0) ** 2 / squares if squares else 0.0
    share, margin = _ratio(lost, seconds)
    if cycles := _cycles(lost):
        share, cycle_margin = _ratio(*([sum(values[one]) for one in cycles] for values in (lost, seconds)))
        margin = min(margin, cycle_margin)
    return Estimate(min(1.0, max(0.0, share)), min(1.0, max(_SMALLEST_MARGIN, margin)), episodes)


def is_surely_positive(values: Sequence[float], standard_errors: float) -> bool:
    if len(values) < 2:
        return False
    return sum(values) > standard_errors * stdev(values) * math.sqrt(len(values))


def _ratio(lost: Sequence[float], seconds: Sequence[float]) -> tuple[float, float]:
    total = sum(seconds)
    share = sum(lost) / total
    if (freedom := len(lost) - 1) < 1:
        return share, 1.0
    students_t = 1.96 + 2.4 / freedom + 4 / freedom**2  # Within 3% from two degrees of freedom on.
    spread = stdev(one - share * length for one, length in zip(lost, seconds, strict=True))
    return share, students_t * spread * math.sqrt(len(lost)) / total


def _cycles(lost: Sequence[float]) -> list[slice]:
    """The whole cycles of a loss that comes every few rounds. The window's ends cut two others at random."""
    heavy = [index for index, one in enumerate(lost) if one > _HEAVY * max(lost)]
    spacings = [after - before for before, after in pairwise(heavy)]
    if not spacings or min(spacings) < 2 or max(spacings) > _STEADY_SPACING * min(spacings):
        return []
    if max(heavy[0], len(lost) - 1 - heavy[-1]) > max(spacings):
        return []  # It does not go on in that rhythm.
    return [slice(before + 1, after + 1) for before, after in pairwise(heavy)]
