"""Read one log file, line by line, into the clues of each attempt that it holds."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Iterable
from itertools import pairwise

from msgspec import Struct

from gpudoctor.readers.attempts import Boundaries
from gpudoctor.readers.clues import Clue, exception_clue, exit_clue, line_clue
from gpudoctor.readers.dump_fusion import Dump
from gpudoctor.readers.exits import ExitReader
from gpudoctor.readers.milestones import Introduction, Kind, introduction, kind_of, uses_gpu
from gpudoctor.readers.prefixes import Line, Speaker
from gpudoctor.readers.stack_dumps import StackReader
from gpudoctor.readers.tracebacks import Traceback, TracebackReader
from gpudoctor.readers.watchdog import Sighting, read_sightings

_MESSAGE_REACH = 8  # Lines of one speaker that an exception's message may span.
_MOST_CLUES = 100_000
_MOST_REPEATS = 4  # Different lines of one kind that are kept for each speaker.
_TRAILING_LINES = 3  # Other output that may follow the last progress of a working job.
_INTERRUPTED = re.compile(r"KeyboardInterrupt|SystemExit|got signal|[Ss]ignal ?(?:15|SIGTERM)|SIGTERM")
_STALLED_RANK = re.compile(r"(\d{1,6})!?: \[[^\]]")
_DIGITS = re.compile(r"0x[\da-f]+|\d+")


class LogPart(Struct, kw_only=True):
    """One attempt, as one file tells it."""

    clues: list[Clue] = []
    dumps: list[Dump] = []
    sightings: list[Sighting] = []
    speakers: set[Speaker] = set()
    introductions: list[Introduction] = []
    widths: dict[Speaker, int] = {}  # How many ranks each torchrun ran, at least.
    blamed: Speaker | None = None
    finished: bool = False
    working: bool = False
    dumped: bool = False
    used_gpu: bool = False
    torn: bool = False


def read_log(lines: Iterable[Line]) -> list[LogPart]:
    reader = _LogReader()
    for line in lines:
        reader.feed(line)
    return reader.parts()


class _LogReader:
    def __init__(self) -> None:
        self._position = 0
        self._stacks = StackReader()
        self._tracebacks = TracebackReader()
        self._exits = ExitReader()
        self._boundaries = Boundaries()
        self._clues: dict[Hashable, Clue] = {}
        self._kinds: dict[Hashable, int] = {}
        self._epoch = 0  # Rises wherever an attempt may have ended, so that repeats are not folded across it.
        self._unexplained: dict[Speaker, tuple[Clue, int]] = {}
        self._sightings: dict[Hashable, tuple[int, Sighting]] = {}
        self._dump_positions: list[int] = []
        self._marks: dict[Kind, list[int]] = {"progress": [], "finish": [], "alarm": [], "other": []}
        self._speakers: set[Speaker] = set()
        self._introductions: dict[Hashable, Introduction] = {}
        self._stall: Clue | None = None
        self._used_gpu = False

    def feed(self, line: Line) -> None:
        self._position += 1
        attempts = len(self._boundaries.starts)
        self._boundaries.line(line, self._position)
        exits = self._exits.feed(line)
        line.speaker = self._exits.speaker_of(line)
        self._speakers.add(line.speaker)
        if not self._stacks.feed(line):
            inside, traceback = self._tracebacks.feed(line)
            if traceback:
                self._traceback(traceback)
            if not inside and line.text.strip(" `*=-") and not self._message(line) and not exits:
                self._ordinary(line)
        for ended in exits:
            self._speakers.add(ended.speaker)
            self._add(exit_clue(line, ended))
        self._dump_positions += [self._position] * (len(self._stacks.dumps) - len(self._dump_positions))
        if len(self._boundaries.starts) > attempts:
            self._exits.new_attempt()
        if len(self._boundaries.starts) > attempts or "failed (exitcode" in line.text:
            self._epoch += 1

    def _traceback(self, traceback: Traceback) -> None:
        exception = traceback.exception
        interrupted = exception and _INTERRUPTED.search(exception.text, 0, 100)
        if traceback.frames and (interrupted or not (exception or traceback.headed)):
            self._stacks.add(traceback.start, traceback.frames, traceback.source)
        if not (exception or traceback.headed):
            return
        clue = exception_clue(traceback)
        if interrupted and clue.event.code == "user-exception":
            return
        earlier, _ = self._unexplained.pop(clue.speaker, (None, 0))
        if traceback.chained and earlier:
            # One failure: its last exception says whether it was caught, and its most telling one why.
            clue.event.fatal |= earlier.event.fatal
            earlier.event.fatal = clue.event.fatal
            if earlier.event.code != "user-exception" and clue.event.weight != "cause":
                clue = earlier
            elif clue.event.code != "user-exception" or clue.event.frame:
                earlier.event.weight = "hint" if earlier.event.weight == "vague" else earlier.event.weight
        self._unexplained[clue.speaker] = self._add(clue), _MESSAGE_REACH

    def _message(self, line: Line) -> bool:
        """Return whether the line is one that we know."""
        for seen in read_sightings(line):
            key = self._epoch, seen.speaker, seen.group_rank, seen.group_id, seen.failed_at, seen.enqueued
            if len(self._sightings) < _MOST_CLUES:
                self._sightings.setdefault(key, (self._position, seen))
        self._used_gpu = self._used_gpu or uses_gpu(line.whole)
        if (
            self._stall
            and self._position - self._stall.last < 4
            and (found := _STALLED_RANK.search(line.whole))
        ):
            self._stall.event.named = sorted({*self._stall.event.named, int(found[1])})
            self._stall.last = self._position
            return True
        clue = line_clue(line)
        failure, reach = self._unexplained.pop(line.speaker, (None, 0))
        if failure and clue and _explains(clue, failure, line):
            new, old = clue.event, failure.event
            new.fatal, new.raised, new.frame = old.fatal, old.raised, old.frame
            failure.event, failure.group_rank = new, clue.group_rank
        elif clue:
            clue = self._add(clue)
            self._stall = clue if "remainder of ranks" in line.text else self._stall
            if "terminate called" in line.text:
                failure, reach = clue, _MESSAGE_REACH
        if failure and reach:
            self._unexplained[line.speaker] = failure, reach - 1
        return clue is not None

    def _ordinary(self, line: Line) -> None:
        kind = kind_of(line.text)
        if kind == "finish" and not self._marks["progress"] and "train" not in line.text.lower():
            kind = "other"  # "Done" with loading, most likely.
        self._marks[kind].append(self._position)
        if kind == "progress":
            self._boundaries.progress()
        if (told := introduction(line)) and len(self._introductions) < _MOST_CLUES:
            self._introductions[told.speaker, told.world_size, told.several_nodes, told.communicator] = told

    def _add(self, clue: Clue) -> Clue:
        """Return the clue that now stands for this one."""
        event = clue.event
        if event.weight not in ("noise", "hint", "wait", "fallback") and event.status != 0:
            self._boundaries.failure()
        kind = self._epoch, clue.speaker, clue.group_rank, event.code, event.weight, event.fatal, event.status
        key: Hashable = kind, _DIGITS.sub("", event.detail[:80])
        if key not in self._clues:
            self._kinds[kind] = self._kinds.get(kind, 0) + 1
            if self._kinds[kind] > _MOST_REPEATS or len(self._clues) > _MOST_CLUES:
                key = event.code, event.weight, event.fatal, self._epoch
        kept = self._clues.setdefault(key, clue)
        progress = self._marks["progress"]
        if kept is not clue and progress and progress[-1] > kept.last and event.weight != "wait":
            kept = self._clues[key] = clue  # The job got over the earlier one.
        kept.first, kept.last = kept.first or self._position, self._position
        return kept

    def parts(self) -> list[LogPart]:
        for traceback in self._tracebacks.unfinished():
            self._traceback(traceback)
        self._dump_positions += [self._position] * (len(self._stacks.dumps) - len(self._dump_positions))
        starts = [0, *self._boundaries.starts]
        parts = [self._part(start, stop) for start, stop in pairwise([*starts, self._position + 1])]
        for clue in sorted(self._clues.values(), key=lambda clue: clue.first):
            index = bisect_right(starts, clue.first) - 1
            self._place(clue, starts[index], (starts[index + 1 : index + 2] or [self._position + 1])[0])
            parts[index].clues.append(clue)
        for position, seen in self._sightings.values():
            parts[bisect_right(starts, position) - 1].sightings.append(seen)
        for position, dump in zip(self._dump_positions, self._stacks.dumps, strict=True):
            if self._stacks.trusts(dump):
                parts[bisect_right(starts, position) - 1].dumps.append(dump)
        for part in parts:
            if any(clue.speaker == self._exits.blamed for clue in part.clues):
                part.blamed = self._exits.blamed
        return parts

    def _part(self, start: int, stop: int) -> LogPart:
        progress, finish = self._latest("progress", start, stop), self._latest("finish", start, stop)
        dumped = max(self._dump_positions[: bisect_left(self._dump_positions, stop)][-1:], default=-1)
        calm = self._latest("alarm", start, stop) < max(progress, finish) and dumped < max(progress, finish)
        return LogPart(
            speakers=self._speakers,
            introductions=list(self._introductions.values()),
            widths=self._widths(),
            finished=finish > progress and (calm or dumped > finish),
            working=calm
            and self._count("progress", start, stop) > 1
            and self._count("other", progress, stop) <= _TRAILING_LINES,
            dumped=dumped >= start and dumped > progress,
            used_gpu=self._used_gpu,
            torn=self._stacks.torn,
        )

    def _widths(self) -> dict[Speaker, int]:
        restarted = len(self._boundaries.starts) > 0
        return {
            agent: 1 if restarted else len(self._exits.closed.get(agent, ())) + 1
            for agent in self._exits.agents
        }

    def _place(self, clue: Clue, start: int, stop: int) -> None:
        event = clue.event
        event.progress_after = self._count("progress", clue.last + 1, stop)
        if event.weight == "wait" and self._count("other", clue.last + 1, stop) > _TRAILING_LINES:
            failed = any(
                other.first > clue.last and other.event.weight == "timeout" for other in self._clues.values()
            )
            event.progress_after += not failed and self._dump_positions[-1:] < [clue.last]
        event.finish_after = self._count("finish", clue.last + 1, stop) > 0
        event.finish_before = self._latest("finish", start, clue.first) > self._latest(
            "progress", start, clue.first
        )

    def _count(self, kind: Kind, start: int, stop: int) -> int:
        return bisect_left(self._marks[kind], stop) - bisect_left(self._marks[kind], start)

    def _latest(self, kind: Kind, start: int, stop: int) -> int:
        return (
            self._marks[kind][bisect_left(self._marks[kind], stop) - 1]
            if self._count(kind, start, stop)
            else -1
        )


def _explains(clue: Clue, failure: Clue, line: Line) -> bool:
    """Whether a line just after a vague failure is the rest of its message."""
    if (
        failure.event.weight != "vague"
        or clue.event.code is None
        or clue.event.weight in ("noise", "wait", "outside")
    ):
        return False
    if "what():" in line.text or (failure.event.code is None and not line.level):
        return True
    return clue.event.weight == "cause" and not line.level and not clue.event.fatal and not clue.event.kernel
