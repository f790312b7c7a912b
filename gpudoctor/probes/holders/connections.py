"""Whether a group of processes is connected to anybody else."""

from collections.abc import Collection, Iterable

from gpudoctor.probes.holders.descriptors import private_pipes
from gpudoctor.probes.proc.procfs import ProcFs
from gpudoctor.probes.proc.sockets import enter_network_of, socket_inodes, tcp_sockets, unix_peers

_STANDARD_STREAMS = (0, 1, 2)


def is_cut_off(proc: ProcFs, pids: Collection[int]) -> bool:
    """Whether every socket and pipe of these processes leads to another of them, or to nobody.

    Use a child: this enters their network namespace. Raises OSError where the sockets cannot be listed.
    """
    enter_network_of(proc, min(pids))
    ours = _socket_inodes(proc, pids)
    tcp, unix = tcp_sockets(), unix_peers()
    if ours and not (tcp or unix):
        raise OSError("the kernel lists no sockets")
    connections = [tcp[inode] for inode in ours.intersection(tcp) if not tcp[inode].listening]
    ends = {(one.local, one.remote) for one in connections}
    if any((remote, local) not in ends for local, remote in ends):
        return False
    # A peer that has closed its end has inode 0.
    if any(unix.get(inode) and unix[inode] not in ours for inode in ours):
        return False
    others = (pid for pid in proc.numbers() if pid not in pids)
    return _pipes(proc, pids).isdisjoint(_pipes(proc, others))


def listens(proc: ProcFs, pid: int) -> bool:
    """Whether it has a TCP port open for connections. Call it in the process's network namespace."""
    tcp = tcp_sockets()
    return any(tcp[inode].listening for inode in _socket_inodes(proc, [pid]).intersection(tcp))


def _socket_inodes(proc: ProcFs, pids: Iterable[int]) -> set[int]:
    inodes: set[int] = set()
    for pid in pids:
        fds = (fd for fd in proc.numbers(pid, "fd") if fd not in _STANDARD_STREAMS)
        inodes.update(socket_inodes(proc, pid, fds))
    return inodes


def _pipes(proc: ProcFs, pids: Iterable[int]) -> set[str]:
    return {pipe for pid in pids for pipe in private_pipes(proc, pid) or ()}
