"""The sockets behind a messaging library such as ZeroMQ. Its callers wait on an eventfd, which names none of them."""

from collections.abc import Collection

from gpudoctor.frameworks.registry.stacks import thread_is
from gpudoctor.probes.proc.procfs import ProcFs
from gpudoctor.probes.proc.sockets import server_ends, socket_inodes, watched_sockets
from gpudoctor.probes.proc.threads import read_threads


def messaging_sockets(proc: ProcFs, pid: int) -> list[int]:
    """The inodes of those that the library's own threads serve."""
    calls = (target for thread, target in read_threads(proc, pid) if thread_is(thread, "messaging"))
    return [inode for call in calls for epoll in call.fds for inode in watched_sockets(proc, pid, epoll)]


def takes_messages_from_outside(proc: ProcFs, pid: int, job: Collection[int]) -> bool:
    """Whether it has bound an address to which no process of its job has connected. Enter its network first."""
    if not (inodes := messaging_sockets(proc, pid)):
        return False
    every = server_ends()
    ends = [every[inode] for inode in inodes if inode in every]
    ours = {inode for one in job for inode in socket_inodes(proc, one)}
    return bool({end.address for end in ends} - {end.address for end in ends if end.peer in ours})
