"""Read another process's memory, without stopping it. Every call can block: use a child."""

import contextlib
import mmap
import os
import stat
import struct
from collections.abc import Iterator
from types import TracebackType
from typing import Any, NamedTuple

from gpudoctor.probes.proc.procfs import ProcFs
from gpudoctor.readers.proc.elf import find_symbol
from gpudoctor.readers.proc.procfs import parse_environ, text

_PAGE = 4096
_MOST_VARIABLES = 2048
# Every process of a job maps the same libraries.
_SYMBOL_OFFSETS: dict[tuple[bytes, bytes], int | None] = {}


class Library(NamedTuple):
    path: bytes
    start: int
    identity: bytes  # Device and inode.


class Memory:
    """Raises OSError where reading is denied, or an address is not mapped."""

    def __init__(self, proc: ProcFs, pid: int) -> None:
        self._proc = proc
        self._pid = pid
        self._fd = os.open(proc.path(pid, "mem"), os.O_RDONLY)

    def __enter__(self) -> "Memory":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        os.close(self._fd)

    def read(self, address: int, size: int) -> bytes:
        data = self._pread(address, size)
        if len(data) != size:
            raise OSError(f"{size} bytes at {address:#x} cannot be read")
        return data

    def read_some(self, address: int, size: int) -> bytes:
        """As much as is mapped, which may be nothing."""
        try:
            return self._pread(address, size)
        except OSError:
            return b""

    def peek(self, address: int, size: int) -> bytes | None:
        """None unless all of it is mapped."""
        data = self.read_some(address, size)
        return data if len(data) == size else None

    def _pread(self, address: int, size: int) -> bytes:
        return os.pread(self._fd, size, address) if 0 < address < 1 << 62 else b""

    def unpack(self, layout: str, address: int) -> tuple[Any, ...]:
        return struct.unpack(layout, self.read(address, struct.calcsize(layout)))

    def c_string(self, address: int) -> bytes:
        # Stop at the end of the page first, since the next one may not be mapped.
        data = self.read(address, _PAGE - address % _PAGE)
        if b"\0" not in data:
            data += self.read(address + len(data), _PAGE)
        return data.partition(b"\0")[0]

    def libraries(self) -> list[Library]:
        """Each mapped file, where it starts; the executable comes first."""
        found: dict[bytes, Library] = {}
        for line in (self._proc.read(self._pid, "maps") or b"").splitlines():
            fields = line.split(None, 5)
            if len(fields) == 6 and fields[5].startswith(b"/") and not fields[2].strip(b"0"):
                start = int(fields[0].partition(b"-")[0], 16)
                found.setdefault(fields[5], Library(fields[5], start, fields[3] + b" " + fields[4]))
        return list(found.values())

    def address_of(self, library: Library, symbol: bytes) -> int | None:
        """`symbol` is a regular expression for a whole name."""
        key = library.identity, symbol
        if key not in _SYMBOL_OFFSETS:
            with self.image_of(library) as image:
                _SYMBOL_OFFSETS[key] = find_symbol(image, symbol)
        offset = _SYMBOL_OFFSETS[key]
        return None if offset is None else library.start + offset

    def environment(self) -> dict[str, str] | None:
        """The allow-listed variables as they are now. /proc/PID/environ has only those given at exec."""
        libraries = self.libraries()
        # An executable that refers to `environ` holds the copy that libc uses.
        for library in libraries[:1] + [
            one for one in libraries if b"/libc." in one.path or b"/libc-" in one.path
        ]:
            if (address := self.address_of(library, rb"(?:__)?environ")) and (
                table := self.unpack("Q", address)[0]
            ):
                entries: list[bytes] = []
                while len(entries) < _MOST_VARIABLES and (
                    entry := self.unpack("Q", table + 8 * len(entries))[0]
                ):
                    entries.append(self.c_string(entry))
                return parse_environ(b"\0".join(entries))
        return None

    @contextlib.contextmanager
    def image_of(self, library: Library) -> Iterator[mmap.mmap]:
        """The library's file."""
        path = os.fsencode(self._proc.path(self._pid, "root")) + library.path
        # The job chose this path, and opening a device can have effects: look before opening.
        handle = os.open(path, os.O_PATH)
        try:
            if not stat.S_ISREG(os.fstat(handle).st_mode):
                raise OSError(f"{text(library.path)} is not a regular file")
            with (
                open(f"/proc/self/fd/{handle}", "rb") as file,
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image,
            ):
                yield image
        finally:
            os.close(handle)
