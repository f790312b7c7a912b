"""Undo what terminals, log viewers and pasting do to a log."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

import msgspec

from gpudoctor.readers.prefixes import Line, has_prefix, read_line, time_of

MAX_LINE_LENGTH = 65536  # Of a longer line we read this much, from its two ends.

Numbered = list[tuple[int, str]]

# Colour codes often arrive with their ESC byte lost, or spelled out.
_DECORATION = re.compile(
    r"\x1b\[[0-?]{0,30}[@-~]|\x1b\][^\x07\x1b\n]{0,300}(?:\x07|\x1b\\)"
    r"|(?:\^\[|\\x1b|\\033|\\u001b|#033|[\ufffd\u241b])?\[(?:\d{1,3}(?:;\d{1,3}){0,8})m"
    r"|[\x00-\x08\x0b\x0c\x0e-\x1f\ufeff\u200b\ufffd]"
)
_ENTITIES = {"&lt;": "<", "&gt;": ">", "&quot;": '"', "\u00a0": " ", "\u201c": '"', "\u201d": '"'}
_QUOTING = re.compile(r"^(?:> ?)+", re.MULTILINE)
_LINE_NUMBER = re.compile(r" *\[?(\d{1,9})(?:\]|:| \||\t| |$) ?")
_FRESH_START = re.compile(
    r'\s*(?:File "|Traceback |Thread |Process \d|#\d+ |frame #|\$ |[=*-]{5}|```|\S+ \(\S+:\d+\)$)'
    r"|[\w.]+(?:Error|Exception|Interrupt)(?::|$)|s(?:run|lurmstepd):| {2}"
)
# Where a new message starts in the middle of a line: after a progress bar, or in a log without line ends.
_GLUED = re.compile(
    r"\[rank\d+\]:|Traceback \(most recent call last\)|(?<![\w.-])[\w.-]{1,80}:\d+:\d+ \[\d+\] "
    r'| {0,2}File "[^"]{1,400}", line \d|Fatal Python error|\[?[EW]\d{4} \d\d:\d\d:|slurmstepd: |srun: '
    r"|(?:(?<=it/s\])|(?<=s/it\]))(?=\S)"
)
_GLUE_MARKS = ("[rank", "Traceback", "NCCL", 'File "', "Fatal", "it/s]", "s/it]", "srun", "slurm", ".py:")
_RUN_ON_EXCEPTION = re.compile(r" (?=(?:\w+\.)*[A-Z]\w*(?:Error|Exception): )")
_MESSAGE_KEYS = ("log", "message", "MESSAGE", "msg", "textPayload")


def read_lines(text: str, file: str, first: int = 1) -> Iterator[Line]:
    """The messages in a stretch of log, each with the number of the line on which it starts."""
    for number, row in _chronological(_unwrapped(_unnumbered(_rows(text, first)))):
        for piece in _unpacked(row):
            yield from _unglued(number, piece, file)


def _rows(text: str, first: int) -> Numbered:
    text = _DECORATION.sub("", text)
    for entity, character in _ENTITIES.items():
        text = text.replace(entity, character)
    text = _QUOTING.sub("", text if "\n" in text.rstrip() else text.replace("\r", "\n"))
    half = MAX_LINE_LENGTH // 2
    return [
        (number, part if len(part) <= MAX_LINE_LENGTH else f"{part[:half]} {part[-half:]}")
        for number, row in enumerate(text.removesuffix("\n").split("\n"), first)
        for part in row.rstrip("\r").split("\r")
    ]


def _unnumbered(rows: Numbered) -> Numbered:
    """Drop leading numbers that count the lines; they would pass for srun's task numbers."""
    sample = [_LINE_NUMBER.match(row) for _, row in rows[:200]]
    numbers = [int(found[1]) for found in sample if found]
    rising = sum(earlier < later for earlier, later in pairwise(numbers))
    if rising < max(5, 0.9 * len(sample) - 1) or numbers[0] == 0:
        return rows
    return [(n, row[found.end() :] if (found := _LINE_NUMBER.match(row)) else row) for n, row in rows]


