"""A FUSE mount that stops answering on request, as a network filesystem does. Use it in a sandbox."""

import contextlib
import ctypes
import errno
import os
import signal
import stat
import struct
import subprocess
import sys
from pathlib import Path

_LOOKUP, _GETATTR, _OPEN, _READ, _RELEASE, _FLUSH, _INIT = 1, 3, 14, 15, 18, 25, 26
_OPENDIR, _READDIR, _RELEASEDIR = 27, 28, 29
_NEED_NO_REPLY = (2, 36, 42)
_ROOT = 1


class StalledMount:
    """Serves a read-only copy of the files in `folder`, on top of that folder, until `stall()`.

    From then on whoever touches it waits, and after a signal waits in state D, until `close()`.
    """

    def __init__(self, folder):
        self._server = subprocess.Popen([sys.executable, "-S", __file__, folder], stdout=subprocess.PIPE)
        if not self._server.stdout.readline():
            import pytest

            pytest.skip("cannot mount FUSE here")

    def stall(self):
        self._server.send_signal(signal.SIGUSR1)
        self._server.stdout.readline()

    def close(self):
        self._server.kill()
        self._server.communicate()


def _serve(folder):
    files = {path.name.encode(): path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}
    device = os.open("/dev/fuse", os.O_RDWR)
    options = f"fd={device},rootmode=40000,user_id=0,group_id=0,allow_other".encode()
    assert ctypes.CDLL(None).mount(b"stalled", os.fsencode(folder), b"fuse", 0, options) == 0
    stalled = []
    signal.signal(signal.SIGUSR1, lambda *_: stalled.append(os.write(1, b"stalled\n")))
    os.write(1, b"mounted\n")
    while True:
        request = os.read(device, 1 << 20)
        _, operation, unique, node = struct.unpack_from("=IIQQ", request)
        if not stalled and operation not in _NEED_NO_REPLY:
            error, body = _answer(files, operation, node, request[40:])
            with contextlib.suppress(FileNotFoundError):
                os.write(device, struct.pack("=IiQ", 16 + len(body), -error, unique) + body)


def _answer(files, operation, node, argument):
    """Nothing is cached, so that every access comes to us. Files are numbered from 2."""
    contents = dict(enumerate(files.values(), 2))
    if operation == _INIT:
        return 0, struct.pack("=IIIIHHI40x", 7, 26, 0, 0, 16, 12, 1 << 16)
    if operation == _LOOKUP:
        if (name := argument.rstrip(b"\0")) not in files:
            return errno.ENOENT, b""
        node = 2 + list(files).index(name)
        return 0, struct.pack("=Q32x", node) + _attributes(node, contents)
    if operation == _GETATTR:
        return 0, bytes(16) + _attributes(node, contents)
    if operation == _READ:
        _, offset, length = struct.unpack_from("=QQI", argument)
        return 0, contents[node][offset : offset + length]
    if operation in (_OPEN, _OPENDIR):
        return 0, bytes(16)
    # Files open by name, but the folder lists as empty.
    return (0 if operation in (_FLUSH, _RELEASE, _READDIR, _RELEASEDIR) else errno.ENOSYS), b""


def _attributes(node, contents):
    mode = (stat.S_IFDIR if node == _ROOT else stat.S_IFREG) | 0o755
    return struct.pack("=QQ44xII20x", node, len(contents.get(node, b"")), mode, 1)


if __name__ == "__main__":
    _serve(sys.argv[1])
