"""Measure the memory that a process has freed, and that glibc's malloc keeps. Every call can block: use a child.

malloc seldom gives a freed block back to the kernel. So a process grows in leaps while it settles, and a leak can fill
old gaps for minutes without growing it. Without those gaps, its memory is as exact as torch's count of tensors.

Each arena (`struct malloc_state`, in glibc's malloc/malloc.c) has 127 bins, and each bin heads a ring of free chunks.
libc does not export its main arena, but the head of an empty bin points to itself, and the last bin is never used.
"""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from gpudoctor.probes.job.collectives.cxx import WORD, integers
from gpudoctor.probes.proc.process_memory import Memory
from gpudoctor.probes.proc.procfs import ProcFs

_LIBC_DATA = re.compile(rb"^(\w+)-(\w+) rw-p .*/libc[.-][^/]*$", re.MULTILINE)
_PAGE = os.sysconf("SC_PAGE_SIZE")

# An arena, in words from its `top`, which is also where the first bin's head would begin as a chunk.
_BINS = 127
_NEXT, _SYSTEM_MEM, _ARENA_WORDS = 258, 261, 262
_UNSORTED, _LARGE = 1, range(120, 127)  # The large bins begin at 40 KiB.
_LONGEST_PREAMBLE = 16  # Words before `top`. They differ between releases.

_CHUNK_HEADER = 2 * WORD
_SIZE_FLAGS = 0b111
_SMALLEST_GAP = 40 << 10
_MOST_ARENAS, _MOST_CHUNKS = 2048, 8192
_PAGES_A_READ = 1 << 16


class Torn(Exception):
    """The process changed a ring of free chunks while we read it, or has too many to read."""


class _Gap(NamedTuple):
    start: int
    end: int


class Malloc:
    def __init__(self, memory: Memory, pagemap: int, main_top: int, preamble: int) -> None:
        self._memory, self._pagemap = memory, pagemap
        self._main_top, self._preamble = main_top, preamble

    def kept(self) -> int:
        """The bytes in free chunks that the process has touched, and so pays for. Raises Torn or OSError."""
        total = counted_to = 0
        # Two chunks that are joined between our reads overlap.
        for start, end in sorted(self._gaps()):
            total += self._resident(max(start, counted_to), end)
            counted_to = max(counted_to, end)
        return total

    def _gaps(self) -> Iterator[_Gap]:
        at = self._main_top
        for _ in range(_MOST_ARENAS):
            arena = integers(self._memory.read(at, _ARENA_WORDS * WORD))
            top = _Gap(arena[0], arena[0] + self._header(arena[0])[0])
            rings = (gap for number in (_UNSORTED, *_LARGE) for gap in self._ring(at, arena, number))
            for gap in (top, *rings):
                if gap.end - gap.start > arena[_SYSTEM_MEM]:
                    raise Torn
                if gap.end - gap.start >= _SMALLEST_GAP:
                    yield gap
            at = arena[_NEXT] + self._preamble
            if at == self._main_top:
                return
        raise Torn

    def _ring(self, top_at: int, arena: list[int], number: int) -> Iterator[_Gap]:
        head = before = top_at + (number - 1) * _CHUNK_HEADER
        chunk = arena[2 * number]
        for _ in range(_MOST_CHUNKS):
            if chunk == head:
                return
            size, forward, back = self._header(chunk)
            if back != before:
                break
            yield _Gap(chunk, chunk + size)
            before, chunk = chunk, forward
        raise Torn

    def _header(self, chunk: int) -> tuple[int, int, int]:
        size, forward, back = self._memory.unpack("3Q", chunk + WORD)
        return size & ~_SIZE_FLAGS, forward, back

    def _resident(self, start: int, end: int) -> int:
        """The kernel has a word for each page, whose highest byte is 0 unless the page is in memory or swap."""
        pages, found = range(-(-start // _PAGE), end // _PAGE), 0
        for first in pages[::_PAGES_A_READ]:
            words = os.pread(self._pagemap, min(_PAGES_A_READ, pages.stop - first) * WORD, first * WORD)
            flags = words[WORD - 1 :: WORD]
            found += len(flags) - flags.count(0)
        return found * _PAGE


def find_malloc(proc: ProcFs, pid: int, memory: Memory, pagemap: int) -> Malloc | None:
    """None for a process that has never used glibc's malloc, as with musl or a preloaded jemalloc."""
    for bounds in _LIBC_DATA.findall(proc.read(pid, "maps") or b""):
        start, end = (int(bound, 16) for bound in bounds)
        if main_top := _top_between(memory, start, end):
            # The ring of arenas leads to the start of each, so the next one shows how far in `top` lies.
            [other] = memory.unpack("Q", main_top + _NEXT * WORD)
            if other_top := _top_between(memory, other, other + (_LONGEST_PREAMBLE + _ARENA_WORDS) * WORD):
                return Malloc(memory, pagemap, main_top, other_top - other)
    return None


def _top_between(memory: Memory, start: int, end: int) -> int | None:
    """The address of an arena's `top`, as found from its last bin."""
    words = integers(memory.read_some(start, end - start))
    for index in reversed(range(2 * _BINS, len(words) - 1)):
        if words[index] == words[index + 1] == start + index * WORD - _CHUNK_HEADER:
            return start + (index - 2 * _BINS) * WORD
    return None
