"""The user's lines behind a loss."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping

from gpudoctor.diagnose.slowness.survey import Survey
from gpudoctor.diagnose.slowness.timelines import WAITING, Lines, Place, Timeline
from gpudoctor.model.slowness import HotSpot
from gpudoctor.model.stacks import Frame

_MOST_SPOTS = 5
_SMALLEST_SHARE = 0.02
_OF_THE_LOSS = 0.2
_OF_THE_LOSS_FOR_A_CALLER = 0.5

SecondsOn = dict[Lines, float]


def extra_time(survey: Survey) -> dict[int, SecondsOn]:
    """For each late rank, how much longer than its peers it spent on each line, outside waits."""
    culprits = survey.imbalance.culprits
    extra: dict[int, SecondsOn] = defaultdict(lambda: defaultdict(float))
    for one, late in zip(survey.rounds, survey.imbalance.late, strict=True):
        ranks = set(culprits or [late])
        peers = [usage for rank, usage in one.usages.items() if rank not in ranks]
        usual = _at_work(usage.places for usage in peers)
        for rank in ranks.intersection(one.usages) if peers else ():
            own = _at_work([one.usages[rank].places])
            for lines in own.keys() | usual.keys():
                extra[rank][lines] += own.get(lines, 0.0) - usual.get(lines, 0.0) / len(peers)
    return extra


def spots_of_late_ranks(survey: Survey, lost_share: float) -> list[HotSpot]:
    """Where the late ranks differ from their peers. A difference that is spread thin is put down to a caller."""
    extra = extra_time(survey)
    total = sum(survey.seconds)
    # Fixed culprits lose the same time side by side; ranks that take turns each lose their own.
    combine: Callable[[list[float]], float] = max if survey.imbalance.culprits else sum
    least = max(_SMALLEST_SHARE, _OF_THE_LOSS * lost_share)
    spots = _spots(_by_line(extra, lambda lines: lines[:1]), combine, total, least, survey.timelines)
    if not spots:
        least = max(_SMALLEST_SHARE, _OF_THE_LOSS_FOR_A_CALLER * lost_share)
        callers = _spots(_by_line(extra, set), combine, total, least, survey.timelines)
        depths = {
            (frame.file, frame.line): len(lines) - index
            for own in extra.values()
            for lines in own
            for index, frame in enumerate(lines)
        }
        spots = sorted(callers, key=lambda spot: -depths[spot.file, spot.line])[:1]
    for spot in spots:
        spot.share = min(spot.share, round(lost_share, 3))
    return spots


def busiest_lines(
    places: Mapping[int, Mapping[Place, float]], timelines: Mapping[int, Timeline], share: float
) -> list[HotSpot]:
    """Divide `share` among the lines, as the ranks' seconds in these places are divided."""
    seconds: dict[int, SecondsOn] = {rank: defaultdict(float) for rank in places}
    for rank, own in places.items():
        for place, spent in own.items():
            seconds[rank][place.lines] += spent
    total = sum(sum(own.values()) for own in seconds.values())
    if not (total and share):
        return []
    return _spots(
        _by_line(seconds, lambda lines: lines[:1]), sum, total / share, _OF_THE_LOSS * share / 2, timelines
    )


def places_during_collections(timeline: Timeline) -> Counter[Place]:
    places: Counter[Place] = Counter()
    for start, end in timeline.collections:
        places.update(timeline.places(start, end))
    return places


def _at_work(all_places: Iterable[Counter[Place]]) -> SecondsOn:
    seconds: SecondsOn = defaultdict(float)
    for places in all_places:
        for place, spent in places.items():
            if place.state not in WAITING:
                seconds[place.lines] += spent
    return seconds


def _by_line(
    seconds: Mapping[int, SecondsOn], credited: Callable[[Lines], Iterable[Frame]]
) -> dict[Frame, dict[int, float]]:
    by_line: dict[Frame, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for rank, own in seconds.items():
        for lines, spent in own.items():
            for frame in credited(lines):
                by_line[frame][rank] += spent
    return by_line


def _spots(
    by_line: Mapping[Frame, Mapping[int, float]],
    combine: Callable[[list[float]], float],
    total: float,
    least: float,
    timelines: Mapping[int, Timeline],
) -> list[HotSpot]:
    spots = []
    for frame, by_rank in by_line.items():
        share = combine(list(by_rank.values())) / total
        if share < least:
            continue
        ranks = sorted(
            rank for rank, spent in by_rank.items() if spent >= _OF_THE_LOSS * max(by_rank.values())
        )
        spots.append(
            HotSpot(
                ranks=ranks,
                file=frame.file,
                line=frame.line,
                function=frame.function,
                share=round(share, 3),
                source=timelines[ranks[0]].sources.get(frame),
            )
        )
    return sorted(spots, key=lambda spot: -spot.share)[:_MOST_SPOTS]
