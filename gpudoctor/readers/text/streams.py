"""Bytes as people keep them, compressed or in UTF-16, as blocks of UTF-8 that end at line ends."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, BinaryIO

from gpudoctor.model.errors import UserError
from gpudoctor.readers.text.decoding import decode, decode_blocks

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
_CONTROL = re.compile(r"[\x01-\x07\x0b\x0e-\x1a\x1c-\x1f]")  # Those that terminals have no use for.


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


def as_utf8(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """The text in `blocks`, as valid UTF-8: searching bytes is faster than searching strings."""
    return map(str.encode, decode_blocks(blocks))


def is_binary(head: bytes) -> bool:
    """NULs alone prove nothing: a crash or a second writer leaves runs of them in a log."""
    text = decode(head[:8192]).replace("\0", "")
    return len(_CONTROL.findall(text)) > len(text) / 20 + 2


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
