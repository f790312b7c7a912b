"""Find which processes share a coordinator, from their sockets alone. Nothing connects to it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from gpudoctor.model.process import Coordinator, Process
from gpudoctor.probes.deadline import map_in_children
from gpudoctor.probes.proc.procfs import ProcFs
from gpudoctor.probes.proc.sockets import TcpSocket, enter_network_of, tcp_sockets, tcp_sockets_of

_EVERY_ADDRESS = ("::", "0.0.0.0")
_SECONDS = 2.0


def find_coordinators(proc: ProcFs, processes: Sequence[Process]) -> dict[int, Coordinator]:
    """By the pid of each of these processes that is connected to one that runs on this node."""
    networks: dict[str | None, list[int]] = defaultdict(list)
    for process in sorted(processes, key=lambda one: (one.start_ticks, one.pid)):
        networks[proc.link(process.pid, "ns", "net")].append(process.pid)
    answers = map_in_children(lambda pids: _in_network(proc, pids), list(networks.values()), _SECONDS)
    found: dict[int, Coordinator] = {}
    for answer in answers:
        if not isinstance(answer, Exception):
            found.update(answer)
    return found


def _in_network(proc: ProcFs, pids: list[int]) -> dict[int, Coordinator]:
    enter_network_of(proc, pids[0])
    sockets = _without_inherited(proc, pids, tcp_sockets())
    hosted = {
        port: Coordinator(pid=pid, clients=sum(_was_accepted_on(one, port) for one in own))
        for pid, own in sockets.items()
        for port in _ports_open_to_all(own) & _ports_called(own)
    }
    found = {}
    for pid, own in sockets.items():
        if ports := _ports_called(own).intersection(hosted):
            found[pid] = max((hosted[port] for port in sorted(ports)), key=lambda one: one.clients)
    return found


def _without_inherited(
    proc: ProcFs, pids: list[int], sockets: Mapping[int, TcpSocket]
) -> dict[int, list[TcpSocket]]:
    """Each process's sockets. One that a fork has copied counts for the oldest, which comes first in `pids`."""
    taken: set[TcpSocket] = set()
    owned = {}
    for pid in pids:
        owned[pid] = [one for one in tcp_sockets_of(proc, pid, sockets) if one not in taken]
        taken.update(owned[pid])
    return owned


def _ports_open_to_all(sockets: list[TcpSocket]) -> set[int]:
    """gloo and NCCL listen too, but on one address."""
    return {one.local[1] for one in sockets if one.listening and one.local[0] in _EVERY_ADDRESS}


def _ports_called(sockets: list[TcpSocket]) -> set[int]:
    """The ports on this machine that these sockets lead to."""
    return {one.remote[1] for one in sockets if not (one.listening or one.leaves_machine)}


def _was_accepted_on(socket: TcpSocket, port: int) -> bool:
    return not socket.listening and socket.local[1] == port
