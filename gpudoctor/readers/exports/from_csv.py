"""Log records in a table, as the consoles of log services export them and spreadsheets save them."""

import csv
import io
import re
from itertools import islice
from typing import NamedTuple

from gpudoctor.readers.exports.entry import Export
from gpudoctor.readers.text.records import MESSAGE_NAMES, VAGUE_MESSAGE_NAMES, Record, plain_name, record_of

_DELIMITERS = ",;\t|"
_MOST_TITLE_ROWS = 8
_LONGEST_HEADER = 20_000
_COLUMN_NAME = re.compile(r"(?!\d)[\w@.:\"/(){} -]{0,200}")


class Header(NamedTuple):
    row: int  # Counted from 0.
    delimiter: str
    names: list[str]


def find_header(head: str) -> Header | None:
    """The row near the top that names the columns, if one of them is for messages."""
    for row, line in enumerate(islice(io.StringIO(head[:_LONGEST_HEADER], newline=""), _MOST_TITLE_ROWS)):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line.replace("\0", "")], delimiter=delimiter), [])
            if len(cells) < 2 or not all(map(_COLUMN_NAME.fullmatch, cells)):
                continue
            names = [plain_name(cell) for cell in cells]
            if not set(names).isdisjoint(MESSAGE_NAMES + VAGUE_MESSAGE_NAMES):
                return Header(row, delimiter, names)
    return None


def read_csv(text: str, header: Header) -> Export | None:
    """None unless most rows fit the header: a line of a plain log can look like one."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = islice(io.StringIO(text.replace("\0", ""), newline=""), header.row + 1, None)
    rows = csv.reader(lines, delimiter=header.delimiter)
    export, misfits = Export(), 0
    number = start = header.row + 2
    for cells in rows:
        if any(map(str.strip, cells)):
            record = record_of(dict(zip(header.names, cells, strict=False)))
            if not record or len(cells) < len(header.names):
                misfits += 1
                export.damaged_at = export.damaged_at or number
            record = record or Record(header.delimiter.join(cells))
            record.number = number
            export.records.append(record)
        number = start + rows.line_num
    if 2 * misfits >= len(export.records):
        return None
    if text.count('"') % 2:  # The file ends inside a quoted cell.
        export.damaged_at = export.damaged_at or export.records[-1].number
    return export
