"""Find one symbol in a 64-bit little-endian ELF file.

libtorch has half a million symbols. Searching its tables as bytes takes milliseconds, where a
library that parses them takes a minute.
"""

import mmap
import re
import struct

_HEADER = struct.Struct("<4sBB26xQQ6xHHHH")
_SEGMENT = struct.Struct("<I4xQQ")
_SECTION = struct.Struct("<4xI16xQQI")
_SYMBOL = struct.Struct("<I2xHQ8x")
_LOAD, _SYMTAB, _DYNSYM = 1, 2, 11


def find_symbol(image: bytes | mmap.mmap, name: bytes) -> int | None:
    """The offset from the file's first mapping of a symbol that matches the pattern `name`."""
    try:
        (
            magic,
            bits,
            order,
            segments_at,
            sections_at,
            segment_size,
            segment_count,
            section_size,
            section_count,
        ) = _HEADER.unpack_from(image)
        if (magic, bits, order) != (b"\x7fELF", 2, 1):
            return None
        segments = (_SEGMENT.unpack_from(image, segments_at + n * segment_size) for n in range(segment_count))
        base: int = next(address - offset for kind, offset, address in segments if kind == _LOAD)
        sections = [_SECTION.unpack_from(image, sections_at + n * section_size) for n in range(section_count)]
        for kind, start, size, link in sections:
            if kind in (_SYMTAB, _DYNSYM):
                _, names_start, names_size, _ = sections[link]
                for found in re.compile(name + b"\0").finditer(image, names_start, names_start + names_size):
                    if address := _address(image, start, start + size, found.start() - names_start):
                        return address - base
    except (struct.error, StopIteration, IndexError, OverflowError):
        pass
    return None


def _address(image: bytes | mmap.mmap, start: int, end: int, name_offset: int) -> int | None:
    wanted, position = struct.pack("<I", name_offset), start - 1
    while (position := image.find(wanted, position + 1, end)) >= 0:
        if (position - start) % _SYMBOL.size == 0:
            _, section, address = _SYMBOL.unpack_from(image, position)
            if section:  # Zero means that the symbol is only imported.
                return int(address)
    return None
