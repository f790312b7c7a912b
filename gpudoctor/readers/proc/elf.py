"""Find a few symbols in a 64-bit little-endian ELF file.

libtorch has half a million symbols. Searching its tables as bytes takes milliseconds, where a
library that parses them takes a minute.
"""

import contextlib
import mmap
import re
import struct
from collections.abc import Iterator

_HEADER = struct.Struct("<4sBB26xQQ6xHHHH")
_SEGMENT = struct.Struct("<I4xQQ")
_SECTION = struct.Struct("<4xI16xQQI")
_SYMBOL = struct.Struct("<I2xHQ8x")
_LOAD, _SYMTAB, _DYNSYM = 1, 2, 11


def find_symbol(image: bytes | mmap.mmap, name: bytes) -> int | None:
    """The offset from the file's first mapping of a symbol that matches the pattern `name`."""
    return next((offset for _, offset in _search(image, name)), None)


def find_symbols(image: bytes | mmap.mmap, ending: bytes) -> dict[bytes, int]:
    """The whole name and the offset of each symbol whose name ends in the pattern `ending`."""
    return dict(_search(image, ending, whole_names=True))


def _search(
    image: bytes | mmap.mmap, pattern: bytes, whole_names: bool = False
) -> Iterator[tuple[bytes, int]]:
    with contextlib.suppress(struct.error, IndexError, OverflowError):  # A damaged file.
        base, tables = _symbol_tables(image)
        for symbols, names in tables:
            for found in re.compile(pattern + b"\0").finditer(image, names.start, names.stop):
                start = image.rfind(b"\0", names.start, found.start()) + 1 if whole_names else found.start()
                if address := _address(image, symbols.start, symbols.stop, start - names.start):
                    yield image[start : found.end() - 1], address - base


def _symbol_tables(image: bytes | mmap.mmap) -> tuple[int, list[tuple[range, range]]]:
    """The address of the file's first mapping, and where each table of symbols and of their names lies."""
    magic, bits, order, segments_at, sections_at, *sizes = _HEADER.unpack_from(image)
    if (magic, bits, order) != (b"\x7fELF", 2, 1):
        return 0, []
    segment_size, segment_count, section_size, section_count = sizes
    segments = (_SEGMENT.unpack_from(image, segments_at + n * segment_size) for n in range(segment_count))
    bases = [address - offset for kind, offset, address in segments if kind == _LOAD]
    sections = [_SECTION.unpack_from(image, sections_at + n * section_size) for n in range(section_count)]
    spans = [range(start, start + size) for _, start, size, _ in sections]
    tables = [
        (span, spans[link])
        for span, (kind, _, _, link) in zip(spans, sections, strict=True)
        if kind in (_SYMTAB, _DYNSYM)
    ]
    return bases[0], tables


def _address(image: bytes | mmap.mmap, start: int, end: int, name_offset: int) -> int | None:
    wanted, position = struct.pack("<I", name_offset), start - 1
    while (position := image.find(wanted, position + 1, end)) >= 0:
        if (position - start) % _SYMBOL.size == 0:
            _, section, address = _SYMBOL.unpack_from(image, position)
            if section:  # Zero means that the symbol is only imported.
                return int(address)
    return None
