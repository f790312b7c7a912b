"""Describe time that is lost to input, checkpoints and Python's collector."""

import re
from collections.abc import Mapping
from statistics import fmean

from gpudoctor.causes import slow_codes as codes
from gpudoctor.diagnose.slowness.cpus import describe_starvation, is_crowded
from gpudoctor.diagnose.slowness.hot_spots import busiest_lines, places_during_collections
from gpudoctor.diagnose.slowness.loss import Loss
from gpudoctor.diagnose.slowness.survey import Survey
from gpudoctor.diagnose.slowness.timelines import Place, Span, State, Timeline, timelines_of
from gpudoctor.diagnose.waits.activity import activity_of
from gpudoctor.diagnose.waits.thread_wait import main_thread
from gpudoctor.model.evidence import Member
from gpudoctor.model.wording import count, percent, seconds_text

_AS_BUSY = 0.85
_HALF = 0.5
_EXPLICIT_COLLECTION = re.compile(r"\bcollect\(")


def describe_input(loss: Loss, survey: Survey) -> None:
    sampled = timelines_of(survey.evidence, "dataloader-worker", {})
    busy = {rank: _busy_share(timeline) for rank, timeline in sampled.items()}
    if _only_the_handover_is_slow(busy, loss.culprits) and is_crowded(survey):
        # Passing a batch on takes several threads of two processes, and each must queue for a CPU in turn.
        loss.cause, loss.culprits = codes.CPU_STARVED, []
        describe_starvation(loss, survey)
        return
    if _all_are_as_busy(busy, loss.culprits):
        # With equally slow loaders, the rank whose workers happen to be behind does all the waiting for input.
        loss.culprits = []
    ranks = loss.culprits or list(survey.timelines)
    own = _places_in(survey, ranks, "input")
    workers = [one for one in survey.evidence.members if one.role == "dataloader-worker"]
    workers = [one for one in workers if one.rank in ranks or not loss.culprits]
    sampled = {rank: timeline for rank, timeline in sampled.items() if rank in ranks or not loss.culprits}
    if _loads_for_itself(survey, ranks, bool(workers)):
        loss.hot_spots = busiest_lines(own, survey.timelines, loss.share)
        loss.circumstances.add("no-workers")
        loss.seen.append("the batches are loaded in the training process itself, with no workers")
        return
    at_work = {rank: _at_work(timeline) for rank, timeline in sampled.items() if busy[rank] >= _HALF}
    loss.hot_spots = busiest_lines(at_work, sampled, loss.share)
    for spot in loss.hot_spots:
        spot.in_workers = True
    loss.hot_spots = loss.hot_spots or busiest_lines(own, survey.timelines, loss.share)
    if sampled and workers:
        _describe_workers(loss, workers, fmean(busy[rank] for rank in sampled))


def describe_checkpoints(loss: Loss, survey: Survey) -> None:
    ranks = loss.culprits or list(survey.timelines)
    loss.hot_spots = busiest_lines(_places_in(survey, ranks, "checkpoint"), survey.timelines, loss.share)
    saves = (
        one.stretches(lambda place: place.state == "checkpoint") for one in _timelines(survey, ranks).values()
    )
    _count_pauses(loss, "checkpoint", max(saves, key=len, default=[]), "")


def describe_collections(loss: Loss, survey: Survey) -> None:
    timelines = _timelines(survey, loss.culprits or list(survey.timelines))
    places = {rank: places_during_collections(timeline) for rank, timeline in timelines.items()}
    loss.hot_spots = busiest_lines(places, timelines, loss.share)
    if any(_EXPLICIT_COLLECTION.search(spot.source or "") for spot in loss.hot_spots[:1]):
        loss.circumstances.add("explicit-collection")
    collections = [span for timeline in timelines.values() for span in timeline.collections]
    _count_pauses(loss, "collection", collections, " across the ranks" if len(timelines) > 1 else "")


def _count_pauses(loss: Loss, noun: str, spans: list[Span], where: str) -> None:
    if spans:
        longest = seconds_text(max(end - start for start, end in spans))
        loss.seen.append(f"saw {count(len(spans), noun)}{where}; the longest took {longest}")


def _timelines(survey: Survey, ranks: list[int]) -> dict[int, Timeline]:
    return {rank: survey.timelines[rank] for rank in ranks if rank in survey.timelines}


def _places_in(survey: Survey, ranks: list[int], state: State) -> dict[int, dict[Place, float]]:
    return {
        rank: {place: seconds for place, seconds in timeline.whole().places.items() if place.state == state}
        for rank, timeline in _timelines(survey, ranks).items()
    }


def _at_work(timeline: Timeline) -> dict[Place, float]:
    return {place: seconds for place, seconds in timeline.whole().places.items() if place.state != "idle"}


def _busy_share(timeline: Timeline) -> float:
    return sum(_at_work(timeline).values()) / max(timeline.end - timeline.start, 0.001)


def _only_the_handover_is_slow(busy: Mapping[int, float], culprits: list[int]) -> bool:
    own = [share for rank, share in busy.items() if rank in culprits or not culprits]
    return bool(own) and max(own) < _HALF


def _all_are_as_busy(busy: Mapping[int, float], culprits: list[int]) -> bool:
    own = [share for rank, share in busy.items() if rank in culprits]
    peers = [share for rank, share in busy.items() if rank not in culprits]
    return bool(own and peers) and fmean(peers) >= _AS_BUSY * max(_AS_BUSY, *own)


def _loads_for_itself(survey: Survey, ranks: list[int], has_workers: bool) -> bool:
    """Whether the ranks fetch their samples themselves. Between two epochs there may be no workers either."""
    if has_workers:
        return False
    return not any(one.waited_for_workers() for one in _timelines(survey, ranks).values())


def _describe_workers(loss: Loss, workers: list[Member], busy: float) -> None:
    activities = [one for worker in workers if (one := activity_of(main_thread(worker).counters))]
    if not activities:
        return
    ran = fmean(one.cpu_seconds / one.seconds for one in activities)
    queued = fmean(one.queued_seconds / one.seconds for one in activities)
    if busy < _HALF:
        doing = "they are mostly idle, so the time goes in starting them or in handing the batches over"
    elif ran + queued < _HALF * busy:
        loss.circumstances.add("workers-wait")
        doing = "they mostly wait, as for storage or a server"
    elif queued > _HALF * ran:
        loss.circumstances.add("workers-starved")
        doing = f"they compute, and queue for a CPU {percent(queued)} of the time"
    else:
        loss.circumstances.add("workers-compute")
        doing = "they compute"
    usage = f"busy {percent(busy)} of the time and on a CPU {percent(ran)}"
    loss.seen.append(f"{count(len(workers), 'DataLoader worker')}, {usage}: {doing}")
