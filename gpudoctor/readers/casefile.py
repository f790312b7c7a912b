"""Keep a log's clues: one for each failure, however many lines it takes and however often it is repeated."""

import re
from collections import Counter
from collections.abc import Hashable

from gpudoctor.readers.clues import Clue, exception_clue, line_clue
from gpudoctor.readers.prefixes import Line, Speaker, time_of
from gpudoctor.readers.timeline import Timeline
from gpudoctor.readers.tracebacks import Traceback

MOST_KEPT = 100_000

_MESSAGE_REACH = 8  # Lines of one speaker that an exception's message may span.
_MOST_WORDINGS = 4  # Of one kind of event from one speaker.
_NUMBERS = re.compile(r"0x[\da-f]+|\d+")
# Horovod and JAX list the missing ranks under their message, one to a line.
_LISTS_RANKS = re.compile("remainder of ranks|Barrier timed out|stopped sending heartbeats")
_LISTED_RANK = re.compile(r"(\d{1,6})!?: \[[^\]]|(?:^| )/job:\w+/replica:0/task:(\d{1,6})$")


class Casefile:
    def __init__(self, timeline: Timeline) -> None:
        self.round = 0  # Rises wherever an attempt may have ended, so that no repeat is folded across it.
        self._timeline = timeline
        self._clues: dict[Hashable, Clue] = {}
        self._wordings: Counter[Hashable] = Counter()
        self._latest_failure: dict[Speaker, tuple[Clue, int]] = {}  # With the lines left in its reach.
        self._stall: Clue | None = None
        self.crashes: dict[Speaker, Clue] = {}  # faulthandler's announcements, until their stacks come.

    def in_order(self) -> list[Clue]:
        return sorted(self._clues.values(), key=lambda clue: clue.first)

    def add(self, clue: Clue) -> Clue:
        """Return the clue that now stands for this one."""
        event = clue.event
        if event.weight not in ("noise", "hint", "wait", "fallback"):
            self._timeline.mark("failure")
        if event.weight == "outside" and event.time and (since := time_of(self._timeline.last_progress)):
            event.silence = event.time - since
        kind = self.round, event.code, event.weight, event.fatal, event.status
        teller = kind, clue.speaker, clue.group_rank
        key: Hashable = teller, _NUMBERS.sub("", event.detail[:80])
        if key not in self._clues:
            if len(self._clues) < MOST_KEPT and self._wordings[teller] < _MOST_WORDINGS:
                self._wordings[teller] += 1
            else:
                key = teller if teller in self._wordings else kind
        kept = self._clues.setdefault(key, clue)
        if kept is not clue and self._timeline.latest("progress") > kept.last:
            kept = self._clues[key] = clue  # The job got over the earlier one.
        kept.event.repeats += kept is not clue
        kept.first, kept.last = kept.first or self._timeline.position, self._timeline.position
        return kept

    def add_exception(self, traceback: Traceback) -> None:
        clue = exception_clue(traceback)
        speaker = (traceback.exception or traceback.start).speaker
        earlier, _ = self._latest_failure.pop(speaker, (None, 0))
        if earlier and traceback.chained:
            # A chain is one failure. Any link can show that it was fatal, and the most telling one says why.
            earlier.event.fatal = clue.event.fatal = clue.event.fatal or earlier.event.fatal
            says_more = clue.event.weight == "cause" or (clue.event.weight, earlier.event.weight) == (
                "timeout",
                "echo",
            )
            if earlier.event.code not in (None, "user-exception") and not says_more:
                clue = earlier
            elif earlier.event.weight in ("vague", "echo") and (
                clue.event.code != "user-exception" or clue.event.frame
            ):
                earlier.event.weight = "hint"
        self._latest_failure[speaker] = clue if clue is earlier else self.add(clue), _MESSAGE_REACH
        if traceback.exception:
            self._expect_list(self._latest_failure[speaker][0], traceback.exception)

    def excuse(self, speaker: Speaker) -> None:
        """The speaker was handling its latest exception when something else ended it."""
        failure, _ = self._latest_failure.pop(speaker, (None, 0))
        if failure and not failure.event.fatal and failure.event.code == "user-exception":
            failure.event.weight = "hint"

    def add_line(self, line: Line) -> bool:
        """Return whether the line is a clue, or part of one."""
        if self._names_stalled_rank(line):
            return True
        clue = line_clue(line)
        failure, reach = self._latest_failure.pop(line.speaker, (None, 0))
        if failure and clue and _explains(clue, failure, line):
            new, old = clue.event, failure.event
            new.fatal, new.raised, new.frame = old.fatal, old.raised, old.frame
            failure.event, failure.group_rank = new, clue.group_rank
        elif clue:
            clue = self.add(clue)
            self._expect_list(clue, line)
            if "Fatal Python error" in line.text:
                self.crashes[line.speaker] = clue
            if "terminate called" in line.text:
                failure, reach = clue, _MESSAGE_REACH
        if failure and reach:
            self._latest_failure[line.speaker] = failure, reach - 1
        return clue is not None

    def _expect_list(self, clue: Clue, line: Line) -> None:
        if _LISTS_RANKS.search(line.text):
            self._stall, clue.event.named = clue, []

    def _names_stalled_rank(self, line: Line) -> bool:
        stall = self._stall
        if not stall or self._timeline.position - stall.last > 3 or "first task at" in line.text:
            return False
        if found := _LISTED_RANK.search(line.whole):
            stall.event.named.append(int(found[1] or found[2]))
            stall.last = self._timeline.position
            return True
        return False


def _explains(clue: Clue, failure: Clue, line: Line) -> bool:
    """Whether a line just after a vague failure is the rest of its message."""
    event = clue.event
    if failure.event.weight != "vague" or event.code is None or event.weight in ("noise", "wait", "outside"):
        return False
    if "what():" in line.text:
        return True
    unstamped = not line.level and not event.kernel
    return unstamped and (failure.event.code is None or (event.weight == "cause" and not event.fatal))
