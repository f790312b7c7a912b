"""Where in a log the job made progress, finished or showed distress. What follows a failure says if it counts."""

from bisect import bisect_left
from collections import defaultdict
from typing import Literal

from msgspec import Struct, field

from gpudoctor.model.logs import Event, LastWords, Stage
from gpudoctor.readers.logs.line_kinds import LineKind
from gpudoctor.readers.logs.progress import read_position
from gpudoctor.readers.logs.rhythm import Rhythm
from gpudoctor.readers.text.prefixes import LogLine, Speaker, time_of

# An "advance" is a line whose numbers have moved on. A "death" is a failure that surely ended a process.
Mark = LineKind | Literal["advance", "failure", "death", "stop", "dump", "clean exit", "nameless exit"]

_TRAILING_LINES = 3  # Other output that may follow the last progress of a working job, or a lasting wait.
_LINES_PER_STEP = 100  # So much other output counts as progress, in a form that we do not know.
_LAST_LINES = 8  # Ordinary lines that may follow a log's last word on how the job is doing.
_ORDINARY: tuple[Mark, ...] = ("other", "idle", "result", "closing")


class LogEnding(Struct, kw_only=True):
    finished: bool = False
    working: bool = False
    alarmed: bool = False  # Its progress is followed by words of distress.
    dumped: bool = False
    last_words: LastWords = field(default_factory=LastWords)


class Timeline:
    """Positions count the lines that were read, and only rise."""

    def __init__(self) -> None:
        self.position = 0
        self.last_progress: LogLine | None = None
        self._first_progress: LogLine | None = None
        self._was_saving = False
        self._rhythm = Rhythm()
        self._repliers: set[Speaker] = set()
        self._marks: dict[Mark, list[int]] = defaultdict(list)

    def mark(self, mark: Mark) -> None:
        self._marks[mark].append(self.position)

    def mark_line(self, line: LogLine, kind: LineKind) -> None:
        advances = self._is_an_advance(line, kind)
        if kind == "progress" and not advances and self.latest("finish") > self.latest("progress"):
            kind = "result"  # After a finish, a full bar is drawn once more and the final metrics are listed.
        self.mark(kind)
        if kind == "closing" and self._was_saving:
            self.mark("result")  # "Saving the table", and then "Done".
        self._was_saving = kind == "start" and line.text.lower().startswith(("saving", "writing"))
        if kind == "reply":
            self._repliers.add(line.speaker)
            self.mark("progress")
        if kind in ("progress", "reply"):
            self._first_progress = self._first_progress or line
            self.last_progress = line
        if advances:
            self.mark("advance")

    def _is_an_advance(self, line: LogLine, kind: LineKind) -> bool:
        if kind == "progress":
            return self._rhythm.advances(line)
        if kind in ("other", "result"):
            return self._rhythm.keeps_counting(line)
        return kind == "reply"

    def seconds_since_progress(self, now: float | None) -> float | None:
        then = time_of(self.last_progress.whole) if self.last_progress else None
        return now - then if now and then else None

    def is_at_work(self) -> bool:
        """Whether the latest line comes straight after progress."""
        progress = self.latest("progress")
        if progress <= max(self.latest("alarm"), self.latest("dump"), self.latest("start")):
            return False
        return self._ordinary(range(progress, self.position)) <= _LAST_LINES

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
        chatter = self._ordinary(range(progress, attempt.stop))
        # "Saving checkpoint" as the last word may be where the job stopped.
        calm &= self.latest("start", attempt) < max(progress, finish, self.latest("other", attempt))
        ending = LogEnding(
            finished=finish > progress and (calm or dump > finish),
            working=calm and self.count("progress", attempt) > 1 and chatter <= _TRAILING_LINES,
            alarmed=progress >= 0 and alarm > max(progress, finish),
            dumped=dump > progress,
        )
        ending.last_words.stage = self._stage(ending, attempt)
        if self._first_progress:
            ending.last_words.since = time_of(self._first_progress.whole)
        if self.last_progress and progress == self.latest("progress"):
            _note_progress(ending.last_words, self.last_progress)
        return ending

    def _stage(self, ending: LogEnding, attempt: range) -> Stage:
        if ending.finished:
            return "finished"
        progress, idle = self.latest("progress", attempt), self.latest("idle", attempt)
        result = self._among_last_lines("result", attempt)
        closing = max(self._among_last_lines("closing", attempt), self.latest("finish", attempt))
        has_worked = ending.working or max(self.latest("advance", attempt), result, idle) >= 0
        if not has_worked:
            return "troubled" if ending.alarmed else "starting"
        if ending.dumped or self._among_last_lines("alarm", attempt) > max(progress, idle, result, closing):
            return "troubled"
        if closing > max(progress, idle, self.latest("start", attempt)):
            return "wound-up"
        return "idle" if idle > progress else "working"

    def _among_last_lines(self, mark: Mark, attempt: range) -> int:
        """The position of the latest such mark, or -1 if much else follows it."""
        position = self.latest(mark, attempt)
        return position if self._ordinary(range(position, attempt.stop)) <= _LAST_LINES else -1

    def place(self, event: Event, speaker: Speaker, appearances: range, attempt: range) -> None:
        """Tell the event what came before and after it."""
        before, after = range(attempt.start, appearances.start), range(appearances.stop, attempt.stop)
        event.progress_after = self.count("progress", after)
        event.replies_after = 0 if speaker in self._repliers else self.count("reply", after)
        event.lines_after = self._ordinary_until(("death", "dump"), after)
        if event.weight == "wait":
            # A wait's end is seldom announced, but a job that is still waiting prints little else.
            chatter = self._ordinary_until(("failure", "dump"), after)
            moved_on = not event.kernel and chatter > _TRAILING_LINES
            event.progress_after += self.count("relief", after) + moved_on
        elif not (event.kernel or event.fatal):
            event.progress_after += event.lines_after // _LINES_PER_STEP
        event.finish_after = self.count("finish", after) > 0
        event.clean_exit_after = self.count("clean exit", after) > 0
        event.finish_before = self.latest("finish", before) > self.latest("progress", before)

    def outlived(self, dump: int, attempt: range) -> bool:
        """Whether the job went on after the dump at this position, and only failed later."""
        failure = self._earliest("failure", range(dump, attempt.stop))
        return failure < attempt.stop and self.count("progress", range(dump, failure)) > 1

    def _ordinary_until(self, marks: tuple[Mark, ...], span: range) -> int:
        return self._ordinary(range(span.start, min(self._earliest(mark, span) for mark in marks)))

    def _ordinary(self, span: range) -> int:
        return sum(self.count(mark, span) for mark in _ORDINARY)

    def _earliest(self, mark: Mark, span: range) -> int:
        index = bisect_left(self._marks[mark], span.start)
        return min([*self._marks[mark][index : index + 1], span.stop])

    def count(self, mark: Mark, span: range) -> int:
        return bisect_left(self._marks[mark], span.stop) - bisect_left(self._marks[mark], span.start)


def _note_progress(last_words: LastWords, line: LogLine) -> None:
    last_words.progress, last_words.time = line.cite(), time_of(line.whole)
    epoch, step = read_position(line.text.encode()) or (0, 0)
    parts = [f"{name} {number:,}" for name, number in (("epoch", epoch), ("step", step)) if number]
    last_words.step = ", ".join(parts) or None
