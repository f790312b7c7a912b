"""Lay a report's chain out as boxes and arrows, with the victims on top. All lengths are in pixels."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich.cells import cell_len

from gpudoctor.model.report import Link, RankState, Report
from gpudoctor.render.rank_grid import state_name
from gpudoctor.render.report import place_of
from gpudoctor.render.terminal import harmless

_WIDTH = 960
_WIDEST_BOX = 600
_NARROWEST_BOX = 220
_PADDING = 12
_LINE_HEIGHT = 19
_CHARACTER_WIDTH = 7.9  # Of a 13-pixel monospace font, which is how we can wrap without a browser.
_COLUMN_GAP = 20
_ROW_GAP = 40
_MOST_LINES = 8


class TextLine(NamedTuple):
    style: str
    text: str
    x: float
    y: float


class Box(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    state: RankState
    lines: list[TextLine]

    @property
    def middle(self) -> float:
        return self.x + self.width / 2

    @property
    def bottom(self) -> float:
        return self.y + self.height


class Arrow(NamedTuple):
    path: str
    mutual: bool


class Graph(NamedTuple):
    width: float
    height: float
    boxes: list[Box]
    arrows: list[Arrow]


def lay_out(report: Report) -> Graph:
    chain = report.chain
    depths = sorted({link.depth for link in chain})
    rows = [[number for number, link in enumerate(chain) if link.depth == depth] for depth in depths]
    columns = max(map(len, rows))
    box_width = max(_NARROWEST_BOX, min(_WIDEST_BOX, _WIDTH // columns - _COLUMN_GAP))
    width = max(_WIDTH, columns * (box_width + _COLUMN_GAP))
    boxes: dict[int, Box] = {}
    top = 2.0
    for row in rows:
        lefts = _under_their_waiters(row, chain, boxes) or _centred(len(row), box_width, width)
        for number, left in zip(row, lefts, strict=True):
            boxes[number] = _box(chain[number], report, left, top, box_width)
        top = max(boxes[number].bottom for number in row) + _ROW_GAP
    ends_in_arcs = any(chain[number].waits_for for number in rows[-1])
    height = top + (_ROW_GAP if ends_in_arcs else 2 - _ROW_GAP)
    return Graph(width, height, list(boxes.values()), list(_arrows(chain, boxes)))


def _state(link: Link, report: Report) -> RankState:
    if link.victim:
        return "victim"
    guilty = set(report.culprit_ranks)
    return "culprit" if link.ranks and guilty.issuperset(link.ranks) else "other"


def _under_their_waiters(row: list[int], chain: Sequence[Link], placed: dict[int, Box]) -> list[float] | None:
    """Keep each culprit's trail in its own column."""
    lefts = [box.x for number in row for above, box in placed.items() if number in chain[above].waits_for]
    return lefts if len(set(lefts)) == len(lefts) == len(row) else None


def _centred(count: int, box_width: float, width: float) -> list[float]:
    step = box_width + _COLUMN_GAP
    return [(width - count * step + _COLUMN_GAP) / 2 + column * step for column in range(count)]


def _box(link: Link, report: Report, x: float, y: float, width: float) -> Box:
    state = _state(link, report)
    label = f"{state_name(state, report)}{'s' * (len(link.ranks) > 1)}: "
    where = [f"pid {link.pid}" if link.pid else "", f"on {link.host}" if link.host else ""]
    example = "e.g." if len(link.ranks) > 1 and any(where) else ""
    paragraphs = {
        "who": link.who if state == "other" else label + link.who,
        "doing": link.doing,
        "place": place_of(link),
        "source": link.source or "",
        "aside": " ".join(filter(None, [example, *where, f"[{link.code}]" if link.code else ""])),
    }
    room = int((width - 2 * _PADDING) / _CHARACTER_WIDTH)
    wrapped = [(style, line) for style, text in paragraphs.items() for line in _wrap(harmless(text), room)]
    lines = [
        TextLine(style, text, x + _PADDING, y + _PADDING + (number + 0.7) * _LINE_HEIGHT)
        for number, (style, text) in enumerate(wrapped)
    ]
    return Box(x, y, width, len(lines) * _LINE_HEIGHT + 2 * _PADDING, state, lines)


def _wrap(text: str, room: int) -> list[str]:
    has_wide_characters = cell_len(text) > len(text)
    room = room // 2 if has_wide_characters else room
    return textwrap.wrap(text, room, break_on_hyphens=False, max_lines=_MOST_LINES, placeholder=" ...")


def _arrows(chain: Sequence[Link], boxes: dict[int, Box]) -> Iterator[Arrow]:
    for number, link in enumerate(chain):
        for awaited in link.waits_for:
            mutual = awaited != number and number in chain[awaited].waits_for
            if not mutual or number < awaited:
                yield Arrow(_path(boxes[number], boxes[awaited]), mutual)


def _path(start: Box, end: Box) -> str:
    if start.y == end.y:
        # An arc under the row. The farther it reaches, the deeper it dips and the wider apart its feet are.
        reach = abs(end.x - start.x) / (start.width + _COLUMN_GAP)
        inward = start.width / 4 / max(1.0, reach) ** 2 * (1 if start.x < end.x else -1)
        left, right = start.middle + inward, end.middle - inward
        dip = max(start.bottom, end.bottom) + _ROW_GAP * min(2.2, 0.5 + 0.7 * max(1.0, reach))
        return f"M{left:g} {start.bottom:g}C{left:g} {dip:g} {right:g} {dip:g} {right:g} {end.bottom:g}"
    leaves, arrives = (start.bottom, end.y) if start.y < end.y else (start.y, end.bottom)
    lean = max(-start.width / 3, min(start.width / 3, end.middle - start.middle))
    return f"M{start.middle + lean:g} {leaves:g}L{end.middle:g} {arrives:g}"
