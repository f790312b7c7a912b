"""What a job's TCP sockets show: who listens, whose client waits, and who talks to another machine.

Nothing connects to them.
"""

import contextlib
from collections.abc import Sequence

from gpudoctor.collect.live.sampler import Sampler
from gpudoctor.diagnose.waits.servers import awaits_a_message
from gpudoctor.diagnose.waits.thread_wait import wait_of
from gpudoctor.model.evidence import Evidence, Member
from gpudoctor.probes.deadline import NoAnswer, in_child
from gpudoctor.probes.job.ras import find_ras
from gpudoctor.probes.proc.messaging import takes_messages_from_outside
from gpudoctor.probes.proc.sockets import TcpSocket, enter_network_of, tcp_sockets, tcp_sockets_of

_SECONDS = 2.0


def add_ports(evidence: Evidence, sampler: Sampler, ras_was_asked: bool) -> None:
    """Fill in what each member's sockets show, and `unasked_ras`."""
    proc, ranks = sampler.proc, [sampler.table[pid] for pid in sampler.job.ranks]
    readers = [member.pid for member in evidence.members if member.pid and _may_read_an_inbox(member)]

    def find_sockets() -> dict[int | None, list[TcpSocket]]:
        enter_network_of(proc, ranks[0].pid)
        sockets = tcp_sockets()
        return {pid: tcp_sockets_of(proc, pid, sockets) for pid in sampler.job.places}

    def find_inboxes() -> list[int]:
        enter_network_of(proc, ranks[0].pid)
        return [pid for pid in readers if takes_messages_from_outside(proc, pid, sampler.job.places)]

    if not ranks:
        return
    with contextlib.suppress(NoAnswer, OSError):
        sockets = in_child(find_sockets, _SECONDS)
        inboxes = in_child(find_inboxes, _SECONDS) if readers else []
        for member in evidence.members:
            member.has_inbox = member.pid in inboxes
            own = sockets.get(member.pid, [])
            member.listens = any(one.listening for one in own)
            member.has_remote_peer = any(one.leaves_machine for one in own)
            if not member.communicates:  # A process group's connections can be one-way.
                clients = _clients(own)
                member.has_client = bool(clients)
                member.unanswered_seconds = _longest_unanswered(clients, evidence.window or 0.0)
        if any(member.listens for member in evidence.members) and not ras_was_asked:
            evidence.unasked_ras = in_child(lambda: find_ras(proc, ranks), _SECONDS)


def _may_read_an_inbox(member: Member) -> bool:
    return member.role in ("rank", "launcher") and awaits_a_message(wait_of(member))


def _clients(sockets: Sequence[TcpSocket]) -> list[TcpSocket]:
    """Return the connections that the process has accepted, and on which something was sent to it."""
    ports = {one.local[1] for one in sockets if one.listening}
    return [one for one in sockets if one.established and one.local[1] in ports and one.received]


def _longest_unanswered(clients: Sequence[TcpSocket], window: float) -> float | None:
    """The longest silence of a client that sent something before the window, and was never sent a byte.

    A client that was answered before proves nothing: it may have spoken last only to acknowledge.
    """
    silences = (one.silent_seconds or 0.0 for one in clients if one.sent == 0)
    return max((seconds for seconds in silences if seconds >= window), default=None)
