"""Rejoin lines that a terminal, a mail client or an issue tracker has wrapped."""

import re
from collections import Counter
from itertools import pairwise

from gpudoctor.readers.text.prefixes import has_prefix, time_of
from gpudoctor.readers.text.signs import splits_a_sign

Numbered = list[tuple[int, str]]

_FRESH_START = re.compile(
    r'\s*(?:File "|Traceback |Thread |Process \d|#\d+ |frame #|\$ |[=*#-]{3}|```|\S+ \(\S+:\d+\)$)'
    r"|[\w.]+(?:Error|Exception|Interrupt)(?::|$)|s(?:run|lurmstepd):| {2}"
)
_NARROWEST, _WIDEST = 40, 260
_USUAL_WIDTHS = (80, 100, 120)
_RAGGED = 8  # How far short of the margin a line that was wrapped between words usually stops.


def unwrapped(rows: Numbered) -> Numbered:
    width = _wrap_width(rows)
    full = sum(len(row) == width for _, row in rows)
    at_words = width is not None and 2 * full < sum(0 < width - len(row) <= _RAGGED for _, row in rows)
    joined = [(number, [row]) for number, row in rows[:1]]
    for (_, above), (number, row) in pairwise(rows):
        glue = _glue(above, row, width, at_words) if len(above) >= _NARROWEST else None
        if glue is None:
            joined.append((number, [row]))
        else:
            joined[-1][1].append(glue + row)
    return [(number, "".join(parts)) for number, parts in joined]


def _glue(above: str, row: str, width: int | None, at_words: bool) -> str | None:
    """What the wrap took out from between the two rows; None if they are two lines."""
    if not _may_continue(above, row):
        return None
    # A break inside a message that we know is proof by itself.
    for glue in ("", " "):
        if splits_a_sign(above + glue, row):
            return glue
    if width and at_words and len(above) + len(row.partition(" ")[0]) >= width:
        return "" if above.endswith(" ") else " "
    return "" if len(above) == width else None


def _wrap_width(rows: Numbered) -> int | None:
    """The column at which lines were broken: different lines stop there, and hardly any goes on."""
    lengths = Counter(len(row) for _, row in rows)
    for width in sorted(lengths, reverse=True)[:3]:
        longer = sum(n for length, n in lengths.items() if length > width)
        if not _NARROWEST <= width <= _WIDEST or longer > 2:
            continue
        shortest = width if longer else width - _RAGGED
        broken = {
            re.sub(r"\d", "", above): len(above) == width
            for (_, above), (_, row) in pairwise(rows)
            if shortest <= len(above) <= width and _may_continue(above, row)
        }
        if len(broken) >= 3 or sum(broken.values()) >= (1 if width in _USUAL_WIDTHS and not longer else 2):
            return width
    return None


def _may_continue(above: str, row: str) -> bool:
    if not row or row[:4] == above[:4] or _FRESH_START.match(row) or above.endswith(("│", "╮", "╯")):
        return False
    # The tail of a broken line can look like a faint prefix, such as a number and a colon.
    return not has_prefix(row) or not (
        row[0] in "[(" or row[:2] == above[:2] or time_of(row[:30]) is not None
    )
