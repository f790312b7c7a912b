"""A progress bar that forked readers can draw."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gpudoctor.model.wording import size

_DELAY = 0.5  # Seconds; most inputs are read before a bar would help.
_INTERVAL = 0.1
_WIDTH = 30
_CLEAR = "\r\x1b[K"


@contextmanager
def progress_bar() -> Iterator[Callable[[int, int], None] | None]:
    """Yield a function of bytes done and bytes in all, or None if stderr is not a terminal."""
    if not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
        yield None
        return
    terminal = os.dup(sys.stderr.fileno())  # Our children's own stderr is /dev/null.
    due = time.monotonic() + _DELAY

    def draw(done: int, total: int) -> None:
        nonlocal due
        if time.monotonic() < due:
            return
        due = time.monotonic() + _INTERVAL
        bar = f" of {size(total)} [{'#' * (_WIDTH * done // total):.<{_WIDTH}}]" if done <= total > 0 else ""
        os.write(terminal, f"{_CLEAR}reading {size(done)}{bar}".encode())

    try:
        yield draw
    finally:
        if time.monotonic() >= due:
            os.write(terminal, _CLEAR.encode())
        os.close(terminal)
