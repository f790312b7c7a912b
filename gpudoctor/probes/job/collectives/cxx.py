"""Recognise libstdc++'s strings and containers in another process's memory."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from gpudoctor.probes.proc.process_memory import Memory

WORD = 8
VECTOR_SIZE = 3 * WORD
# torch's wheels up to 2.6 use the old ABI, whose string is one pointer to text that follows a header.
NEW_STRING_SIZE, OLD_STRING_SIZE = 4 * WORD, WORD
STRING_SIZES = (NEW_STRING_SIZE, OLD_STRING_SIZE)

_LOWEST_ADDRESS, _HIGHEST_ADDRESS = 1 << 16, 1 << 48
_LONGEST_STRING = 1024
_SHORT_STRING_CAPACITY = 15
_OLD_STRING_HEADER = struct.Struct("<QQ8x")  # Length and capacity.
_MAP_NODE_HEADER = struct.Struct("<8xQQQ")  # Parent, left child and right child.
MAP_VALUE_AT = _MAP_NODE_HEADER.size
_MOST_MAP_NODES = 4096


class Block(NamedTuple):
    """A copy of some of a process's memory. Offsets count from its start."""

    memory: Memory
    address: int
    data: bytes

    def number(self, offset: int, size: int = WORD) -> int:
        """An unsigned number; 0 beyond the block's end."""
        return int.from_bytes(self.data[offset : offset + size], "little")

    def words(self) -> list[int]:
        return memoryview(self.data)[: len(self.data) // WORD * WORD].cast("Q").tolist()

    def string(self, offset: int, size: int) -> str | None:
        """The std::string of `size` bytes at `offset`. None if there is none."""
        if offset < 0 or offset + size > len(self.data) or not is_pointer(self.number(offset)):
            return None
        raw = self._new_string(offset) if size == NEW_STRING_SIZE else self._old_string(offset)
        if raw is None or not raw.endswith(b"\0") or b"\0" in raw[:-1]:
            return None
        return raw[:-1].decode(errors="replace")

    def vector(self, offset: int, most_bytes: int) -> bytes | None:
        """The contents of the std::vector at `offset`. None if there is none, or it is larger."""
        begin, end, limit = (self.number(offset + n * WORD) for n in range(3))
        if begin == end <= limit:
            return b""
        if not is_pointer(begin) or not begin < end <= min(limit, begin + most_bytes):
            return None
        return self.memory.peek(begin, end - begin)

    def map_nodes(self, offset: int) -> Iterator[int]:
        """The addresses of the nodes of the std::map whose header is at `offset`, if one is there."""
        pending = [(self.number(offset + WORD), self.address + offset)]
        for _ in range(_MOST_MAP_NODES):
            if not pending:
                return
            node, parent = pending.pop()
            header = self.memory.peek(node, _MAP_NODE_HEADER.size) if is_pointer(node) else None
            if header is None:
                continue
            above, *children = _MAP_NODE_HEADER.unpack(header)
            if above == parent:
                yield node
                pending += [(child, node) for child in children if child]

    def _new_string(self, offset: int) -> bytes | None:
        text_at, length, capacity = (self.number(offset + n * WORD) for n in range(3))
        own_storage = offset + 2 * WORD
        if text_at == self.address + own_storage:
            return (
                self.data[own_storage : own_storage + length + 1]
                if length <= _SHORT_STRING_CAPACITY
                else None
            )
        if length <= capacity and _SHORT_STRING_CAPACITY < capacity <= _LONGEST_STRING:
            return self.memory.peek(text_at, length + 1)
        return None

    def _old_string(self, offset: int) -> bytes | None:
        text_at = self.number(offset)
        header = self.memory.peek(text_at - _OLD_STRING_HEADER.size, _OLD_STRING_HEADER.size)
        if header is None:
            return None
        length, capacity = _OLD_STRING_HEADER.unpack(header)
        return self.memory.peek(text_at, length + 1) if length <= capacity <= _LONGEST_STRING else None


def read_block(memory: Memory, address: int, size: int) -> Block:
    """Up to `size` bytes at `address`: fewer where the mapping ends, and none where nothing is mapped."""
    return Block(memory, address, memory.read_some(address, size))


def is_pointer(word: int) -> bool:
    return _LOWEST_ADDRESS <= word < _HIGHEST_ADDRESS


def is_object_pointer(word: int) -> bool:
    return is_pointer(word) and word % WORD == 0


def integers(raw: bytes) -> list[int]:
    """The 64-bit elements of a vector."""
    return memoryview(raw)[: len(raw) // WORD * WORD].cast("q").tolist()
