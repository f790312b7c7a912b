"""What each reader of an export gives."""

from msgspec import Struct

from gpudoctor.readers.text.records import Record


class Export(Struct):
    records: list[Record] = []  # In the order of the file.
    damaged_at: int | None = None  # The first line that could not be read.


def plain_records(text: str, first: int = 1) -> list[Record]:
    """A record for each line of ordinary text."""
    return [Record(line, number) for number, line in enumerate(text.removesuffix("\n").split("\n"), first)]
