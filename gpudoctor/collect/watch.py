"""Time a standstill across many short looks."""

import time
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from gpudoctor.collect.targets import Gone
from gpudoctor.diagnose.motion import BATCH_FACTS, is_gloo
from gpudoctor.diagnose.verdict import judge
from gpudoctor.model.evidence import Evidence
from gpudoctor.model.report import Report

# Between looks, a poll costs less of a CPU than this and a training step more.
_WORKING_SHARE = 0.05
_LONGEST_REST = 60.0  # A look costs about a second of one CPU.
_LOOKS_IN_A_HANG = 5
_WATCHDOG_MARGIN = 15.0


class Round(NamedTuple):
    jobs: list[Evidence]
    reports: list[Report]


def watch(look: Callable[[], list[Evidence]], hang_after: float) -> Iterator[Round]:
    """Yield each look. The last is of a hang that has lasted, or is empty because the jobs have ended."""
    clocks: dict[str | None, StallClock] = {}
    rest = min(_LONGEST_REST, hang_after / _LOOKS_IN_A_HANG)
    while True:
        try:
            jobs = look()
        except Gone:
            if not clocks:
                raise
            jobs = []
        reports = [judge(job) for job in jobs]
        clocks = {job.job: clocks.get(job.job) or StallClock() for job in jobs}
        left = [
            _seconds_left(clocks[job.job].update(job, report), hang_after, report)
            for job, report in zip(jobs, reports, strict=True)
        ]
        yield Round(jobs, reports)
        if min(left, default=0) <= 0:
            return
        time.sleep(min(rest, *left))


def _seconds_left(hung_for: float, hang_after: float, report: Report) -> float:
    """Until it is time to save: when the hang has lasted, or just before the watchdog destroys it."""
    if not hung_for:
        return float("inf")
    if report.watchdog_seconds:
        return min(hang_after - hung_for, report.watchdog_seconds - _WATCHDOG_MARGIN)
    return hang_after - hung_for


class StallClock:
    """How long one job has been seen hung, with nothing changing between the looks either."""

    def __init__(self) -> None:
        self._since: float | None = None
        self._position: Hashable = None
        self._cpu: dict[tuple[str | None, int | None], float] = {}
        self._last_look = 0.0

    def update(self, evidence: Evidence, report: Report) -> float:
        """Take in a look, and return the seconds. They are also noted in the evidence and the report."""
        now, window = time.monotonic(), evidence.window or 0.0
        position, cpu = _position(evidence, report), _cpu_seconds(evidence)
        worked = any(
            total - self._cpu.get(key, total) > _WORKING_SHARE * (now - self._last_look)
            for key, total in cpu.items()
        )
        if report.verdict != "hung" or report.suspended:
            self._since = None
        elif self._since is None or position != self._position or worked:
            self._since = now - window
        self._position, self._cpu, self._last_look = position, cpu, now
        if self._since is None:
            return 0.0
        evidence.stalled_before = round(now - self._since - window, 3)
        report.stalled_seconds = max(report.stalled_seconds or 0.0, round(now - self._since, 3))
        return now - self._since


def _position(evidence: Evidence, report: Report) -> Hashable:
    on_chain = {link.pid for link in report.chain}
    threads = (
        (member.host, thread.tid, thread.activity.total_io_bytes, *map(thread.facts.get, BATCH_FACTS))
        for member in evidence.members
        if member.role in ("rank", "dataloader-worker") or (member.pid in on_chain and not member.outsider)
        for thread in member.threads
        if thread.activity and (thread.main or is_gloo(thread))
    )
    launched = (
        (one.hash, rank.rank, sum(rank.counts.values()))
        for reply in evidence.ras[-1:]
        for one in reply.communicators
        for rank in one.ranks
    )
    return (
        frozenset(threads),
        frozenset(launched),
        frozenset((track.rank, track.group, track.enqueued) for track in evidence.tracks),
        tuple((link.pid, link.file, link.line, link.resource) for link in report.chain),
    )


def _cpu_seconds(evidence: Evidence) -> dict[tuple[str | None, int | None], float]:
    """Of the main threads that were at rest in this look; one that spins in a wait tells nothing."""
    return {
        (member.host, thread.tid): thread.activity.total_cpu_seconds
        for member in evidence.members
        if member.role in ("rank", "dataloader-worker")
        for thread in member.threads
        if thread.main and thread.activity and thread.activity.cpu < _WORKING_SHARE / 2
    }
