"""Follow a wait on one node: from a rank to its worker, thread or child, and to a lock's holder."""

import functools
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from gpudoctor.causes import wait_codes as codes
from gpudoctor.causes.catalogue import traits_of
from gpudoctor.diagnose.waits.frames import is_helper
from gpudoctor.diagnose.waits.motion import Motion, motion_of, motion_of_bystander
from gpudoctor.diagnose.waits.thread_wait import Wait, wait_of
from gpudoctor.model.evidence import Evidence, Member

_LONGEST_CHAIN = 6


class LocalChain(Struct):
    """The waits that lead from a rank to where its wait ends on its own node."""

    waits: list[Wait]
    motion: Motion  # The most that moved, among those whose work would be the rank's progress.
    holder: Member | None = None  # Another rank, which has what the last wait wants.

    @property
    def first(self) -> Wait:
        return self.waits[0]

    @property
    def last(self) -> Wait:
        return self.waits[-1]

    @property
    def code(self) -> str | None:
        return self.first.code

    @property
    def may_await_a_peer(self) -> bool:
        """Whether it is idle or polls, and so is probably behind any other rank that is stuck."""
        if self.first.idle:
            return True
        return self.code == codes.SLEEP and self.first.activity is not None and self.first.activity.slices > 0

    @property
    def with_peers(self) -> bool:
        """Whether it ends in the rank's own collective, or in a GPU sync that may hide one."""
        return self.last.spins and self.last.member is self.first.member


class _Awaited(NamedTuple):
    waits: list[Wait]
    works_for_waiter: bool = True  # Their work would be the waiter's progress.


class ChainFollower:
    def __init__(self, evidence: Evidence) -> None:
        self._members = evidence.members

    def follow(self, member: Member) -> LocalChain:
        wait = wait_of(member)
        if wait.spins or wait.mechanism == codes.STOPPED:
            return LocalChain([wait], motion_of(wait))
        found = self._follow(wait, {id(wait.thread)})
        return replace(found, waits=[self._name_by_chain(found), *found.waits[1:]])

    def _follow(self, wait: Wait, visited: set[int], depth: int = 1, bystander: bool = False) -> LocalChain:
        own = motion_of_bystander(wait) if bystander else motion_of(wait)
        awaited = self._awaited(wait) if depth < _LONGEST_CHAIN else _Awaited([])
        onward = []
        for other in awaited.waits:
            same_process = other.member is wait.member
            if other.member.role == "rank" and not same_process:
                return LocalChain([wait], own, holder=other.member)
            if id(other.thread) not in visited:
                visited.add(id(other.thread))
                aside = bystander or same_process or other.member.outsider
                onward.append(self._follow(other, visited, depth + 1, aside))
        if not onward:
            return LocalChain([wait], own)
        motion = max(own, *(one.motion for one in onward)) if awaited.works_for_waiter else own
        likeliest = min(onward, key=lambda one: _unlikeliness(wait, one))
        return LocalChain([wait, *likeliest.waits], motion, likeliest.holder)

    def _awaited(self, wait: Wait) -> _Awaited:
        """The threads and processes that a wait may be for."""
        if wait.mechanism == codes.STOPPED or wait.idle:
            return _Awaited([])
        waits_for = traits_of(wait.mechanism).waits_for
        holder_pids = wait.thread.resource.pids if wait.thread.resource else []
        if workers := self._data_workers(wait):
            return _Awaited(_not_idle(map(wait_of, workers)))
        if wait.awaits_a_builder and not holder_pids:
            return _Awaited([wait_of(builder) for builder in self._compiling_ranks[:1]])
        if waits_for == "child":
            return _Awaited(_not_idle(map(wait_of, self._children(wait))))
        if holder_pids:
            return self._other_end(wait, holder_pids)
        if threads := _awaited_threads(wait):
            return _Awaited(threads)
        if wait.sign and waits_for == "signal":
            return _Awaited(_not_idle(wait_of(child) for child in self._children(wait) if child.threads))
        return _Awaited([])

    def _other_end(self, wait: Wait, pids: list[int]) -> _Awaited:
        processes = [one for one in self._neighbours(wait.member) if one.pid in pids]
        if traits_of(wait.mechanism).waits_for == "server":
            return _Awaited([wait_of(one) for one in processes if one.role != "rank"], works_for_waiter=False)
        return _Awaited([wait_of(one) for one in processes])

    def _name_by_chain(self, chain: LocalChain) -> Wait:
        """The rank's own wait, named for what it leads to. A queue alone could be there for anything."""
        first = chain.first
        second = chain.waits[1] if len(chain.waits) > 1 else None
        if second and second.member.role == "dataloader-worker":
            code = codes.STOPPED if second.code == codes.STOPPED else codes.DATALOADER_WAIT
            return replace(first, code=code, doing=traits_of(codes.DATALOADER_WAIT).doing)
        better = self._code_by_chain(first, second, chain.holder)
        if better is None or better == first.code:
            return first
        return replace(first, code=better, doing=first.sign.doing if first.sign else None)

    def _code_by_chain(self, first: Wait, second: Wait | None, holder: Member | None) -> str | None:
        if first.awaits_a_builder and second is None and holder is None:
            return codes.FILE_LOCK  # No compiler is at work.
        if first.code == codes.LOCK_WAIT and first.in_plumbing and second:
            if second.member is not first.member:
                return codes.CHILD_WAIT
            if second.code != codes.BUSY_LOOP and traits_of(second.code).waits_for != "unknown":
                return second.code  # It handed the work to a thread, and that is stuck.
        if first.code == codes.NETWORK_IO and self._talks_to_job(first):
            return codes.IPC_WAIT
        return None

    def _talks_to_job(self, wait: Wait) -> bool:
        """Whether a plain socket leads to a rank or launcher of the same job."""
        if wait.thread.resource is None or (wait.sign and not wait.in_plumbing):
            return False
        peers = (one for one in self._neighbours(wait.member) if one.pid in wait.thread.resource.pids)
        return any(one.role in ("rank", "launcher") for one in peers)

    def _data_workers(self, wait: Wait) -> list[Member]:
        """The rank's DataLoader workers, if it may be waiting for them."""
        rank = wait.member
        if rank.role != "rank" or not _may_await_a_batch(wait):
            return []
        workers = [one for one in self._neighbours(rank) if one.role == "dataloader-worker"]
        if ours := [worker for worker in workers if _works_for(worker, rank)]:
            return ours
        # Dumps seldom say whose worker a process is.
        return [worker for worker in workers if worker.rank is None and worker.parent is None]

    def _children(self, wait: Wait) -> list[Member]:
        resource = wait.thread.resource
        neighbours = self._neighbours(wait.member)
        if resource and (named := [one for one in neighbours if one.pid in resource.pids]):
            return named
        children = (one for one in neighbours if one.parent is not None and one.parent == wait.member.pid)
        return [child for child in children if child.role != "dataloader-worker"]

    def _neighbours(self, member: Member) -> list[Member]:
        return [one for one in self._by_host[member.host] if one is not member]

    @functools.cached_property
    def _by_host(self) -> dict[str | None, list[Member]]:
        members = defaultdict(list)
        for member in self._members:
            members[member.host].append(member)
        return members

    @functools.cached_property
    def _compiling_ranks(self) -> list[Member]:
        """Those that run a compiler, on any node: the cache folder is often shared."""
        waits = (wait_of(member) for member in self._members if member.role == "rank")
        return [one.member for one in waits if one.code == codes.COMPILE_WAIT and not one.awaits_a_builder]


