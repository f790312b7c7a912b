"""Read torch's flight recorder out of a rank's memory.

The layout is private to torch: these offsets are those of `FlightRecorder.hpp` in 2.13, built with
libstdc++. Nothing is trusted until every entry has passed `_check`, so another build gives a gap
and never a wrong answer.
"""

import math
import re
import struct
import time
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from gpudoctor.model.collectives import Call, Track
from gpudoctor.probes.proc.process_memory import SYMBOL_OFFSETS, Memory
from gpudoctor.probes.proc.procfs import ProcFs
from gpudoctor.readers.proc.procfs import text

# gloo's recorder is in the CPU library, and NCCL's in the CUDA one.
_LIBRARIES = (b"/libtorch_cpu.so", b"/libtorch_cuda.so")
_INSTANCE = rb"_ZZN4c10d14FlightRecorderI\w{5,40}E3getEvE8instance"
_RECORDER = "<?47xQQ8xQ8xQ"  # enabled, entries begin and end, capacity of the ring, entries ever made.
_ENTRY = struct.Struct("<Q16x32s32sQ16x32s32xqq?47xQI132xQ112x?7x")
_STRING = struct.Struct("<QQ16x")
_MOST_ENTRIES = 100_000
_OPEN_CALLS_KEPT = 8
_CALLS_IN_HISTORY = 13
_OPERATION = re.compile(r"\w+:_?(\w+?)(?:_base|_oop|_into_tensor_coalesced|_tensor_coalesced)?(?: .*)?")
_SAME_SHAPE = ("all_reduce", "broadcast", "reduce")
_YEAR_2020_NS = 1_577_836_800 * 10**9


class NoRecorder(Exception):
    """The message says why."""


class _Entry(NamedTuple):
    id: int
    description: bytes  # Strings are left as libstdc++ lays them out until they are needed.
    group: bytes
    seq: int
    name: bytes
    created_ns: int
    timeout_ms: int
    point_to_point: bool
    dimensions_at: int
    input_count: int
    sizes_at: int
    retired: bool


def locate_recorders(proc: ProcFs, pid: int) -> dict[tuple[bytes, bytes], int | None]:
    """What SYMBOL_OFFSETS must hold for `read_recorder` to search nothing."""
    with Memory(proc, pid) as memory:
        _addresses(memory)
    return SYMBOL_OFFSETS


def _addresses(memory: Memory) -> list[int]:
    libraries = [one for one in memory.libraries() if one.path.endswith(_LIBRARIES)]
    return [address for one in libraries if (address := memory.address_of(one, _INSTANCE))]


def read_recorder(proc: ProcFs, pid: int, rank: int) -> list[Track]:
    """A track for each group that the rank has used. Raises NoRecorder or OSError."""
    tracks: list[Track] = []
    with Memory(proc, pid) as memory:
        if not (addresses := _addresses(memory)):
            raise NoRecorder("this build of torch has no flight recorder that we can find")
        for address in addresses:
            if recorder := memory.unpack("Q", address)[0]:  # Null until the first collective.
                tracks += _tracks(memory, _entries(memory, recorder), rank)
    return tracks


def _entries(memory: Memory, recorder: int) -> list[_Entry]:
    for _ in range(3):  # A busy rank can overwrite an entry, or move them all, as we read.
        enabled, begin, end, capacity, made = memory.unpack(_RECORDER, recorder)
        if not enabled and begin == end:
            raise NoRecorder("the flight recorder is off")
        count, spare = divmod(end - begin, _ENTRY.size)
        if spare or not 0 <= count <= min(capacity, _MOST_ENTRIES):
            continue
        raw = memory.read(begin, end - begin) if count else b""
        entries = sorted(_Entry(*fields) for fields in _ENTRY.iter_unpack(raw))
        if _check(entries, made):
            return entries
    raise NoRecorder("this build of torch lays its flight recorder out in a way that we do not know")


def _check(entries: list[_Entry], made: int) -> bool:
    latest = time.time_ns() + 86_400 * 10**9
    return (
        (not entries or entries[-1].id + 1 >= made)
        and all(before.id < after.id for before, after in pairwise(entries))
        and all(_YEAR_2020_NS < entry.created_ns < latest for entry in entries)
        and all(0 < _STRING.unpack(entry.name)[1] < 256 for entry in entries)
    )


def _tracks(memory: Memory, entries: list[_Entry], rank: int) -> Iterator[Track]:
    groups: dict[str, list[_Entry]] = {}
    for entry in entries:
        groups.setdefault(_string(memory, entry.group), []).append(entry)
    for group, own in groups.items():
        kept = [entry for entry in own if not entry.retired][:_OPEN_CALLS_KEPT]
        yield Track(
            source="recorder",
            rank=rank,
            group=group,
            backend=_string(memory, own[-1].name).partition(":")[0],
            description=_string(memory, own[-1].description) or None,
            enqueued=max((entry.seq for entry in own if not entry.point_to_point), default=0),
            calls=[_call(memory, entry, group, rank) for entry in sorted({*kept, own[-1]})],
            at=time.time(),
            history=[(entry.seq, entry.created_ns / 1e9) for entry in own[-_CALLS_IN_HISTORY:]],
        )


def _call(memory: Memory, entry: _Entry, group: str, rank: int) -> Call:
    name = _string(memory, entry.name)
    if not (found := _OPERATION.fullmatch(name)):
        raise NoRecorder("the flight recorder holds an operation that we cannot read")
    op = "barrier" if found[1].endswith("barrier") else found[1]
    call = Call(entry.seq, op, done=entry.retired, timeout=entry.timeout_ms / 1000 or None)
    call.created = entry.created_ns / 1e9
    # "send 0->1" counts within its group, and only the default group's numbers are global.
    if entry.point_to_point and group == "0" and (ends := re.search(r"(\d+)(?:->|<-)(\d+)", name)):
        call.peer = next((int(end) for end in ends.groups() if int(end) != rank), None)
    if entry.point_to_point and op not in ("send", "recv"):
        call.op = "send"  # A batch of sends and receives: it has no place among the collectives.
    if op in _SAME_SHAPE and not entry.retired:
        call.shape = _elements(memory, entry)
    return call


def _elements(memory: Memory, entry: _Entry) -> str | None:
    """The size of a call's one input."""
    if entry.input_count != 1:
        return None
    (dimensions,) = memory.unpack("q", entry.dimensions_at)
    if not 0 <= dimensions <= 16:
        return None
    sizes = memory.unpack(f"{dimensions}q", entry.sizes_at)
    return f"{math.prod(sizes)} elements"


def _string(memory: Memory, raw: bytes) -> str:
    address, length = _STRING.unpack(raw)
    if length > 255:
        raise NoRecorder("the flight recorder holds a name that we cannot read")
    return text(memory.read(address, length)) if length else ""