def _unwrapped(rows: Numbered) -> Numbered:
    width = _wrap_width(rows)
    if width is None:
        return rows
    at_words = (
        sum(len(row) == width for _, row in rows) < sum(width - 9 < len(row) < width for _, row in rows) / 2
    )
    joined = [(rows[0][0], [rows[0][1]])]
    for (_, above), (number, row) in pairwise(rows):
        if len(above) == width and not at_words and _may_continue(above, row):
            joined[-1][1].append(row)
        elif at_words and len(above) + len(row.partition(" ")[0]) >= width and _may_continue(above, row):
            joined[-1][1].append(row if above.endswith(" ") else f" {row}")
        else:
            joined.append((number, [row]))
    return [(number, "".join(parts)[:MAX_LINE_LENGTH]) for number, parts in joined]


def _wrap_width(rows: Numbered) -> int | None:
    """The column at which lines were broken: several different lines stop there, and hardly any goes on."""
    lengths = Counter(len(row) for _, row in rows)
    for width in sorted(lengths, reverse=True)[:3]:
        if not 40 <= width <= 260 or sum(n for length, n in lengths.items() if length > width) > 2:
            continue
        slack = 5 if width == max(lengths) else 0
        broken = {
            re.sub(r"\d", "", above)
            for (_, above), (_, row) in pairwise(rows)
            if width - slack <= len(above) <= width and _may_continue(above, row)
        }
        if len(broken) >= 3 or (len(broken) == 2 and lengths[width] >= 2):
            return width
    return None


def _may_continue(above: str, row: str) -> bool:
    if not row or row[:4] == above[:4] or _FRESH_START.match(row):
        return False
    # The tail of a broken line can look like a prefix, but then the line above had none of that kind.
    return not has_prefix(row) or not (
        row[0] in "[(" or row[:2] == above[:2] or time_of(row[:30]) is not None
    )


def _chronological(rows: Numbered) -> Numbered:
    """Some log viewers export the newest line first."""
    if len(rows) > 5000:
        return rows
    times = [time for _, row in rows if (time := time_of(row[:40])) is not None]
    falls = sum(earlier > later for earlier, later in pairwise(times))
    rises = sum(earlier < later for earlier, later in pairwise(times))
    headers = [index for index, (_, row) in enumerate(rows) if row.endswith("(most recent call last):")]
    upright = any('File "' in row for index in headers for _, row in rows[index + 1 : index + 3])
    inverted = any(index and 'File "' in rows[index - 1][1] for index in headers)
    if not upright and (inverted or falls > max(1, 4 * rises)):
        return rows[::-1]
    return rows


def _unpacked(row: str) -> list[str]:
    """The lines inside a JSON log record, or inside a traceback that was printed as one escaped string."""
    if row.startswith('{"') and (message := _json_message(row)) is not None:
        return re.split(r"[\r\n]+", _DECORATION.sub("", message).rstrip("\r\n"))
    if "\\n  File " in row:
        return row.replace('\\"', '"').split("\\n")
    return [row]


def _json_message(row: str) -> str | None:
    try:
        record = msgspec.json.decode(row, type=dict[str, msgspec.Raw])
        key = next((key for key in _MESSAGE_KEYS if key in record), None)
        return msgspec.json.decode(record[key], type=str) if key else None
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return None


def _unglued(number: int, row: str, file: str) -> Iterator[Line]:
    line = read_line(number, row.rstrip(), file)
    text = line.text
    if not any(mark in text for mark in _GLUE_MARKS) or text.lstrip().startswith(("(Python)", "(C)")):
        yield line
        return
    cuts = [found.start() for found in _GLUED.finditer(text) if text[: found.start()].strip(" |")]
    if 'File "' in text:
        cuts += [found.end() for found in _RUN_ON_EXCEPTION.finditer(text, text.index('File "'))]
    outer = line.whole[: len(line.whole) - len(text)]
    carried = ""
    for start, stop in pairwise([0, *sorted(set(cuts)), len(text)]):
        piece = text[start:stop]
        # A prefix of the piece's own replaces torch's on the line that it was glued to.
        head = outer.partition("[rank")[0] if start and (carried or piece).startswith("[rank") else outer
        part = read_line(number, (head + carried + piece).rstrip(), file)
        carried = "" if part.text else carried + piece
        if part.text:
            yield part
