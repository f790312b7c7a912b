"""Find which processes share a coordinator, from their sockets alone. Nothing connects to it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from gpudoctor.model.process import Coordinator, Process
from gpudoctor.probes.deadline import map_in_children
from gpudoctor.probes.proc.procfs import ProcFs
from gpudoctor.probes.proc.sockets import TcpSocket, enter_network_of, tcp_sockets, tcp_sockets_of

_EVERY_ADDRESS = ("::", "0.0.0.0")  # gloo and NCCL listen too, but on one address.
_LOOPBACK = ("::1", "127.0.0.1")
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
    on_loopback = _clients_of(_hosted(sockets, _LOOPBACK), sockets)
    # NCCL listens on the loopback too where there is no network, and a process with several GPUs calls itself.
    shared = {coordinator for pid, coordinator in on_loopback.items() if pid != coordinator.pid}
    found = {pid: coordinator for pid, coordinator in on_loopback.items() if coordinator in shared}
    return found | _clients_of(_hosted(sockets, _EVERY_ADDRESS), sockets)


def _hosted(sockets: Mapping[int, list[TcpSocket]], addresses: tuple[str, ...]) -> dict[int, Coordinator]:
    """By port: the listeners on these addresses that their own process has called, as number 0 does."""
    return {
        port: Coordinator(pid=pid, clients=sum(_was_accepted_on(one, port) for one in own))
        for pid, own in sockets.items()
        for port in _ports_open_on(addresses, own) & _ports_called(own)
    }


def _clients_of(
    hosted: Mapping[int, Coordinator], sockets: Mapping[int, list[TcpSocket]]
) -> dict[int, Coordinator]:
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


def _ports_open_on(addresses: tuple[str, ...], sockets: list[TcpSocket]) -> set[int]:
    return {one.local[1] for one in sockets if one.listening and one.local[0] in addresses}


def _ports_called(sockets: list[TcpSocket]) -> set[int]:
    """The ports on this machine that these sockets lead to."""
    return {one.remote[1] for one in sockets if not (one.listening or one.leaves_machine)}


def _was_accepted_on(socket: TcpSocket, port: int) -> bool:
    return not socket.listening and socket.local[1] == port
