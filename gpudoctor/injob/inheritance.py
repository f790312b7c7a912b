"""Tell a descriptor that came from the parent from one that this process opened itself."""

from __future__ import annotations

import fcntl
import os
import struct

_FLOCK = struct.Struct("hhqqi0q")  # type, whence, start, length, pid
_FAR_OFFSET = 1 << 40


def shared_with_parent(fd: int) -> bool:
    """Whether our parent has the very same open file under this number. False if that cannot be seen.

    Equal paths prove nothing, and containers forbid kcmp. But an open file description's lock shows in
    the fdinfo of just those descriptors that share it. So we lock one byte for a moment, and look.
    """
    byte = _FAR_OFFSET + 2 * os.getpid()  # Not next to a sibling's, with which it would merge.
    try:
        _lock(fd, fcntl.F_RDLCK, byte)
        try:
            with open(f"/proc/{os.getppid()}/fdinfo/{fd}", "rb") as info:
                return f" {byte} {byte}\n".encode() in info.read()
        finally:
            _lock(fd, fcntl.F_UNLCK, byte)
    except OSError:
        return False


def _lock(fd: int, kind: int, byte: int) -> None:
    command = getattr(fcntl, "F_OFD_SETLK", 37)  # Python names it from 3.9 on.
    fcntl.fcntl(fd, command, _FLOCK.pack(kind, os.SEEK_SET, byte, 1, 0))
