"""Where a job's waits leave our sight: at unseen ranks, other nodes, the GPU, and clients that are yet to come."""

from functools import cached_property

from gpudoctor.causes import wait_codes as codes
from gpudoctor.diagnose.ranks.blame import Blame
from gpudoctor.diagnose.verdict.standstill import LONGEST_QUEUE_SECONDS, overdue_seconds, queue_left
from gpudoctor.diagnose.waits.local_chain import LocalChain
from gpudoctor.diagnose.waits.motion import collective_progress, gpu_traffic, passed_on_results
from gpudoctor.diagnose.waits.servers import (
    accepts_requests,
    awaits_a_message,
    is_at_rest,
    main_thread_was,
    takes_no_messages,
)
from gpudoctor.diagnose.waits.thread_wait import Wait
from gpudoctor.model.evidence import Member


class Outside:
    """Each method returns a reason in words, or None if the waits do not lead there."""

    def __init__(self, blame: Blame) -> None:
        self._blame, self._graph, self._evidence = blame, blame.graph, blame.graph.evidence
        self._traffic = gpu_traffic(self._evidence)

    def unseen_ranks(self) -> str | None:
        blame, evidence = self._blame, self._evidence
        if not blame.local_chains:
            return evidence.gaps[0].why if evidence.gaps else "no process of the job could be watched"
        unseen, culprits = set(blame.rank_table.unseen()), set(blame.culprits)
        if blame.shape == "unseen" or culprits.difference(blame.local_chains, evidence.gone_ranks):
            return "the wait ends at a rank that could not be seen, which may be at work"
        awaited = {rank for point in blame.sync_points for rank in point.awaited}
        if culprits and awaited & unseen and not awaited & culprits:
            return "the wait passes through a rank that could not be seen, which may be at work"
        if unseen and any(chain.last.shows("build-lock") for chain in blame.local_chains.values()):
            return "a rank that could not be seen may hold the build lock"
        return None

    def beyond(self, chain: LocalChain, wait: Wait) -> str | None:
        """`wait` is one of those that the rank of `chain` can reach on its node."""
        if wait not in chain.waits:
            return self._gpu(wait) if wait.thread.frames else None
        return self._remote_call(chain, wait) or self._unknown_peer(wait) or self._gpu(wait)

    def future_clients(self) -> str | None:
        blame, requests = self._blame, self._blame.requests
        if requests.step or not (chains := blame.end_chains):
            return None
        at_rest = all(map(self._may_await_clients, chains))
        if requests.unanswered_seconds:
            if at_rest or blame.cause == codes.ENGINE_STALLED:
                return (
                    "a client has had no answer, and nothing works on it: it was dropped, or is a long poll"
                )
        elif any(chain.behind_front_end for chain in chains):
            return "nothing shows that a request is waiting for the process that is stuck"
        elif at_rest and requests.is_server and blame.shape == "ranks":
            return "the server waits for work: it has no requests, or has lost one"
        elif all(chain.is_idle for chain in blame.local_chains.values()):
            return "every process is idle, as a server without requests would be"
        return None

    def _may_await_clients(self, chain: LocalChain) -> bool:
        """Whether the rank stands as it might in a healthy server that has nothing to do."""
        first, last = chain.first, chain.last
        if chain.has_task or chain.behind_front_end:
            return False
        asks_own_server = last.member.listens and awaits_a_message(first) and not first.member.listens
        if asks_own_server or self._blame.requests.unanswered_seconds:
            asked = last if asks_own_server else first
            if takes_no_messages(asked) and not accepts_requests(self._graph, asked.member):
                return False
        if self._blame.victims:  # A hung training job may serve metrics, so this takes the stronger sign.
            return awaits_a_message(first)
        return is_at_rest(first) and (last.member.outsider or is_at_rest(last))

    def _remote_call(self, chain: LocalChain, wait: Wait) -> str | None:
        """A wait for an actor's call does not say where that runs, or whether it has begun."""
        if not wait.shows("remote-call"):
            return None
        services = [member for member in self._graph.own if member.role == "launcher" and member.listens]
        if not services or any(service.has_remote_peer for service in services):
            return "the call that it waits for may be at work on another node of the cluster"
        if wait is not chain.last or chain.call_cycle:
            return None
        # A call that is suspended in an actor's event loop shows on no stack.
        actors = (member for member in self._graph.own if self._graph.wait(member).is_worker)
        files = (frame.file for actor in actors for thread in actor.threads for frame in thread.frames)
        has_event_loop = any(file.endswith("asyncio/base_events.py") or "uvloop" in file for file in files)
        if has_event_loop or not chain.calls_wait_for_each_other:
            return "no thread is running the call that it waits for, which may be queued, or be a coroutine"
        return None

    def _unknown_peer(self, wait: Wait) -> str | None:
        """What we took for a whole job may be a part of one, under a framework that we do not know."""
        member, evidence, alone = wait.member, self._evidence, len(self._blame.local_chains) == 1
        if wait.in_a_collective and alone and evidence.job_key is None and evidence.world_size == 1:
            return "the process waits in a collective, but nothing says which processes are its peers"
        peers_are_known = not alone and (member.communicates or self._blame.culprits or evidence.tracks)
        if wait.unknown and wait.phase is None and member.listens and not peers_are_known:
            return (
                "the job waits in C code and has a port open, so it may wait for a peer that we do not know"
            )
        return None

    def _gpu(self, wait: Wait) -> str | None:
        """A CPU that is ahead of its GPU blocks in any call, and a long kernel looks like an endless one."""
        # CUDA spins unless it is told to yield. Then it naps, which a wait for a lock does not.
        naps_in_c = wait.unknown and wait.has_timer and wait.member.uses_gpu
        if not (wait.spins_on_gpu or (naps_in_c and wait.member.host not in self._hosts_with_idle_gpus)):
            return None
        if self._blame.shape == "ring" and (self._evidence.tracks or not self._traffic):
            return None
        if wait.guessed and wait.spins and self._blame.culprits:
            return "it runs in C code, which may be computing rather than waiting for the GPU"
        if self._traffic:
            return "a GPU of the job is reading and writing its memory, so a kernel may be at work"
        if self._traffic is None and wait.mechanism == codes.GPU_SYNC_WAIT:
            return "NVML did not say whether a kernel is at work"
        # Only a collective, or the job's own rhythm of steps, says when the GPU should have finished.
        in_a_call = self._graph.has_open_call or wait.operation
        if (in_a_call and self._call_is_overdue) or self._step_is_overdue:
            return None
        return "the GPU may still be running the kernels that were queued for it"

    @cached_property
    def _call_is_overdue(self) -> bool:
        return not queue_left(self._evidence)

    @cached_property
    def _step_is_overdue(self) -> bool:
        return overdue_seconds(self._evidence) >= LONGEST_QUEUE_SECONDS

    @cached_property
    def _hosts_with_idle_gpus(self) -> set[str]:
        measured = (node for node in self._evidence.nodes if node.gpu_samples)
        return {node.host for node in measured if all(one.utilisation == 0 for one in node.gpu_samples)}


def idle_engine(blame: Blame) -> str | None:
    """A known engine asks for requests and gets none. SGLang's asks flat out, with a collective each time."""
    own = blame.graph.own
    engines = list(filter(_only_asks_for_requests, own))
    if not engines or blame.requests.unanswered_seconds:
        return None
    if any(any(main_thread_was(member, "engine-step")) for member in own):
        return None
    if any(passed_on_results(thread) for member in own for thread in member.threads):
        return None
    exchanging = collective_progress(blame.graph.evidence) is not None
    for chain in blame.local_chains.values():
        polls = _only_asks_for_requests(chain.first.member) and (exchanging or chain.moves)
        if not (chain.is_idle or polls):
            return None
    pids = {(member.host, member.pid) for member in own}
    if any((engine.host, engine.parent) in pids for engine in engines):
        return "the server is idle: its engine waits for requests"
    return "the engine is idle, and has no front end here; if that has died, `gpudoctor reap` ends the engine"


def _only_asks_for_requests(member: Member) -> bool:
    return any(main_thread_was(member, "intake")) and not any(main_thread_was(member, "engine-step"))
