"""The verdict on a live job.

A job is `progressing` if a counter of progress rose, and was still rising at the end. It is `unclear` if its
waits reach something that could end them: a thread that works, or something that we could not see. Otherwise it
is `hung`.
"""

from collections.abc import Iterator
from typing import NamedTuple

from gpudoctor.causes import wait_codes as codes
from gpudoctor.diagnose.explanation.phrases import at_work, program_of, who, work_of
from gpudoctor.diagnose.ranks.blame import Blame, find_blame
from gpudoctor.diagnose.verdict.outside import Outside, idle_engine
from gpudoctor.diagnose.verdict.standstill import overdue_seconds, pause_left, queue_left, stopped_during_look
from gpudoctor.diagnose.verdict.without_ranks import is_starting
from gpudoctor.diagnose.waits.activity import Motion, activity_of
from gpudoctor.diagnose.waits.bystanders import step_of_the_job
from gpudoctor.diagnose.waits.collective_rates import ranks_in_a_call, usual_pause
from gpudoctor.diagnose.waits.frames import is_helper
from gpudoctor.diagnose.waits.local_chain import LocalChain
from gpudoctor.diagnose.waits.motion import (
    collective_progress,
    goes_round,
    is_in_one_long_call,
    is_stepping,
    passed_on_results,
    ran_backward,
)
from gpudoctor.diagnose.waits.servers import stalled_replicas
from gpudoctor.diagnose.waits.thread_graph import Reached
from gpudoctor.model.evidence import Evidence
from gpudoctor.model.failures import Failures
from gpudoctor.model.report import JobState, Verdict
from gpudoctor.model.stacks import Thread
from gpudoctor.model.wording import Phrase, duration

_WORTH_WAITING = 10.0
_SECONDS_AFTER_WAKING = 0.5


class ReasonedVerdict(NamedTuple):
    verdict: Verdict
    reason: str
    innocent: bool = False  # The job looks busy or idle, so nobody is a suspect.
    state: JobState | None = None


def judge_live(evidence: Evidence, blame: Blame) -> ReasonedVerdict:
    window = duration(evidence.window or 0)
    if idle := idle_engine(blame):  # Its collectives advance, but only to agree that there is no work.
        return ReasonedVerdict("unclear", idle, innocent=True, state="idle")
    if progress := _progress(evidence, blame):
        if silence := stopped_during_look(evidence):
            return _unclear(f"{progress} at first, but not in the last {duration(silence)}")
        watched = f"{progress} (watched for {window})"
        return _partly_stalled(blame, window) or ReasonedVerdict("progressing", watched)
    if ways_out := list(_ways_out(evidence, blame)):
        # Any one of them decides the verdict. The order only picks the one that says most.
        return min(ways_out, key=lambda way: (not way.innocent, way.state == "idle"))
    return _standstill(evidence, blame, window)


def _partly_stalled(blame: Blame, window: str) -> ReasonedVerdict | None:
    """The verdict on a server that makes progress, if one of its replicas makes none."""
    stalled = stalled_replicas(blame.graph, blame.graph.engines)
    if blame.requests.is_server:
        blocked = (chain for chain in blame.local_chains.values() if chain.behind_front_end)
        ends = (chain.last for chain in blocked if chain.last.member is not chain.first.member)
        stalled += (end.member for end in ends if end.motion is Motion.STILL)
    if not stalled:
        return None
    replica = f"{program_of(stalled[0])} (pid {stalled[0].pid})"
    ranks = {member.rank for member in stalled}
    return _unclear(
        f"{replica} finished no work in {window}, while the rest of the server did",
        innocent=not (blame.culprits and ranks.issuperset(blame.culprits)),
    )


def _standstill(evidence: Evidence, blame: Blame, window: str) -> ReasonedVerdict:
    moved = "did more than wake briefly" if ends_in_a_loop(blame) else "moved"
    reason = f"nothing that the job waits for {moved} in {window}"
    if work := blame.requests.outstanding:
        reason = f"{work}; {reason}"
    elif len(blame.local_chains) > 1 or evidence.tracks:
        reason = f"no collective completed and {reason}"
    return ReasonedVerdict("hung", reason)


def ends_in_a_loop(blame: Blame) -> bool:
    """Whether a thread that the job waits for woke and waited again. That may be a poll, or slow work."""
    return any(goes_round(wait) for chain in blame.end_chains for wait in chain.waits)


def seconds_worth_waiting(evidence: Evidence) -> float:
    """Return how much longer to look, where the job is due to move soon if it is only slow."""
    if collective_progress(evidence):
        return 0.0
    due = [pause_left(evidence)]
    ranks = [member for member in evidence.members if member.role == "rank"]
    if all(rank.uses_gpu for rank in ranks) and len(ranks_in_a_call(evidence.tracks)) == len(ranks) > 0:
        due.append(queue_left(evidence))
    threads = (thread for member in evidence.members for thread in member.threads)
    # Finding a large job's culprits takes seconds, so only do it if some thread is about to wake.
    if any(0 < _sleep_left(thread) <= _WORTH_WAITING for thread in threads):
        due += (_sleep_left(chain.last.thread) for chain in find_blame(evidence, Failures()).culprit_chains)
    return max((seconds for seconds in due if seconds <= _WORTH_WAITING), default=0.0)


def _sleep_left(thread: Thread) -> float:
    call = thread.syscall
    if call is None or not call.seconds_left:
        return 0.0
    # A sleeper that has woken during the window has already shown what waking gets it.
    activity = activity_of(thread.counters)
    if activity is None or activity.slices:
        return 0.0
    return call.seconds_left + _SECONDS_AFTER_WAKING


