"""Where in a log the job made progress, finished or showed distress. What follows a failure says if it counts."""

from bisect import bisect_left
from collections import defaultdict
from typing import Literal

from msgspec import Struct

from gpudoctor.model.logs import Event
from gpudoctor.readers.logs.line_kinds import LineKind

Mark = LineKind | Literal["failure", "dump", "clean exit", "nameless exit"]

_TRAILING_LINES = 3  # Other output that may follow the last progress of a working job, or a lasting wait.
_LINES_PER_STEP = 100  # So much other output counts as progress, in a form that we do not know.


class LogEnding(Struct, kw_only=True):
    finished: bool = False
    working: bool = False
    alarmed: bool = False  # Its progress is followed by words of distress.
    dumped: bool = False


class Timeline:
    """Positions count the lines that were read, and only rise."""

    def __init__(self) -> None:
        self.position = 0
        self.last_progress = ""  # The line itself.
        self._marks: dict[Mark, list[int]] = defaultdict(list)

    def mark(self, mark: Mark) -> None:
        self._marks[mark].append(self.position)

    def settle_exits(self) -> None:
        """Take an exit with status 0 for the job's own, unless a failure follows: then it was a helper's."""
        own = [position for position in self._marks["nameless exit"] if position > self.latest("failure")]
        self._marks["finish"] = sorted(self._marks["finish"] + own)
        self._marks["clean exit"] = sorted(self._marks["clean exit"] + own)

    def latest(self, mark: Mark, span: range | None = None) -> int:
        """-1 if there is none."""
        positions = self._marks[mark]
        index = len(positions) if span is None else bisect_left(positions, span.stop)
        return positions[index - 1] if index and (span is None or positions[index - 1] in span) else -1

    def ending(self, attempt: range) -> LogEnding:
        progress, finish = self.latest("progress", attempt), self.latest("finish", attempt)
        dump, alarm = self.latest("dump", attempt), self.latest("alarm", attempt)
        calm = max(alarm, dump) < max(progress, finish)
        chatter = self._count("other", range(progress, attempt.stop))
        # "Saving checkpoint" as the last word may be where the job stopped.
        calm &= self.latest("start", attempt) < max(progress, finish, self.latest("other", attempt))
        return LogEnding(
            finished=finish > progress and (calm or dump > finish),
            working=calm and self._count("progress", attempt) > 1 and chatter <= _TRAILING_LINES,
            alarmed=progress >= 0 and alarm > max(progress, finish),
            dumped=dump > progress,
        )

    def place(self, event: Event, appearances: range, attempt: range) -> None:
        before, after = range(attempt.start, appearances.start), range(appearances.stop, attempt.stop)
        event.progress_after = self._count("progress", after)
        if event.weight == "wait":
            # A wait's end is seldom announced, but a job that is still waiting prints little else.
            moved_on = not event.kernel and self._chatter(after) > _TRAILING_LINES
            event.progress_after += self._count("relief", after) + moved_on
        elif not (event.kernel or event.fatal):
            event.progress_after += self._chatter(after) // _LINES_PER_STEP
        event.finish_after = self._count("finish", after) > 0
        event.clean_exit_after = self._count("clean exit", after) > 0
        event.finish_before = self.latest("finish", before) > self.latest("progress", before)

    def outlived(self, dump: int, attempt: range) -> bool:
        """Whether the job went on after the dump at this position, and only failed later."""
        failure = self._earliest("failure", range(dump, attempt.stop))
        return failure < attempt.stop and self._count("progress", range(dump, failure)) > 1

    def _chatter(self, after: range) -> int:
        """Ordinary lines before the next failure or dump."""
        stop = min(self._earliest("failure", after), self._earliest("dump", after))
        return self._count("other", range(after.start, stop))

    def _earliest(self, mark: Mark, span: range) -> int:
        index = bisect_left(self._marks[mark], span.start)
        return min([*self._marks[mark][index : index + 1], span.stop])

    def _count(self, mark: Mark, span: range) -> int:
        return bisect_left(self._marks[mark], span.stop) - bisect_left(self._marks[mark], span.start)
