"""Arrival lateness as a grid of ranks by steps, small enough to draw however large the job."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpudoctor.model.wording import ranges

_MOST_ROWS, _MOST_STEPS = 48, 120
_SHADES = 10


class Cell(NamedTuple):
    step: int
    seconds: float
    shade: float  # From 0 to 1.


class GridRow(NamedTuple):
    label: str
    is_culprit: bool
    cells: list[Cell]


class LatenessGrid(NamedTuple):
    rows: list[GridRow]
    steps: int
    darkest: float  # The seconds that a full shade stands for.


def lateness_grid(
    lateness: Mapping[int, Sequence[float]], culprits: Sequence[int], step_seconds: float
) -> LatenessGrid:
    """The latest steps. In a large job a row stands for several ranks, and shows the latest of them."""
    ranks = sorted(lateness)
    size = math.ceil(len(ranks) / _MOST_ROWS)
    bands = [ranks[start : start + size] for start in range(0, len(ranks), size)]
    series = [
        list(map(max, zip(*(lateness[rank][-_MOST_STEPS:] for rank in band), strict=True))) for band in bands
    ]
    # Against the step, so that a healthy job's jitter stays pale.
    darkest = max(step_seconds / 4, *map(max, series)) or 1.0
    rows = [
        GridRow(
            ranges(band, 3),
            not set(band).isdisjoint(culprits),
            [Cell(step, one, round(one / darkest * _SHADES) / _SHADES) for step, one in enumerate(seconds)],
        )
        for band, seconds in zip(bands, series, strict=True)
    ]
    return LatenessGrid(rows, len(series[0]), darkest)
