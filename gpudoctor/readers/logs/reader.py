"""Read one log file, line by line, into the raw events of each attempt that it holds."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from itertools import pairwise

from msgspec import Struct, field
from msgspec.structs import astuple, replace

from gpudoctor.frameworks.registry.stacks import is_users, likely_role
from gpudoctor.model.logs import OwnVerdict
from gpudoctor.model.passages import Passage, PassageKey
from gpudoctor.model.run_end import EndRecord
from gpudoctor.model.stacks import Thread
from gpudoctor.readers.collectives.watchdog import WatchdogLine, read_watchdog_lines
from gpudoctor.readers.logs.attempts import Boundaries, Reruns, attempt_starts, is_late_output
from gpudoctor.readers.logs.event_set import MOST_KEPT, EventSet
from gpudoctor.readers.logs.events import RawEvent, exit_event, stop_event
from gpudoctor.readers.logs.excerpts import Excerpts
from gpudoctor.readers.logs.exits import ExitReader, ProcessExit
from gpudoctor.readers.logs.line_kinds import JobShapeHint, shape_hint, uses_gpu
from gpudoctor.readers.logs.lsf_reports import with_reports_last
from gpudoctor.readers.logs.own_notices import ReportSkipper, end_in_notice, verdict_in_notice
from gpudoctor.readers.logs.passages import Passages
from gpudoctor.readers.logs.source_lines import SourceFinder
from gpudoctor.readers.logs.statements import is_code
from gpudoctor.readers.logs.timeline import LogEnding, Timeline
from gpudoctor.readers.logs.tracebacks import Traceback, TracebackReader
from gpudoctor.readers.stacks.merge import Dump
from gpudoctor.readers.stacks.text_dumps import StackReader
from gpudoctor.readers.text.prefixes import LogLine, Speaker

_INTERRUPTED = re.compile(r"KeyboardInterrupt|SystemExit|[Ss]ignal ?15\b|SIGTERM")
_STOPPED = re.compile(r"KeyboardInterrupt|[Ss]ignal:? ?15\b|SIGTERM")
# How tail, a shell prompt or a person introduces one of several files in a paste.
_SECTION = re.compile(
    r"==> (.{1,300}) <==$|\$ (?:cat|tail|head|less|kubectl logs) (?!/proc/)(.{1,300})"
    r"|[=#*-]{2,} ?(.{0,100}(?:\.log|\.out|\.err|stderr|stdout)\b.{0,60})"
)
_ACCOUNTING = re.compile(r"\s+Exit [Ss]tatus: +0")  # A row of PBS's epilogue, or of `time -v`.
_LINES_ABOVE_A_PASTE = 3  # A prompt and its command, perhaps.
_MOST_SECTIONS = 5000


class LogPart(Struct, kw_only=True):
    """One attempt, as one file tells it."""

    raw_events: list[RawEvent] = []
    passages: dict[PassageKey, Passage] = {}  # Of the whole file.
    dumps: list[Dump] = []
    watchdog_lines: list[WatchdogLine] = []
    speakers: set[Speaker] = set()
    shape_hints: list[JobShapeHint] = []
    widths: dict[Speaker, int] = {}  # How many ranks each torchrun ran, at least.
    blamed: Speaker | None = None
    ending: LogEnding = field(default_factory=LogEnding)
    used_gpu: bool = False
    torn: bool = False  # Several processes dumped their stacks into it at once.
    supervised: bool = False  # gpudoctor itself ran the job.
    ended_by_supervisor: bool = False
    interrupted: bool = False
    own_verdict: OwnVerdict | None = None


def read_logs(lines: Iterable[LogLine], end: EndRecord | None = None) -> list[list[LogPart]]:
    """The attempts of each log in a file. There are several logs where files were pasted together.

    `end` is the supervisor's record of how the job ended, if the file is the output that it kept.
    """
    readers: dict[str, _LogReader] = defaultdict(_LogReader)
    section = ""
    for line, end_here in _with_ends(with_reports_last(lines), end):
        title = line.text if line.speaker.rank is None and line.text.startswith(("==>", "$")) else line.whole
        if (found := _SECTION.match(title)) and len(readers) < _MOST_SECTIONS:
            section = found[found.lastindex or 0].strip(" =#*-")
            continue
        if section:
            line.speaker = replace(line.speaker, section=section)
        readers[section].feed(line, end_here)
    return [reader.parts() for reader in readers.values()]


def _with_ends(
    lines: Iterable[LogLine], record: EndRecord | None
) -> Iterator[tuple[LogLine, EndRecord | None]]:
    """Each line, with the end of a supervised job if one came there. The record belongs to the last line."""
    previous = None
    for line in lines:
        if previous:
            yield previous, end_in_notice(previous.text)
        previous = line
    if previous:
        yield previous, record or end_in_notice(previous.text)


class _LogReader:
    def __init__(self) -> None:
        self._timeline = Timeline()
        self._event_set = EventSet(self._timeline)
        self._boundaries = Boundaries(self._timeline)
        self._reruns = Reruns(self._timeline)
        self._sources = SourceFinder()
        self._excerpts = Excerpts()
        self._passages = Passages()
        self._own_reports = ReportSkipper()
        self._stacks = StackReader()
        self._tracebacks = TracebackReader()
        self._exits = ExitReader()
        self._dump_positions: list[int] = []
        self._crashed: list[tuple[RawEvent, Thread]] = []
        self._watchdog_lines: dict[Hashable, tuple[int, WatchdogLine]] = {}
        self._speakers: set[Speaker] = set()
        self._interrupted: set[Speaker] = set()
        self._interrupted_at = 0
        self._shows_no_standstill = False  # Where the first of the latest interrupts came.
        self._first_traceback: int | None = None  # The number of its line.
        self._shape_hints: dict[Hashable, JobShapeHint] = {}
        self._used_gpu = False
        self._supervised = False
        self._endings_by_supervisor: dict[int, OwnVerdict | None] = {}  # By position.

    def feed(self, line: LogLine, end: EndRecord | None) -> None:
        self._timeline.position += 1
        self._sources.feed(line)
        if self._own_reports.skips(line, self._supervised) and not end:
            return
        if line.text:
            self._excerpts.feed(line)
        self._passages.feed(line)
        if self._boundaries.feed(line):
            self._new_round()
        exits = [] if end else self._exits.feed(line)
        line.speaker = self._exits.speaker_of(line)
        if len(self._speakers) < MOST_KEPT:
            self._speakers.add(line.speaker)
        if self._stacks.feed(line):
            if self._stacks.torn:
                self._event_set.add_line(line)  # Single words survive, and some of them name a wait.
            if self._stacks.current and (crash := self._event_set.crashes.pop(line.speaker, None)):
                self._crashed.append((crash, self._stacks.current))
        else:
            inside, traceback = self._tracebacks.feed(line)
            if traceback:
                self._traceback(traceback)
            if not inside and line.text.strip(" `*=-"):
                self._message(line, is_exit=bool(exits or end))
        for ended in exits:
            self._exit(line, ended)
        if end:
            self._end(line, end)
        self._note_dumps()

    def parts(self) -> list[LogPart]:
        for traceback in self._tracebacks.unfinished():
            self._traceback(traceback)
        self._note_dumps()
        self._stacks.mark_stopped()
        self._timeline.settle_exits()
        if not self._stacks.torn:
            for crash, thread in self._crashed:
                crash.event.frame = crash.event.frame or next(filter(is_users, thread.frames), None)
        raw_events = self._event_set.in_order()
        starts = attempt_starts(self._boundaries, self._reruns, raw_events, self._timeline)
        spans = [range(start, stop) for start, stop in pairwise([*starts, self._timeline.position + 1])]
        common = LogPart(
            passages=self._passages.passages(),
            speakers=self._speakers,
            shape_hints=list(self._shape_hints.values()),
            widths=self._exits.widths(),
            used_gpu=self._used_gpu,
            torn=self._stacks.torn,
            supervised=self._supervised,
            interrupted=bool(self._interrupted),
        )
        parts = [
            replace(common, raw_events=[], dumps=[], watchdog_lines=[], ending=self._timeline.ending(span))
            for span in spans
        ]
        parts[-1].ending.last_words.lines = self._excerpts.tail()
        for position, verdict in self._endings_by_supervisor.items():
            part = parts[bisect_right(starts, position) - 1]
            part.ended_by_supervisor, part.own_verdict = True, verdict or part.own_verdict
        for raw_event in raw_events:
            index = bisect_right(starts, raw_event.first) - 1
            appearances = range(raw_event.first, min(raw_event.last + 1, spans[index].stop))
            self._timeline.place(raw_event.event, raw_event.speaker, appearances, spans[index])
            parts[index].raw_events.append(raw_event)
            if raw_event.speaker in self._exits.blamed:
                parts[index].blamed = parts[index].blamed or raw_event.speaker
        for position, seen in self._watchdog_lines.values():
            parts[bisect_right(starts, position) - 1].watchdog_lines.append(seen)
        for position, dump in zip(self._dump_positions, self._stacks.dumps, strict=True):
            index = bisect_right(starts, position) - 1
            if self._stacks.trusts(dump) and not self._timeline.outlived(position, spans[index]):
                parts[index].dumps.append(dump)
        restarts = [
            part for before, part in pairwise(parts) if not is_late_output(before.raw_events, part.raw_events)
        ]
        return [parts[0], *restarts]

    def _new_round(self) -> None:
        self._event_set.round += 1
        self._exits.forget_teardown()

    def _note_dumps(self) -> None:
        while len(self._dump_positions) < len(self._stacks.dumps):
            self._dump_positions.append(self._timeline.position)
            self._timeline.mark("dump")

    def _traceback(self, traceback: Traceback) -> None:
        if traceback.above == "Call stack:":
            return  # `logging` says who called it, under the error that it has swallowed.
        self._first_traceback = self._first_traceback or traceback.start.number
        exception = traceback.exception
        self._passages.keep_exception(traceback)
        if exception and _INTERRUPTED.search(exception.text, 0, 60):
            self._interrupt(traceback, exception)
        elif exception or traceback.headed:
            if self._boundaries.feed_exception(traceback):
                self._new_round()
            self._event_set.add_exception(traceback)
            self._note_watchdog(exception or traceback.start)
        elif traceback.frames:
            self._stacks.add(traceback.start, traceback.as_thread())

    def _interrupt(self, traceback: Traceback, exception: LogLine) -> None:
        speaker = traceback.start.speaker
        if self._interrupted_at <= max(0, self._timeline.latest("progress")):
            # A stack with no output above it was pasted to show a hang.
            has_output = (self._first_traceback or 0) > _LINES_ABOVE_A_PASTE or self._timeline.last_progress
            self._shows_no_standstill = bool(has_output) and self._timeline.is_calm()
        self._interrupted_at = self._timeline.position
        # A second Ctrl-C shows the shutdown that the first began, and a launcher only waits for its ranks.
        told_twice = self._timeline.count("stop", range(self._timeline.position)) > 1
        second = speaker in self._interrupted and traceback.chained
        second |= traceback.ignored and (told_twice or speaker in self._interrupted)
        if _STOPPED.search(exception.text, 0, 60) and not traceback.ignored:
            stop = stop_event(exception)
            stop.event.fatal = traceback.fatal
            stop.event.frame = next(filter(is_users, traceback.frames), None)
            self._event_set.add(stop).event.amid_work |= self._shows_no_standstill
        self._timeline.mark("alarm")
        if traceback.chained:
            self._event_set.supersede_exception(speaker)
        if "KeyboardInterrupt: terminated" in exception.text:
            return  # A handler of SIGTERM raised it, as vLLM's does. Nobody pressed Ctrl-C to see a stack.
        if traceback.frames and not second and likely_role([traceback.as_thread()]) != "launcher":
            self._stacks.add(traceback.start, traceback.as_thread())
        self._interrupted.add(speaker)

    def _message(self, line: LogLine, is_exit: bool) -> None:
        self._note_watchdog(line)
        self._used_gpu = self._used_gpu or uses_gpu(line.whole)
        if self._event_set.add_line(line) or is_exit:
            self._passages.keep_line(line)
            return
        if line.text.lstrip().startswith(("frame #", "@ ")):
            return
        kind = self._timeline.mark_line(line)
        if kind != "ignored":
            self._excerpts.feed_ordinary(line)
        if kind == "progress":
            self._boundaries.progress()
        elif kind != "alarm" and self._reruns.feed(line):
            self._timeline.forget_totals()
            self._event_set.round += 1
        if (hint := shape_hint(line)) and len(self._shape_hints) < MOST_KEPT:
            self._shape_hints[astuple(hint)] = hint

    def _note_watchdog(self, line: LogLine) -> None:
        if self._timeline.latest("stop") > self._timeline.latest("progress") >= 0:
            return  # The ranks wait for one that was told to stop.
        for seen in read_watchdog_lines(line):
            place = seen.group_rank, seen.group_id, seen.failed_at, seen.enqueued
            age = seen.call.age if seen.call and seen.speaker.rank is None else None
            if len(self._watchdog_lines) < MOST_KEPT:
                key = self._event_set.round, seen.speaker, place, age
                self._watchdog_lines.setdefault(key, (self._timeline.position, seen))

    def _exit(self, line: LogLine, ended: ProcessExit) -> None:
        self._speakers.add(ended.speaker)
        if ended.status:
            raw_event = exit_event(line, ended)
            raw_event.event.lead_up = self._excerpts.take_lead_up()
            self._event_set.add(raw_event)
        elif ended.certain:
            self._timeline.mark("finish")
            self._timeline.mark("clean exit")
        elif (self._timeline.last_progress and not is_code(line.text)) or _ACCOUNTING.fullmatch(line.text):
            self._timeline.mark("nameless exit")

    def _end(self, line: LogLine, end: EndRecord) -> None:
        self._supervised = True
        if end.ended_by_supervisor:
            self._endings_by_supervisor[self._timeline.position] = verdict_in_notice(line)
            self._timeline.mark("alarm")
            self._timeline.mark("failure")
        elif end.stop_signal or end.returncode is None:
            self._event_set.add(stop_event(line))
        else:
            self._exit(line, self._exits.exit_of_job(line, end.returncode))
