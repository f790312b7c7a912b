"""Join what several files say about one attempt, and give every raw event and stack its global rank."""

from collections import defaultdict
from collections.abc import Sequence

from gpudoctor.model.evidence import Evidence
from gpudoctor.model.findings import Gap
from gpudoctor.model.logs import Event, LogFacts
from gpudoctor.readers.collectives.watchdog import WatchdogLine, tracks_of
from gpudoctor.readers.logs.events import RawEvent
from gpudoctor.readers.logs.reader import LogPart
from gpudoctor.readers.stacks.merge import fuse_dumps
from gpudoctor.readers.text.ranks import RankBook

_TORN = Gap(
    "the stacks that faulthandler dumped",
    "several processes wrote them to one stream at once, word by word",
    "give each rank a file of its own, as gpudoctor.enable_stack_dumps() does",
)


def fuse_logs(parts: Sequence[LogPart], book: RankBook) -> Evidence:
    """`book` may already know ranks from other sources."""
    for part in parts:
        _teach(book, part)
    sightings = [seen for part in parts for seen in part.sightings]
    group_ranks_are_global = _one_group(sightings, book)
    events = [
        _event(raw_event, book, group_ranks_are_global) for part in parts for raw_event in part.raw_events
    ]
    tracks = tracks_of(
        [
            (rank, seen)
            for seen in sightings
            if (
                rank := _first(
                    book.resolve(seen.speaker), seen.group_rank if group_ranks_are_global else None
                )
            )
            is not None
        ]
    )
    speakers = {speaker for part in parts for speaker in part.speakers}
    speakers |= {
        told.speaker
        for part in parts
        for told in part.introductions
        if told.speaker and not told.communicator
    }
    ranks = {
        *map(book.resolve, speakers),
        *(event.rank for event in events),
        *(track.rank for track in tracks),
    }
    ranks |= {rank for part in parts for agent in part.widths for rank in book.ranks_of_node(agent)}
    covered = sorted(rank for rank in ranks if rank is not None)
    size = book.world_size if book.world_size and book.world_size > max(covered, default=0) else None
    members = fuse_dumps((dump for part in parts for dump in part.dumps), book)
    stalled = any(part.ending.dumped for part in parts)
    alarmed = any(part.ending.alarmed for part in parts)
    log = LogFacts(
        events=events,
        ranks=covered,
        waiting=sorted({track.rank for track in tracks if track.calls}),
        world_size=size,
        launcher_blames=next((book.resolve(part.blamed) for part in parts if part.blamed), None),
        finished=any(part.ending.finished for part in parts),
        # A dump in a file of its own may be later than all progress.
        working=any(part.ending.working for part in parts) and not (stalled or alarmed),
        dumped=stalled,
        used_gpu=any(part.used_gpu for part in parts),
    )
    gaps = [_TORN] if any(part.torn for part in parts) else []
    return Evidence(world_size=size, members=members, tracks=tracks, log=log, gaps=gaps)


def _teach(book: RankBook, part: LogPart) -> None:
    for speaker in (*part.speakers, *(dump.speaker for dump in part.dumps)):
        book.learn(speaker)
    for agent, width in part.widths.items():
        book.learn_width(agent, width)
    book.tasks_are_nodes |= bool(part.widths) or any(told.launcher for told in part.introductions)
    # Each node's torchrun reports one failure.
    reports = {
        raw_event.speaker
        for raw_event in part.raw_events
        if "failed (exitcode" in raw_event.event.citation.text
    }
    book.several_nodes |= len(reports) > 1
    # NCCL numbers ranks within each communicator, and only the largest can be the whole job.
    largest = max((told.communicator or 0 for told in part.introductions), default=0)
    stated = [told.world_size for told in part.introductions if told.world_size]
    book.world_size = max([book.world_size or 0, largest, *stated]) or None
    in_largest = [
        told.speaker for told in part.introductions if told.speaker and told.communicator == largest
    ]
    whole_job = largest == book.world_size and len({one.rank for one in in_largest}) == len(
        {(one.host, one.pid) for one in in_largest}
    )
    for told in part.introductions:
        book.several_nodes |= told.several_nodes
        if told.speaker and (told.communicator is None or (whole_job and told.communicator == largest)):
            book.learn(told.speaker)


def _one_group(sightings: list[WatchdogLine], book: RankBook) -> bool:
    """Before torch 2.2 the watchdog gave only a rank's number in its group. Is that its global rank here?"""
    ages = defaultdict(set)
    for seen in sightings:
        if seen.group_id or (
            not seen.known_from_ras and book.resolve(seen.speaker) not in (None, seen.group_rank)
        ):
            return False
        if seen.call:
            ages[seen.group_rank, seen.call.seq].add(seen.call.age)
    return all(len(different) == 1 for different in ages.values())


def _event(raw_event: RawEvent, book: RankBook, group_ranks_are_global: bool) -> Event:
    event = raw_event.event
    event.rank = _first(
        book.resolve(raw_event.speaker), raw_event.group_rank if group_ranks_are_global else None
    )
    event.host, event.pid = raw_event.speaker.host, raw_event.speaker.pid
    if raw_event.group_rank not in (None, event.rank):
        event.named = []  # They are numbers within some smaller group.
    return event


def _first(*ranks: int | None) -> int | None:
    return next((rank for rank in ranks if rank is not None), None)
