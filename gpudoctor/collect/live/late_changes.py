"""Notice work that ended as the look did. Its process or connection is gone, so no counter shows it."""

from collections.abc import Sequence

from gpudoctor.collect.live.sampler import Sampler
from gpudoctor.model.evidence import Member
from gpudoctor.model.stacks import Thread
from gpudoctor.probes.proc.threads import read_counters


def add_late_changes(sampler: Sampler, members: Sequence[Member]) -> None:
    """Fill in `child_ended`, `failed_child` and `answered_late`. Call it once the waits have been followed."""
    present = {member.pid for member in members}
    lived = (pid for pid in sampler.job.places if not sampler.table[pid].dead)
    absent = (sampler.proc.process(pid) for pid in lived if pid not in present)
    parents = {process.parent for process in absent if process and process.dead}
    failed = {process.parent: pid for pid, process in sampler.table.items() if process.failed}
    clients = {one.pid: one for one in members if one.pid and any(map(_awaits_unseen_peer, one.threads))}
    for member in members:
        member.child_ended = member.pid in parents
        member.failed_child = failed.get(member.pid or 0)
    now = sampler.ask("the state", lambda pid: read_counters(sampler.proc, pid), list(clients))
    for pid, counters in now.items():
        clients[pid].answered_late = any(
            counters[thread.tid].slices > thread.counters[-1].slices
            for thread in filter(_awaits_unseen_peer, clients[pid].threads)
            if thread.tid in counters and thread.counters
        )


def _awaits_unseen_peer(thread: Thread) -> bool:
    """Whether it waits with no timeout, so that only an answer wakes it, on a socket with no known other end."""
    socket, call = thread.resource, thread.syscall
    if socket is None or call is None:
        return False
    return socket.kind == "socket" and not socket.pids and not call.timed
