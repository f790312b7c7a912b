"""Search for hundreds of words at once, at several GB/s."""

from collections.abc import Sequence

import hyperscan


class Searcher:
    """One thread at a time may use it."""

    def __init__(self, patterns: Sequence[str], *, literal: bool = False) -> None:
        expressions = [pattern.encode() for pattern in patterns]
        self._database = hyperscan.Database()
        self._database.compile(expressions=expressions, ids=list(range(len(patterns))), literal=literal)

    def finds_any(self, data: bytes) -> bool:
        """Whether anything matches. The search stops at the first match."""
        try:
            self._database.scan(data, match_event_handler=lambda *_: True)
        except hyperscan.ScanTerminated:
            return True
        return False

    def matches(self, data: bytes) -> list[tuple[int, int]]:
        """For every match, overlapping ones too: its pattern's index, and where it ends."""
        found: list[tuple[int, int]] = []
        self._database.scan(data, match_event_handler=_note, context=found)
        return found


def _note(index: int, _start: int, stop: int, _flags: int, found: object) -> None:
    found.append((index, stop))  # type: ignore[attr-defined]
