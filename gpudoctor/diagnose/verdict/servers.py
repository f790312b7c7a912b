"""Tell a server that has no requests from one that is hung. Both wait, and nothing in either moves.

The difference is work outstanding. An engine in a step, an unanswered client, and ranks that are partway through
combining their results each show some.
"""

from gpudoctor.causes import wait_codes as codes
from gpudoctor.diagnose.verdict.phrases import who
from gpudoctor.diagnose.waits.blame import Blame
from gpudoctor.diagnose.waits.engines import (
    any_step_seen,
    asks_for_requests,
    engines_in_a_step,
    results_were_sent,
)
from gpudoctor.diagnose.waits.from_counters import SyncPoint
from gpudoctor.diagnose.waits.front_ends import (
    accepts_requests,
    awaits_a_message,
    is_parked,
    is_parked_for_good,
    longest_unanswered,
)
from gpudoctor.diagnose.waits.local_chain import LocalChain
from gpudoctor.diagnose.waits.motion import collective_progress
from gpudoctor.diagnose.waits.thread_wait import wait_of
from gpudoctor.diagnose.waits.work import work_in_window
from gpudoctor.frameworks.registry.stacks import bare_name, is_training
from gpudoctor.model.evidence import Evidence, Member
from gpudoctor.model.report import Link
from gpudoctor.model.wording import duration

# Idle ranks may wait for their leader in a broadcast, a barrier or a receive, but bring no data to one.
_COMBINING = ("all_reduce", "all_gather", "all_to_all", "reduce", "reduce_scatter", "gather")
_ONE_NUMBER = "1 elements"  # The shape of a flag, such as "there is work".
_LEADER = 0


def why_engine_is_idle(evidence: Evidence, blame: Blame) -> str | None:
    """Words for a known engine that only asks for requests. None for any other job."""
    if not _engine_only_polls(evidence, blame):
        return None
    pids = {(member.host, member.pid) for member in evidence.members}
    engines = filter(asks_for_requests, evidence.members)
    if any((engine.host, engine.parent) in pids for engine in engines):
        return "the server is idle: its engine waits for requests"
    return "the engine is idle, and has no front end here; if that has died, `gpudoctor reap` ends the engine"


def why_idle(evidence: Evidence, blame: Blame) -> str | None:
    """Words for any other job that looks like a server without requests."""
    if work_outstanding(evidence, blame):
        return None
    if _may_be_idle_server(evidence, blame):
        return "the job accepts connections and waits for work, as a server without requests would"
    chains = blame.local_chains.values()
    if chains and all(len(chain.waits) == 1 and chain.first.idle for chain in chains):
        return "every process is idle, as a server without requests would be"
    return None


def work_outstanding(evidence: Evidence, blame: Blame) -> str | None:
    """What shows that a server has taken on work which it has not finished."""
    if engines_in_a_step(evidence):
        return "the engine has work outstanding, and completed no step"
    if seconds := longest_unanswered(evidence.members):
        return f"a client has had no answer for {duration(seconds)}"
    if any(map(_is_partway_through_a_step, blame.sync_points)) and _is_server(evidence, blame):
        return "some ranks are partway through a step that the others have not begun"
    return None


def doubt_about_server(evidence: Evidence, blame: Blame) -> str | None:
    """Why a server that stands still, and is not plainly idle, may be healthy all the same."""
    if any(chain.behind_front_end for chain in blame.end_chains):
        return _doubt_behind_front_end(evidence)
    if not _only_a_client_waits(evidence, blame):
        return None
    if blame.cause == codes.ENGINE_STALLED or all(map(_may_be_at_rest, blame.end_chains)):
        return "a client has had no answer, and nothing works on its request: it is lost, or is meant to wait"
    return None


def blame_within_server(evidence: Evidence, blame: Blame) -> None:
    """Take the blame off ranks that only wait for work. With none left to blame, the engine has stalled."""
    if evidence.gone_ranks or not blame.coverage.motion_measured or not work_outstanding(evidence, blame):
        return
    if any(point.kind != "unknown" for point in blame.sync_points):
        if blame.culprit_chains and all(awaits_a_message(chain.first) for chain in blame.culprit_chains):
            blame.inferred.append(
                f"the step never reached {who(blame, blame.culprits)}, or ended there in an exception; see the log"
            )
        return
    stuck = [rank for rank, chain in blame.local_chains.items() if _shows_a_cause(chain)]
    if not stuck:
        blame.shape, blame.culprits, blame.cause = "together", [], codes.ENGINE_STALLED
        blame.sync_points, blame.inferred = [], []
    elif culprits := [rank for rank in blame.culprits if rank in stuck]:
        blame.culprits, blame.cause = culprits, blame.local_chains[culprits[0]].cause


