"""NCCL's RAS service, which knows how far every rank of a job has come, on all of its nodes.

The report is built by a thread inside the ranks, and building it can crash them. So only `ask_ras` connects,
and only a user's --ras leads there. Use a child for all of this: it enters the job's network namespace.
"""

import contextlib
import re
import socket
from collections.abc import Sequence
from typing import NamedTuple

from gpudoctor.model.collectives import RasReply
from gpudoctor.model.evidence import RasService
from gpudoctor.model.process import Process
from gpudoctor.probes.proc.process_memory import Memory
from gpudoctor.probes.proc.procfs import ProcFs
from gpudoctor.probes.proc.sockets import enter_network_of, listening_sockets, tcp_sockets
from gpudoctor.readers.collectives.ras import read_ras
from gpudoctor.readers.text.decoding import decode

SECONDS = 12.0
_DEFAULT_PORT = "28028"
_TRIES = 6
_SECONDS_TO_GREET = 0.4
_SECONDS_TO_COLLECT = 2
_SECONDS_OF_GRACE = 6.0  # After its timeout, NCCL waits 5 s more for a rank that has just gone silent.
_MOST_BYTES = 1 << 28
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_VERSION_IN_NAME = re.compile(rb"/libnccl\.so\.(\d+)\.(\d+)\.(\d+)")
_VERSION_IN_LIBRARY = re.compile(rb"NCCL version (\d+)\.(\d+)\.(\d+)")


class NoRas(Exception):
    """It was not asked, or gave no answer."""

    def __init__(self, why: str, fix: str) -> None:
        super().__init__(why, fix)
        self.why, self.fix = why, fix


class _Port(NamedTuple):
    address: tuple[str, int]
    shared: bool  # Another job listens there too, and the kernel may hand it our connection.


def find_ras(proc: ProcFs, ranks: Sequence[Process]) -> RasService | None:
    """The job's RAS service, if it has one. Nothing is sent to it."""
    if _find_port(proc, ranks) is None:
        return None
    with contextlib.suppress(OSError), Memory(proc, ranks[0].pid) as memory:
        return RasService(_nccl_version(memory))
    return RasService()


def ask_ras(proc: ProcFs, ranks: Sequence[Process]) -> RasReply:
    """The status of the whole job. Raises NoRas."""
    port = _find_port(proc, ranks)
    if port is None:
        raise NoRas("no rank listens for it", "it needs NCCL 2.24 or later; leave out --ras")
    if port.shared:
        raise NoRas(
            "another job on this node shares its port, and might have been the one to be asked",
            "give each job its own port in NCCL_RAS_ADDR",
        )
    for _ in range(_TRIES):  # All ranks share the port, so a stopped one may pick up.
        with contextlib.suppress(OSError, ValueError):
            if reply := read_ras(_query(port.address)):
                return reply
    raise NoRas("it did not answer", "look again")


def _find_port(proc: ProcFs, ranks: Sequence[Process]) -> _Port | None:
    """We connect only to a socket that a rank holds, never to a host that its environment names."""
    enter_network_of(proc, ranks[0].pid)
    number = (ranks[0].environment or {}).get("NCCL_RAS_ADDR", _DEFAULT_PORT).rpartition(":")[2]
    sockets = {
        inode: one for inode, one in tcp_sockets().items() if one.listening and str(one.local[1]) == number
    }
    ours = {inode for rank in ranks for inode in listening_sockets(proc, rank.pid, sockets)}
    if not ours:
        return None
    host, port = sockets[min(ours)].local
    return _Port((_LOOPBACK.get(host, host), port), shared=len(ours) < len(sockets))


def _nccl_version(memory: Memory) -> tuple[int, int, int] | None:
    """From the library's name or else its banner, which is in libtorch where NCCL was linked statically."""
    libraries = memory.libraries()
    candidates = [one for one in libraries if b"/libnccl.so" in one.path]
    for library in candidates or [one for one in libraries if b"/libtorch_cuda.so" in one.path]:
        with memory.image_of(library) as image:
            if found := _VERSION_IN_NAME.search(library.path) or _VERSION_IN_LIBRARY.search(image):
                return int(found[1]), int(found[2]), int(found[3])
    return None


def _query(address: tuple[str, int]) -> str:
    with (
        socket.create_connection(address, _SECONDS_TO_GREET) as connection,
        connection.makefile("rb") as replies,
    ):
        connection.sendall(b"CLIENT PROTOCOL 2\n")
        if not replies.readline(100).startswith(b"SERVER PROTOCOL"):
            return ""
        # Before NCCL 2.28.7 the format is refused, and the report comes as text.
        for command in (b"TIMEOUT %d\n" % _SECONDS_TO_COLLECT, b"SET FORMAT json\n"):
            connection.sendall(command)
            replies.readline(100)
        connection.settimeout(_SECONDS_TO_COLLECT + _SECONDS_OF_GRACE)
        connection.sendall(b"VERBOSE STATUS\n")
        return decode(replies.read(_MOST_BYTES))