def _progress(evidence: Evidence, blame: Blame) -> str | None:
    """Return the counter of progress that rose, in words."""
    if collectives := collective_progress(evidence):
        return collectives
    threads = (thread for member in blame.graph.own for thread in member.threads if thread.frames)
    if any(passed_on_results(thread) and not is_helper(thread) for thread in threads):
        return "the engine completed steps"
    if any(chain.with_peers and chain.advances for chain in blame.local_chains.values()):
        return "the ranks ran training steps"
    chains, ranks = blame.culprit_chains, who(blame, blame.culprits)
    if chains and len(chains) == len(blame.culprits) and not is_starting(evidence):
        if all(chain.advances for chain in chains) and not ran_backward(chains[0].first.member):
            doing = at_work(chains[0]) or Phrase("{is} reading or writing data")
            return f"{ranks} {doing.of(len(chains))}"
        nobody_waits = not (blame.victims or blame.rank_table.unseen())
        if all(chain.advances or (nobody_waits and is_stepping(chain.first.thread)) for chain in chains):
            return f"{ranks} ran training steps"
    if not blame.victims and blame.shape != "ring" and step_of_the_job(blame.graph):
        return "the job printed a new step"
    return None


def _ways_out(evidence: Evidence, blame: Blame) -> Iterator[ReasonedVerdict]:
    """Yield each thing that the job's waits reach, and that could end them."""
    outside = Outside(blame)
    if is_starting(evidence) and any(chain.moves for chain in blame.end_chains):
        reason = "the job is starting: its launcher is at work, and has started no rank yet"
        yield ReasonedVerdict("unclear", reason, innocent=True, state="starting")
    if blame.shape != "ring" and (line := step_of_the_job(blame.graph)):
        # With ranks waiting, a step is no proof of progress: another program may share the log.
        yield _unclear(f"the job printed {line.text!r}, so this may be only slow", innocent=True)
    if clients := outside.future_clients():
        is_idle = not (blame.requests.outstanding or any(one.behind_front_end for one in blame.end_chains))
        yield ReasonedVerdict("unclear", clients, innocent=is_idle, state="idle" if is_idle else None)

    reach = [(chain, list(blame.graph.reach(chain.first))) for chain in blame.end_chains]
    liveliest = [(chain, max(threads, key=lambda one: one.motion)) for chain, threads in reach]
    if moving := [(chain, found) for chain, found in liveliest if _counts(blame, chain, found)]:
        # Work clears the job only if every rank that is waited for has some.
        is_due = bool(overdue_seconds(evidence))
        cleared = sum(_is_ordinary_work(blame, chain, found, is_due) for chain, found in moving)
        innocent = cleared == len(blame.culprits or blame.local_chains)
        yield _unclear(_describe(blame, *moving[0], innocent), innocent)

    # A rank that sequence numbers show to be waiting may twitch. Any other that moves may be only late.
    held = {rank for point in blame.sync_points if not point.by_elimination for rank in point.waiters}
    if late := [rank for rank, chain in blame.local_chains.items() if chain.moves and rank not in held]:
        # If those that seem to wait have moved as well, nobody is kept waiting.
        all_moved = bool(blame.victims) and len(late) == len(blame.local_chains)
        yield _unclear(_still_running(blame, late), innocent=all_moved)
    unseen = (outside.beyond(chain, one.wait) for chain, threads in reach for one in threads)
    if reason_unseen := outside.unseen_ranks() or next(filter(None, unseen), None):
        yield _unclear(reason_unseen)
    if pause_left(evidence) and blame.cause != codes.STOPPED:
        pause = duration(usual_pause(evidence.tracks))
        yield _unclear(f"this job often pauses for {pause} between collectives")


def _counts(blame: Blame, chain: LocalChain, found: Reached) -> bool:
    """Whether `found` may be at work. Where every rank waits in a collective, their twitching is not."""
    if found.motion is Motion.STIRRING:
        return bool(blame.culprits) or not chain.with_peers
    return found.motion is not Motion.STILL


def _is_ordinary_work(blame: Blame, chain: LocalChain, found: Reached, step_is_due: bool) -> bool:
    """Whether the thread that moves leaves no suspect. An endless loop computes too, so it takes more than CPU."""
    if chain.moves and at_work(chain):
        return True
    if found.motion is not Motion.WORKING and not (found.wait.is_worker and chain.moves):
        return False
    if found.wait is chain.first:
        is_awaited = bool(blame.victims) or step_is_due
        return is_stepping(found.wait.thread) or not (is_awaited or is_in_one_long_call(found.wait))
    if found.wait.is_worker and is_in_one_long_call(found.wait):
        return False
    return not (found.by_guess and blame.victims)


def _describe(blame: Blame, chain: LocalChain, found: Reached, innocent: bool) -> str:
    ranks = blame.culprits or [*blame.local_chains]
    if found.motion is Motion.UNMEASURED:
        return "what the job waits for could not be measured, and may be at work"
    if found.wait is not chain.first and not (chain.moves and at_work(chain)):
        waits = Phrase("wait{s}").of(len(ranks))
        return f"{work_of(found.wait)}, and may be what {who(blame, ranks)} {waits} for"
    if not innocent:
        return _still_running(blame, ranks)
    doing = at_work(chain) or Phrase("{is} computing")
    return f"{who(blame, ranks)} {doing.of(len(ranks))}{', and the others wait' if blame.victims else ''}"


def _still_running(blame: Blame, ranks: list[int]) -> str:
    return f"{who(blame, ranks)} {Phrase('{is} still running').of(len(ranks))}, so this may be only slow"


def _unclear(reason: str, innocent: bool = False) -> ReasonedVerdict:
    return ReasonedVerdict("unclear", reason, innocent)