def with_engine_first(links: list[Link], evidence: Evidence) -> list[Link]:
    """The chain, led by the engine that waits for the ranks, if it is a process of its own."""
    engine = next((member for member in engines_in_a_step(evidence) if member.role != "rank"), None)
    if engine is None or not links:
        return links
    for link in links:
        link.depth += 1
        link.waits_for = [position + 1 for position in link.waits_for]
    head = Link(
        pid=engine.pid, host=engine.host, who="the engine", doing="is in a step, and waits for its workers"
    )
    head.waits_for = [position + 1 for position, link in enumerate(links) if link.depth == 1]
    if frame := wait_of(engine).frame:
        head.file, head.line, head.function = frame.file, frame.line, bare_name(frame)
    return [head, *links]


def _engine_only_polls(evidence: Evidence, blame: Blame) -> bool:
    """Whether an engine asks for requests and gets none. SGLang's asks flat out, with a collective each time."""
    if not any(map(asks_for_requests, evidence.members)):
        return False
    if any_step_seen(evidence) or results_were_sent(evidence) or longest_unanswered(evidence.members):
        return False
    exchanging = collective_progress(evidence) is not None
    for chain in blame.local_chains.values():
        polls = asks_for_requests(chain.first.member) and (exchanging or bool(chain.motion))
        if not (chain.first.idle or polls):
            return False
    return True


def _may_be_idle_server(evidence: Evidence, blame: Blame) -> bool:
    """Whether the job accepts connections, and waits for nothing but what a request would bring."""
    chains = blame.culprit_chains
    if not chains or blame.shape != "ranks" or not _is_server(evidence, blame):
        return False
    if any(chain.behind_front_end or chain.has_task or _asks_a_deaf_server(chain) for chain in chains):
        return False
    # A hung training job may serve metrics, so ranks that wait in a collective need the stronger sign.
    if blame.victims:
        return all(awaits_a_message(chain.first) for chain in chains)
    ends = (wait for chain in chains for wait in (chain.first, chain.last) if not wait.member.outsider)
    return all(awaits_a_message(wait) or is_parked(wait) for wait in ends)


def _asks_a_deaf_server(chain: LocalChain) -> bool:
    """Whether it leads from a client to a server of its own job in which no thread waits for requests."""
    client, server = chain.first.member, chain.last.member
    if client.listens or not server.listens or not awaits_a_message(chain.first):
        return False
    return is_parked_for_good(chain.last) and not accepts_requests(server)


def _doubt_behind_front_end(evidence: Evidence) -> str | None:
    """Nothing ties a request to the thread or child that is stuck, so any other may be serving it."""
    if not longest_unanswered(evidence.members):
        return "nothing shows that a request is waiting for it"
    own = [member for member in evidence.members if not member.outsider]
    if work := next(work_in_window(evidence, own), None):
        return f"{work}, and may be serving the request"
    if any(wait_of(member, thread).spins for member in own for thread in member.threads if thread.frames):
        return "a thread waits for its GPU or its peers, and may be serving the request"
    return None


def _only_a_client_waits(evidence: Evidence, blame: Blame) -> bool:
    """Whether an unanswered client is the one sign of work. A long poll, or a one-way stream, looks the same."""
    if engines_in_a_step(evidence) or any(map(_is_partway_through_a_step, blame.sync_points)):
        return False
    return longest_unanswered(evidence.members) is not None


def _may_be_at_rest(chain: LocalChain) -> bool:
    """Whether it stands as it might with no request. A front end's main thread is often parked for good."""
    if chain.has_task:
        return False
    if is_parked_for_good(chain.first) and not accepts_requests(chain.first.member):
        return False
    return all(awaits_a_message(wait) or is_parked(wait) for wait in (chain.first, chain.last))


def _shows_a_cause(chain: LocalChain) -> bool:
    if chain.code is None or chain.first.unknown:
        return False
    return chain.has_task or not all(map(awaits_a_message, chain.waits))


def _is_partway_through_a_step(point: SyncPoint) -> bool:
    if point.op not in _COMBINING:
        return False
    if point.call and point.call.shape:
        return point.call.shape != _ONE_NUMBER
    return _LEADER not in point.awaited


def _is_server(evidence: Evidence, blame: Blame) -> bool:
    if any(map(_trains, evidence.members)):
        return False
    alone = len(blame.local_chains) == 1
    if alone and any(map(_has_own_port, evidence.members)):
        return True
    return any(accepts_requests(one, has_peers=one.role == "rank" and not alone) for one in evidence.members)


def _has_own_port(member: Member) -> bool:
    return member.role == "rank" and member.listens and not member.communicates


def _trains(member: Member) -> bool:
    return any(is_training(thread.frames) for thread in member.threads if member.role == "rank")
