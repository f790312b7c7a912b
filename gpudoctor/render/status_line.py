"""One line of progress on a terminal. It uses no thread, since we fork while it shows."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_INTERVAL = 0.1
_WIDTH = 30
_CLEAR = "\r\x1b[K"


@contextmanager
def status_line(delay: float = 0.0) -> Iterator[Callable[[str, float | None], None] | None]:
    """Yield a function of a label and the share done, or None if stderr is not a terminal."""
    if not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
        yield None
        return
    terminal = os.dup(sys.stderr.fileno())  # Our children's own stderr is /dev/null.
    first = due = time.monotonic() + delay

    def draw(label: str, share: float | None) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + _INTERVAL
            bar = "" if share is None else f" [{'#' * round(_WIDTH * min(share, 1)):.<{_WIDTH}}]"
            os.write(terminal, f"{_CLEAR}{label}{bar}".encode())

    try:
        yield draw
    finally:
        if time.monotonic() >= first:
            os.write(terminal, _CLEAR.encode())
        os.close(terminal)
