"""Follow a wait on one node: from a rank to its worker, thread or child, and to a lock's holder."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct, structs

from gpudoctor.causes.waits_local import BUILD_LOCK
from gpudoctor.diagnose.waits.frames import is_helper
from gpudoctor.diagnose.waits.motion import Motion, motion_of, motion_of_bystander
from gpudoctor.diagnose.waits.thread_wait import Wait, wait_of
from gpudoctor.model.evidence import Evidence, Member

_LONGEST_CHAIN = 6
_WITH_PEERS = ("collective-wait", "gpu-sync-wait")


class LocalChain(Struct):
    waits: list[Wait]  # From the rank to where its wait ends on this node.
    motion: Motion
    holder: Member | None = None  # Another rank, which has what the last wait wants.

    @property
    def code(self) -> str | None:
        return self.waits[0].code

    @property
    def last(self) -> Wait:
        return self.waits[-1]

    @property
    def with_peers(self) -> bool:
        """It ends in a collective, or in a GPU sync that may hide one."""
        return self.last.mechanism in _WITH_PEERS and self.last.member is self.waits[0].member


class ChainFollower:
    def __init__(self, evidence: Evidence) -> None:
        self._members = evidence.members
        self._window = evidence.window
        self._by_host: dict[str | None, list[Member]] = defaultdict(list)
        self._builders: list[Member] | None = None

    def follow(self, member: Member) -> LocalChain:
        wait = wait_of(member)
        if wait.mechanism in _WITH_PEERS or wait.mechanism == "stopped":
            return LocalChain([wait], motion_of(wait, self._window))
        local_chain = self._follow(wait, {id(wait.thread)})
        local_chain.waits[0] = self._renamed(local_chain)
        return local_chain

    def _follow(self, wait: Wait, visited: set[int], depth: int = 1, bystander: bool = False) -> LocalChain:
        own = motion_of_bystander(wait) if bystander else motion_of(wait, self._window)
        others, responsible = self._awaited(wait) if depth < _LONGEST_CHAIN else ([], False)
        onward = []
        for other in others:
            if other.member.role == "rank" and other.member is not wait.member:
                return LocalChain([wait], own, other.member)
            if id(other.thread) not in visited:
                visited.add(id(other.thread))
                aside = bystander or other.member.outsider or other.member is wait.member
                onward.append(self._follow(other, visited, depth + 1, aside))
        if not onward:
            return LocalChain([wait], own)
        motion = max(own, *(local_chain.motion for local_chain in onward)) if responsible else own
        likeliest = min(onward, key=lambda local_chain: _unlikeliness(wait, local_chain))
        return LocalChain([wait, *likeliest.waits], motion, likeliest.holder)

    def _awaited(self, wait: Wait) -> tuple[list[Wait], bool]:
        """Whom it waits for, and whether their work would be its progress."""
        resource = wait.thread.resource
        if wait.mechanism == "stopped" or wait.idle:
            return [], False
        if wait.mechanism in ("ipc-wait", "lock-wait", None) and (workers := self._workers(wait)):
            return _with_work(map(wait_of, workers)), True
        if wait.sign is BUILD_LOCK and not (resource and resource.pids):
            return [wait_of(builder) for builder in self._compiling_ranks()[:1]], True
        if wait.mechanism == "child-wait":
            return _with_work(map(wait_of, self._children(wait))), True
        if resource and resource.pids:
            holders = [one for one in self._neighbours(wait.member) if one.pid in resource.pids]
            reader = wait.mechanism in ("stdout-blocked", "network-io")
            return [wait_of(one) for one in holders if not (reader and one.role == "rank")], not reader
        if wait.mechanism == "lock-wait" or (wait.code == "shutdown-wait" and wait.mechanism is None):
            threads = (one for one in wait.member.threads if one is not wait.thread and not is_helper(one))
            if found := _with_work(wait_of(wait.member, thread) for thread in threads):
                return found, True
        if wait.sign and wait.mechanism in ("lock-wait", "ipc-wait"):
            return _with_work(wait_of(child) for child in self._children(wait) if child.threads), True
        return [], False

    def _renamed(self, local_chain: LocalChain) -> Wait:
        """The first wait, under the code that the rest of the local chain shows to be the true one."""
        first, second = local_chain.waits[0], local_chain.waits[1:2]
        code = first.code
        if first.sign is BUILD_LOCK and not (second or local_chain.holder):
            code = "file-lock"
        elif second and second[0].member.role == "dataloader-worker":
            code = "stopped" if second[0].code == "stopped" else "dataloader-wait"
            return structs.replace(first, code=code, doing="waits for its DataLoader")
        elif code == "lock-wait" and second and first.sign and first.sign.generic:
            if second[0].member is not first.member:
                code = "child-wait"
            elif second[0].code not in (None, "sleep", "busy-loop"):
                code = second[0].code  # It handed the work to a thread, and that is stuck.
        elif (
            code == "network-io" and (first.sign is None or first.sign.generic) and self._talks_to_job(first)
        ):
            code = "ipc-wait"
        if code == first.code:
            return first
        return structs.replace(first, code=code, doing=first.sign.doing if first.sign else None)

    def _talks_to_job(self, wait: Wait) -> bool:
        pids = wait.thread.resource.pids if wait.thread.resource else []
        return any(
            one.pid in pids and one.role in ("rank", "launcher") for one in self._neighbours(wait.member)
        )

    def _neighbours(self, member: Member) -> list[Member]:
        if not self._by_host:
            for one in self._members:
                self._by_host[one.host].append(one)
        return [one for one in self._by_host[member.host] if one is not member]

    def _workers(self, wait: Wait) -> list[Member]:
        rank = wait.member
        unseen_poll = wait.guessed and wait.mechanism == "ipc-wait" and not wait.thread.frames
        if rank.role != "rank" or not (wait.code == "dataloader-wait" or unseen_poll):
            return []
        workers = [one for one in self._neighbours(rank) if one.role == "dataloader-worker"]
        ours = [
            worker
            for worker in workers
            if (rank.rank is not None and worker.rank == rank.rank)
            or (rank.pid and worker.parent == rank.pid)
        ]
        # Dumps seldom say whose worker a process is.
        return ours or [worker for worker in workers if worker.rank is None and worker.parent is None]

    def _children(self, wait: Wait) -> list[Member]:
        resource = wait.thread.resource
        neighbours = self._neighbours(wait.member)
        if resource and (named := [one for one in neighbours if one.pid in resource.pids]):
            return named
        children = (one for one in neighbours if one.parent is not None and one.parent == wait.member.pid)
        return [child for child in children if child.role != "dataloader-worker"]

    def _compiling_ranks(self) -> list[Member]:
        """The builder can be on another node, since the cache folder is often shared."""
        if self._builders is None:
            waits = (wait_of(member) for member in self._members if member.role == "rank")
            self._builders = [
                one.member for one in waits if one.code == "compile-wait" and one.sign is not BUILD_LOCK
            ]
        return self._builders


def _with_work(waits: Iterable[Wait]) -> list[Wait]:
    """Leave out those that wait for work, unless they have just done some."""
    return [wait for wait in waits if not wait.idle or motion_of(wait, None) is Motion.WORKING]


def _unlikeliness(waiter: Wait, local_chain: LocalChain) -> tuple[object, ...]:
    """Of several that a wait may be for, a stuck one is likelier than a sleeper in a loop."""
    first = local_chain.waits[0]
    wanted = waiter.thread.facts.get("worker_id")
    return (
        first.code != "stopped",
        local_chain.motion,
        first.code in (None, "sleep"),
        wanted is None or first.thread.facts.get("worker_id") != wanted,
    )
