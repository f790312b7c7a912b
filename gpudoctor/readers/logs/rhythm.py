"""Tell work from start-up by its rhythm: a job at work prints the same words again with other numbers.

A list of settings has lines that look like progress, such as "batch 32", but their numbers never change.
"""

import re

from msgspec import Struct

from gpudoctor.readers.logs.line_kinds import is_preparation
from gpudoctor.readers.text.prefixes import LogLine

_BEATS_OF_UNKNOWN_WORDS = 20  # More than the ranks of two nodes, each of which may print a line once.
_MOST_SHAPES = 5000
_COMPARED = 200  # Characters.
_NOT_LETTERS = re.compile(r"[^a-zA-Z]+")
# Numbers that differ between the processes that print one line.
_WHO_AND_WHEN = re.compile(r"\d\d:\d\d:\d\d[.,\d]*|(?i:rank|gpu|device|pid|process|worker|port)\W{0,3}\d+")
_QUANTITY = re.compile(r"(?<![\w.(\[/-])\d+(?:\.\d+)?(?![\w.)\]/])")  # Not part of a name or an index.


class _Beat(Struct, gc=False):
    numbers: object
    changes: int = 0


def shape_of(text: str) -> str:
    """What lines that differ only in their numbers have in common."""
    return _NOT_LETTERS.sub("", text[:_COMPARED])


class Rhythm:
    def __init__(self) -> None:
        self._beats: dict[str, _Beat] = {}

    def advances(self, line: LogLine) -> bool:
        """Whether a line of progress has come before with other numbers."""
        return self._changes(line, _WHO_AND_WHEN.sub("", line.text[:_COMPARED])) > 0

    def keeps_counting(self, line: LogLine) -> bool:
        """Whether a line in words that we do not know has come often enough, with other numbers, to be work."""
        if line.level in ("W", "E") or line.text.startswith((" ", "\t", "|")):
            return False
        numbers = _QUANTITY.findall(_WHO_AND_WHEN.sub("", line.text[:_COMPARED]))
        if not numbers or self._changes(line, numbers) < _BEATS_OF_UNKNOWN_WORDS:
            return False
        return not is_preparation(line.whole)

    def _changes(self, line: LogLine, numbers: object) -> int:
        if len(self._beats) >= _MOST_SHAPES:
            self._beats.clear()
        beat = self._beats.setdefault(shape_of(line.text), _Beat(numbers))
        if beat.numbers == numbers:
            return 0
        beat.numbers = numbers
        beat.changes += 1
        return beat.changes
