"""Number the ranks of an inference server by their titles."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from gpudoctor.diagnose.processes.roles import title_position
from gpudoctor.model.process import Process

# Outermost first. Other kinds, such as EP, only divide the same ranks in another way.
_KINDS = ("DP", "PP", "PCP", "TP")
_LARGEST_SERVER = 1 << 16  # A title is the job's to choose, and we iterate over world sizes.


class TitledRanks(NamedTuple):
    numbers: dict[int, int]  # By pid.
    world_size: int  # The least that the titles imply: other nodes may have more.


def rank_by_titles(parts: Iterable[Process]) -> TitledRanks | None:
    """The parts that have a rank's title. Where the titles do not tell them apart, the oldest comes first."""
    oldest_first = sorted(parts, key=lambda part: (part.start_ticks, part.pid))
    titles = ((part.pid, title_position(" ".join(part.command))) for part in oldest_first)
    places = {pid: place for pid, place in titles if place is not None}
    if not places:
        return None
    # With data-parallel attention, SGLang's TP already counts across the DP groups.
    for kinds in (_KINDS[1:], _KINDS):
        ranks = _count_through(places, kinds)
        if len(set(ranks.numbers.values())) == len(places) and ranks.world_size <= _LARGEST_SERVER:
            return ranks
    return TitledRanks({pid: number for number, pid in enumerate(places)}, len(places))


def _count_through(places: Mapping[int, Mapping[str, int]], kinds: tuple[str, ...]) -> TitledRanks:
    sizes = {kind: 1 + max(place.get(kind, 0) for place in places.values()) for kind in kinds}
    numbers = dict.fromkeys(places, 0)
    for pid, place in places.items():
        for kind, size in sizes.items():
            numbers[pid] = numbers[pid] * size + place.get(kind, 0)
    return TitledRanks(numbers, math.prod(sizes.values()))