def _may_await_a_batch(wait: Wait) -> bool:
    if wait.code == codes.DATALOADER_WAIT:
        return wait.mechanism is None or traits_of(wait.mechanism).waits_for == "signal"
    # Without a stack, a poll is all that shows of it.
    return wait.guessed and wait.mechanism == codes.IPC_WAIT and not wait.thread.frames


def _works_for(worker: Member, rank: Member) -> bool:
    if rank.rank is not None and worker.rank == rank.rank:
        return True
    return rank.pid is not None and worker.parent == rank.pid


def _awaited_threads(wait: Wait) -> list[Wait]:
    """The process's other threads, for a wait that only one of them could end."""
    exiting = wait.code == codes.SHUTDOWN_WAIT and wait.mechanism is None
    if wait.mechanism != codes.LOCK_WAIT and not exiting:
        return []
    threads = (one for one in wait.member.threads if one is not wait.thread and not is_helper(one))
    return _not_idle(wait_of(wait.member, thread) for thread in threads)


def _not_idle(waits: Iterable[Wait]) -> list[Wait]:
    """Leave out those that wait for work, unless they have just done some."""
    return [wait for wait in waits if not wait.idle or motion_of(wait) is Motion.WORKING]


def _unlikeliness(waiter: Wait, onward: LocalChain) -> tuple[object, ...]:
    """Sort key for those that a wait may be for: a stuck one is likelier than a sleeper in a loop."""
    wanted = waiter.thread.facts.get("worker_id")
    is_wanted = wanted is not None and onward.first.thread.facts.get("worker_id") == wanted
    return (
        onward.code != codes.STOPPED,
        onward.motion,
        traits_of(onward.code).waits_for == "unknown",
        not is_wanted,
    )
