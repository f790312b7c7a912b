"""Tell when a long log only repeats itself, as when every rank prints the same C++ trace once a second."""

import re
from collections.abc import Iterator

_LEAST_HITS = 32  # In a block. With fewer, reading around each of them is quick enough.
_MOST_LINES = 100_000
# Minutes, seconds and addresses. Other numbers stay, since they may be ranks or pids.
_EVER_CHANGING = re.compile(rb":\d\d:\d\d(?:[.,]\d+)?|0x[\da-f]+")


class Flood:
    """The lines of the blocks that were just read, for as long as each was full of lines that matter."""

    def __init__(self) -> None:
        self._seen: set[bytes] = set()

    def news_in(self, block: bytes) -> bytes | None:
        """The block's lines that the flood has not had yet. None if there is no flood, or most of them are new."""
        if not self._seen:
            return None
        news = [line for gist, line in _by_gist(block) if gist not in self._seen]
        return b"\n".join(news) if 2 * len(news) < block.count(b"\n") else None

    def note(self, block: bytes, hits: int) -> None:
        """Note a block that was read, and in which the search had so many hits."""
        if hits < _LEAST_HITS or len(self._seen) > _MOST_LINES:
            self._seen.clear()
        else:
            self._seen.update(gist for gist, _ in _by_gist(block))


def _by_gist(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each distinct line, after what is left of it without the numbers that always change."""
    lines = set(block.splitlines())
    return zip(_EVER_CHANGING.sub(b"", b"\n".join(lines)).split(b"\n"), lines, strict=False)
