"""The ranks that Horovod and JAX list under a message, one to a line."""

import re

from gpudoctor.model.logs import Event
from gpudoctor.readers.text.prefixes import LogLine

_HEADS_A_LIST = re.compile("remainder of ranks|Barrier timed out|stopped sending heartbeats")
_LISTED = re.compile(r"(\d{1,6})!?: \[[^\]]|(?:^| )/job:\w+/replica:0/task:(\d{1,6})$")
_BARE_NUMBER = re.compile(r"\d{1,6}")
_REACHED = re.compile(r"reached the barrier: (\d{1,6})/")
_FIRST = re.compile(r"first task at the barrier: (?:/job:\w+/replica:0/task:)?(\d{1,6})")
_REACH = 3  # Lines that may come between two lines of a list.
_COORDINATOR = 0


class RankList:
    """Gives the event of a message the ranks that the lines under it accuse."""

    def __init__(self) -> None:
        self._event: Event | None = None
        self._heading = ""
        self._position = 0  # Of the list's latest line.
        self._left_alone = False  # One task came to JAX's exit barrier, and the others went on working.

    def expect(self, event: Event, line: LogLine, position: int) -> None:
        if _HEADS_A_LIST.search(line.text):
            self._event, self._heading, self._position = event, line.text, position
            self._left_alone = False
            event.named = []

    def feed(self, line: LogLine, position: int) -> bool:
        """Return whether the line was part of a list."""
        if self._event is None or position - self._position > _REACH:
            return False
        if found := _REACHED.search(line.text):
            self._left_alone = "Id: Shutdown" in self._heading and found[1] == "1"
        elif found := _FIRST.search(line.text):
            if self._left_alone:
                self._event.named = [int(found[1])]
        elif (rank := _listed_rank(line)) is None:
            return False
        elif not self._left_alone:
            self._accuse(self._event, rank)
        self._position = position
        return True

    def _accuse(self, event: Event, rank: int) -> None:
        event.named.append(rank)
        # A coordinator that misses its own heartbeats was paused, and then it misses everybody's.
        if "heartbeats" in self._heading and _COORDINATOR in event.named:
            event.named = [_COORDINATOR]


def _listed_rank(line: LogLine) -> int | None:
    if _BARE_NUMBER.fullmatch(line.text):
        return int(line.text)
    found = _LISTED.search(line.whole)
    return int(found[1] or found[2]) if found else None
