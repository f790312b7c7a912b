"""Ask NCCL's RAS service how far every rank of a job has come, on all of its nodes."""

import contextlib
import socket
from collections.abc import Collection, Sequence

from gpudoctor.model.collectives import RasReply
from gpudoctor.model.process import Process
from gpudoctor.probes.procfs import ProcFs
from gpudoctor.probes.sockets import enter_network_of, tcp_sockets
from gpudoctor.readers.procfs import text
from gpudoctor.readers.ras import read_ras

SECONDS = 6.0
_DEFAULT_PORT = "28028"
_TRIES = 6
_SECONDS_TO_GREET = 0.4
_SECONDS_TO_COLLECT = 2
_MOST_BYTES = 1 << 28
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class NoRas(Exception):
    """The message says why."""


def ask_ras(proc: ProcFs, ranks: Sequence[Process]) -> RasReply | None:
    """None if no rank listens. Run it in a child, as it enters the job's network namespace."""
    enter_network_of(proc, ranks[0].pid)
    address = _listener(proc, ranks)
    if address is None:
        return None
    pids = {rank.inner_pid or rank.pid for rank in ranks}
    why = "it did not answer"
    # All ranks of all of a user's jobs share the port, so a stopped rank or another job may pick up.
    for _ in range(_TRIES):
        with contextlib.suppress(OSError):
            if reply := read_ras(_query(address)):
                if _is_about(reply, pids):
                    return reply
                why = "only another job on this node answered"
    raise NoRas(why)


def _listener(proc: ProcFs, ranks: Sequence[Process]) -> tuple[str, int] | None:
    """We connect only to a socket that a rank holds, never to a host that its environment names."""
    port = (ranks[0].environment or {}).get("NCCL_RAS_ADDR", _DEFAULT_PORT).rpartition(":")[2]
    listeners = {
        f"socket:[{inode}]": one.local
        for inode, one in tcp_sockets().items()
        if one.listening and str(one.local[1]) == port
    }
    for rank in ranks if listeners else ():
        for fd in proc.numbers(rank.pid, "fd"):
            if found := listeners.get(proc.link(rank.pid, "fd", fd) or ""):
                return _LOOPBACK.get(found[0], found[0]), found[1]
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
        connection.settimeout(_SECONDS_TO_COLLECT + 1.5)
        connection.sendall(b"VERBOSE STATUS\n")
        return text(replies.read(_MOST_BYTES))


def _is_about(reply: RasReply, pids: Collection[int]) -> bool:
    ranks = [rank for communicator in reply.communicators for rank in communicator.ranks]
    named = {rank.pid for rank in ranks if rank.pid}
    if not named or named.intersection(pids):
        return True
    # A text reply names only the odd ranks, and those may be on other nodes.
    elsewhere = all(not _is_local(rank.address) for rank in ranks if rank.pid)
    return elsewhere and any(rank.pid is None for rank in ranks)


def _is_local(address: str | None) -> bool:
    try:
        with socket.socket(socket.AF_INET6 if ":" in (address or "") else socket.AF_INET) as probe:
            socket.inet_pton(probe.family, address or "")  # Keeps a name from being looked up.
            probe.bind((address, 0))
    except (OSError, ValueError):
        return False
    return True
