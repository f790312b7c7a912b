"""Work out where a flight-recorder entry keeps its members, from one entry in memory.

The offsets change with most releases, and with the C++ ABI. The order of the members has not changed since
torch 2.5 (`struct Entry` in FlightRecorder.hpp), and strings, times and SmallVectors can be recognised, so
the rest is placed by them.
"""

import re
import time
from typing import NamedTuple

from gpudoctor.probes.job.collectives.cxx import STRING_SIZES, VECTOR_SIZE, WORD, Block, is_pointer

LONGEST_ENTRY = 1024
OPERATION_NAME = re.compile(r"[a-z][\w-]*:\w[ -~]*")
SMALL_VECTOR_HEADER = 2 * WORD  # A pointer, then a length and a capacity of 32 bits each.

_LATEST_NAME_AT = 256
_COUNTERS = 3  # Collectives, then sends and receives, then operations.
_INLINE_DIMENSIONS, _INLINE_SIZES = 4, 8
_DIMENSION_SIZES = (8, 4)  # 32 bits up to torch 2.5.
_MOST_ELEMENTS = 1 << 20
_YEAR_2020_NS = 1_577_836_800 * 10**9
_DAY_NS = 86_400 * 10**9


class UnknownLayout(Exception):
    """The memory is not laid out as any recorder that we know, or changed while we read it."""


class Tensors(NamedTuple):
    """The offsets of the number of dimensions of each tensor, and of its type."""

    dimensions: int
    types: int


class Layout(NamedTuple):
    """An entry's size, the sizes of its parts, and the offsets of its members."""

    size: int
    string_size: int
    dimension_size: int
    group_id: int
    description: int
    group: int
    collective_number: int
    transfer_number: int
    name: int
    created: int
    timeout: int
    is_transfer: int
    inputs: Tensors
    outputs: Tensors
    sizes: int
    retired: int


def plausible_times() -> range:
    """The wall-clock times, in nanoseconds, at which an entry can have been made."""
    return range(_YEAR_2020_NS, time.time_ns() + _DAY_NS)


def calibrate(entry: Block) -> Layout:
    """The layout of the entry with which the block begins. Raises UnknownLayout."""
    name, string_size = _find_name(entry)
    collective_number = name - _COUNTERS * WORD
    # libstdc++ stores a tuple's members in reverse.
    group = collective_number - string_size
    description = group - string_size
    if entry.string(group, string_size) is None or entry.string(description, string_size) is None:
        raise UnknownLayout("the group's name is not before the counters")
    if description not in (2 * WORD, 3 * WORD):  # The id, from 2.10 an epoch, and the group's id.
        raise UnknownLayout("there are unknown members before the group's name")
    created = _find_time(entry, name + string_size)
    input_dimensions, dimension_size = _find_shapes(entry, created)
    output_dimensions = input_dimensions + _shape_size(dimension_size)
    sizes = output_dimensions + _shape_size(dimension_size)
    retired = sizes + SMALL_VECTOR_HEADER + _INLINE_SIZES * WORD
    if entry.string(retired + WORD, string_size) is not None:  # From 2.8, the thread's id and name.
        retired += WORD + string_size
    return Layout(
        size=retired + WORD,
        string_size=string_size,
        dimension_size=dimension_size,
        group_id=description - WORD,
        description=description,
        group=group,
        collective_number=collective_number,
        transfer_number=collective_number + WORD,
        name=name,
        created=created,
        timeout=created + WORD,
        is_transfer=created + 2 * WORD,
        inputs=Tensors(input_dimensions, output_dimensions - VECTOR_SIZE),
        outputs=Tensors(output_dimensions, sizes - VECTOR_SIZE),
        sizes=sizes,
        retired=retired,
    )


def _find_name(entry: Block) -> tuple[int, int]:
    """The offset of the first string that reads like `nccl:all_reduce`, and the size of a string."""
    for string_size in STRING_SIZES:
        for offset in range(WORD, _LATEST_NAME_AT, WORD):
            if OPERATION_NAME.fullmatch(entry.string(offset, string_size) or ""):
                return offset, string_size
    raise UnknownLayout("an entry has no operation's name")


def _find_time(entry: Block, start: int) -> int:
    times = plausible_times()
    for offset in range(start, len(entry.data), WORD):
        if entry.number(offset) in times:
            return offset
    raise UnknownLayout("an entry has no time")


def _find_shapes(entry: Block, start: int) -> tuple[int, int]:
    """The offset of the inputs' dimensions, which the outputs' and all sizes follow, and the size of one."""
    for offset in range(start, len(entry.data), WORD):
        for dimension_size in _DIMENSION_SIZES:
            step = _shape_size(dimension_size)
            if (
                _is_small_vector(entry, offset, _INLINE_DIMENSIONS)
                and _is_small_vector(entry, offset + step, _INLINE_DIMENSIONS)
                and _is_small_vector(entry, offset + 2 * step, _INLINE_SIZES)
            ):
                return offset, dimension_size
    raise UnknownLayout("an entry has no shapes")


def _shape_size(dimension_size: int) -> int:
    """The room that the dimensions and types of the inputs take, and likewise those of the outputs."""
    return SMALL_VECTOR_HEADER + _INLINE_DIMENSIONS * dimension_size + VECTOR_SIZE


def _is_small_vector(entry: Block, offset: int, inline: int) -> bool:
    """A c10::SmallVector points at its own storage until it outgrows that."""
    elements_at = entry.number(offset)
    length, capacity = entry.number(offset + WORD, 4), entry.number(offset + WORD + 4, 4)
    if length > capacity:
        return False
    if elements_at == entry.address + offset + SMALL_VECTOR_HEADER:
        return capacity in (0, inline)  # One that has been moved from is left with no capacity.
    return is_pointer(elements_at) and inline < capacity < _MOST_ELEMENTS
