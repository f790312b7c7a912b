"""Time one job's standstill across many short looks."""

from collections.abc import Callable, Hashable, Iterable, Sequence

from gpudoctor.diagnose.verdict.standstill import LASTING_SECONDS
from gpudoctor.diagnose.waits.motion import BATCH_FACTS, is_gloo
from gpudoctor.diagnose.waits.work import (
    Work,
    new_message,
    new_step,
    unmeasured,
    work_between,
    work_in_window,
)
from gpudoctor.model.evidence import Evidence, Member
from gpudoctor.model.output import OutputLine, OutputSample
from gpudoctor.model.report import Report
from gpudoctor.model.stacks import Thread
from gpudoctor.model.stall import Stall, StallState

_LONGEST_REST = 90.0  # Between two looks. Beyond it we were suspended ourselves, and saw nothing.
_DATA_ROLES = ("rank", "dataloader-worker")


class StallClock:
    def __init__(self) -> None:
        self._stall = Stall()
        self._last: Evidence | None = None
        self._last_time = 0.0
        self._position: Hashable = None
        self._picture: Hashable = None
        self._output: dict[str, OutputSample] = {}

    def note(self, evidence: Evidence, report: Report, now: float) -> Stall:
        """Take in a look that ended at `now`. A hang's length is also noted in the evidence and the report."""
        window = evidence.window or 0.0
        between = list(work_between(self._last, evidence)) if self._last else []
        elapsed = min(now - self._last_time, window + _LONGEST_REST) if self._last else window
        stepped = self._printed(evidence, new_step) is not None
        position, picture = _position(evidence), _picture(evidence, report)
        # The first reply from RAS can change the picture of a job that has not moved.
        same_sources = self._last is not None and bool(self._last.ras) == bool(evidence.ras)
        moved = position != self._position or (same_sources and picture != self._picture)
        moved = moved or stepped or any(map(_is_the_jobs_own, between))
        work = self._sign_of_work(evidence, between)

        state, before = _state(report), self._stall
        still_since_before = bool(state and before.state) and not stepped
        if report.verdict != "hung" or report.suspended:
            hung_seconds = 0.0
        elif before.hung_seconds and not moved:
            hung_seconds = before.hung_seconds + elapsed
        else:
            hung_seconds = window
        self._stall = Stall(
            state=state,
            seconds=before.seconds + elapsed if still_since_before else 0.0,
            hung_seconds=hung_seconds,
            quiet_seconds=0.0 if work else before.quiet_seconds + elapsed,
            last_work=work or before.last_work,
        )

        self._last, self._last_time = evidence, now
        self._position, self._picture = position, picture
        self._output = {output.name: output.samples[-1] for output in evidence.output if output.samples}
        if hung_seconds:
            evidence.stalled_before = round(hung_seconds - window, 3)
            report.stalled_seconds = max(report.stalled_seconds or 0.0, round(hung_seconds, 3))
            report.lasting = report.lasting or hung_seconds > LASTING_SECONDS
        return self._stall

    def _sign_of_work(self, evidence: Evidence, between: Sequence[Work]) -> str | None:
        if line := self._printed(evidence, new_step) or self._printed(evidence, new_message):
            return f"it printed {line.text!r}"
        own = [member for member in evidence.members if not member.outsider]
        if work := next(work_in_window(evidence, own), None) or next(iter(between), None):
            return str(work)
        return unmeasured(evidence)

    def _printed(
        self, evidence: Evidence, find: Callable[[OutputSample, OutputSample], OutputLine | None]
    ) -> OutputLine | None:
        """What `find` finds in the output that has come since the last look."""
        for output in evidence.output:
            if output.samples:
                before = self._output.get(output.name, output.samples[0])
                if line := find(before, output.samples[-1]):
                    return line
        return None


def _state(report: Report) -> StallState | None:
    if report.suspended:
        return "suspended"
    if report.at_terminal:
        return "prompt"
    if report.verdict == "hung":
        return "hung"
    if report.phase:
        return "phase"
    if report.verdict == "unclear":
        return "unclear"
    return None


def _is_the_jobs_own(work: Work) -> bool:
    """Work in the main thread of a rank or its worker is progress. Elsewhere it is only a reason for doubt."""
    return work.member.role in _DATA_ROLES and work.thread is not None and work.thread.main


def _position(evidence: Evidence) -> Hashable:
    """How far the ranks and their workers have come, by counters that only ever rise."""
    members = (member for member in evidence.members if member.role in _DATA_ROLES)
    collectives = ((track.rank, track.group, track.backend, track.enqueued) for track in evidence.tracks)
    return frozenset(collectives), _thread_positions(members)


def _picture(evidence: Evidence, report: Report) -> Hashable:
    """Who waits where, and how far those have come."""
    on_chain = {link.pid for link in report.chain}
    members = (member for member in evidence.members if member.pid in on_chain and not member.outsider)
    launched = (
        (one.hash, rank.rank, sum(rank.counts.values()))
        for reply in evidence.ras[-1:]
        for one in reply.communicators
        for rank in one.ranks
    )
    chain = tuple((link.pid, link.file, link.line, link.resource) for link in report.chain)
    return chain, _thread_positions(members), frozenset(launched)


def _thread_positions(members: Iterable[Member]) -> Hashable:
    return frozenset(
        (member.host, thread.tid, _bytes_moved(member, thread), *map(thread.facts.get, BATCH_FACTS))
        for member in members
        for thread in member.threads
        if thread.counters and (thread.main or is_gloo(thread))
    )


def _bytes_moved(member: Member, thread: Thread) -> int | None:
    """Over the thread's life. Of no use where our own requests for stacks add to it."""
    return None if member.signalled else thread.counters[-1].io_bytes
