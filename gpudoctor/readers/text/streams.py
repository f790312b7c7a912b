"""Bytes as people keep them, compressed or in UTF-16, as blocks of UTF-8 that end at line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from itertools import chain
from typing import TYPE_CHECKING, BinaryIO

from gpudoctor.model.errors import UserError

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

BLOCK_SIZE = 128 * 1024
MAX_DECOMPRESSED = 64 * 2**30
MAX_EXPANSION = 1000  # Logs shrink to a tenth or a hundredth of their size.

_FREE_EXPANSION = 256 * 2**20
_DECOMPRESSORS: dict[bytes, Callable[[BinaryIO], io.BufferedIOBase]] = {
    b"\x1f\x8b": lambda stream: gzip.GzipFile(fileobj=stream),
    **{b"BZh%d1AY" % level: bz2.BZ2File for level in range(1, 10)},
    b"\xfd7zXZ": lzma.LZMAFile,
}
_CONTROL = bytes(set(range(1, 32)) - set(b"\t\n\r\x1b\x08\x0c"))


class Unpacked:
    """A stream's content, decompressed. `damaged` is set if it ended early."""

    def __init__(self, stream: io.BufferedReader, on_read: Callable[[int], None]) -> None:
        self.damaged = False
        self._counted = _Counted(stream, on_read)
        self._stream: io.BufferedIOBase = (buffered := io.BufferedReader(self._counted, BLOCK_SIZE))
        magic = buffered.peek(8)
        for start, decompressor in _DECOMPRESSORS.items():
            if magic.startswith(start):
                self._stream = decompressor(buffered)
        self._compressed = self._stream is not buffered

    def __iter__(self) -> Iterator[bytes]:
        size = 0
        while block := self._read():
            size += len(block)
            if self._compressed and size > min(
                MAX_DECOMPRESSED, _FREE_EXPANSION + MAX_EXPANSION * self._counted.size
            ):
                raise UserError(
                    f"it unpacks to over {MAX_DECOMPRESSED >> 30} GiB, or to {MAX_EXPANSION:,} times its "
                    f"size",
                    "unpack it yourself, and pass the part that matters",
                )
            yield block

    def _read(self) -> bytes:
        if not self._compressed:
            return self._stream.read(BLOCK_SIZE)
        block = bytearray()
        try:
            while len(block) < BLOCK_SIZE and not self.damaged and (piece := self._stream.read1(BLOCK_SIZE)):
                block += piece
        except (EOFError, OSError, zlib.error, lzma.LZMAError):
            self.damaged = True
        return bytes(block)


class _Counted(io.RawIOBase):
    def __init__(self, stream: io.BufferedReader, on_read: Callable[[int], None]) -> None:
        self.size = 0
        self._stream, self._on_read = stream, on_read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        count = self._stream.readinto(buffer)
        self.size += count
        self._on_read(self.size)
        return count


def as_utf8(head: bytes, rest: Iterator[bytes]) -> Iterator[bytes]:
    encoding = _wide_encoding(head)
    if encoding is None:
        return chain([head.removeprefix(codecs.BOM_UTF8)], rest)
    return (text.encode() for text in codecs.iterdecode(chain([head], rest), encoding, "replace"))


def is_binary(head: bytes) -> bool:
    """NULs alone prove nothing: a crash or a second writer leaves runs of them in a log."""
    text = head[:8192].replace(b"\0", b"")
    return len(text) - len(text.translate(None, _CONTROL)) > len(text) / 20 + 2


def at_line_ends(blocks: Iterator[bytes]) -> Iterator[bytes]:
    carried = b""
    for block in blocks:
        cut = (
            block.rfind(b"\n") + 1
            or block.rfind(b"\r") + 1
            or (len(block) if len(carried) > BLOCK_SIZE else 0)
        )
        if cut:
            yield carried + memoryview(block)[:cut]
            carried = b""
        carried += block[cut:]
    if carried:
        yield carried


def _wide_encoding(head: bytes) -> str | None:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    even, odd = (head[start:2000:2].count(0) / max(1, len(head[start:2000:2])) for start in (0, 1))
    return None if abs(even - odd) < 0.6 else "utf-16-be" if even > odd else "utf-16-le"
