"""Hung, progressing or unclear: what a window of watching a live job can and cannot show."""

from typing import NamedTuple

from gpudoctor.causes.waits_local import BUILD_LOCK
from gpudoctor.diagnose.verdict.phrases import agree, who
from gpudoctor.diagnose.verdict.servers import may_be_idle_server
from gpudoctor.diagnose.waits.blame import Blame
from gpudoctor.diagnose.waits.local_chain import LocalChain
from gpudoctor.diagnose.waits.motion import Motion, collective_progress, is_stepping
from gpudoctor.diagnose.waits.thread_wait import Wait
from gpudoctor.diagnose.waits.work import Work, step_printed, work_in_window
from gpudoctor.model.evidence import Evidence
from gpudoctor.model.report import Verdict
from gpudoctor.model.wording import duration

_PAUSE_MARGIN = 1.5
_WORTH_WAITING = 10.0
_VAGUE_WAITS = (None, "sleep", "lock-wait", "ipc-wait", "child-wait")


class ReasonedVerdict(NamedTuple):
    verdict: Verdict
    reason: str


def judge_live(evidence: Evidence, blame: Blame) -> ReasonedVerdict:
    window = duration(evidence.window or 0)
    if progress := collective_progress(evidence) or _work_without_collectives(blame):
        return ReasonedVerdict("progressing", f"{progress} in {window}")
    if (line := step_printed(evidence.output)) and blame.shape != "ring":
        if blame.victims:
            return ReasonedVerdict("unclear", f"the job printed {line.text!r}, so this may be only slow")
        return ReasonedVerdict("progressing", f"the job printed a new step in {window}")
    if doubt := _doubt(evidence, blame):
        return ReasonedVerdict("unclear", doubt)
    quiet = "no collective completed and " if len(blame.local_chains) > 1 or evidence.tracks else ""
    return ReasonedVerdict("hung", f"{quiet}nothing that the job waits for moved in {window}")


def stalled_seconds(evidence: Evidence) -> float | None:
    """The job has stood still at least this long: since we began to watch, or its last collective."""
    ages = [call.age for track in evidence.tracks for call in track.calls[-1:] if call.age is not None]
    if evidence.window is None:
        waits = (call.age for track in evidence.tracks for call in track.calls if not call.done)
        return max((age for age in waits if age), default=None)
    return max(evidence.window + evidence.stalled_before, min(ages, default=0.0))


def seconds_worth_waiting(evidence: Evidence, blame: Blame) -> float:
    """How much longer to look, where the job is due to move soon if it is only slow."""
    if collective_progress(evidence):
        return 0.0
    due = [_pause_left(evidence)]
    for rank_id in blame.culprits:
        last = blame.local_chains[rank_id].last if rank_id in blame.local_chains else None
        call = last.thread.syscall if last else None
        # A sleeper that has woken during the window has already shown what waking gets it.
        if last and call and call.seconds_left and last.thread.activity and not last.thread.activity.slices:
            due.append(call.seconds_left + 0.5)
    return max((seconds for seconds in due if seconds <= _WORTH_WAITING), default=0.0)


def _usual_pause(evidence: Evidence) -> float:
    return max((track.usual_pause or 0.0 for track in evidence.tracks), default=0.0)


def _pause_left(evidence: Evidence) -> float:
    return max(0.0, _PAUSE_MARGIN * _usual_pause(evidence) - (stalled_seconds(evidence) or 0.0))


def _work_without_collectives(blame: Blame) -> str | None:
    local_chains = blame.local_chains
    if any(
        local_chain.with_peers and local_chain.motion is Motion.WORKING
        for local_chain in local_chains.values()
    ):
        return "the ranks ran training steps"
    ends = [local_chains[rank_id] for rank_id in blame.culprits if rank_id in local_chains]
    if ends and len(ends) == len(blame.culprits):
        if all(local_chain.motion is Motion.WORKING for local_chain in ends):
            return f"{who(blame, blame.culprits)} moved data"
        if not blame.victims and all(
            local_chain.motion and is_stepping(local_chain.waits[0]) for local_chain in ends
        ):
            return f"{who(blame, blame.culprits)} ran training steps"
    return None


def _doubt(evidence: Evidence, blame: Blame) -> str | None:
    local_chains = blame.local_chains
    if not any(
        local_chain.last.thread.activity or local_chain.code == "stopped"
        for local_chain in local_chains.values()
    ):
        return (
            evidence.gaps[0].why
            if evidence.gaps and not local_chains
            else "no process of the job could be watched"
        )
    # A rank that provably waits for another may twitch; that is not work.
    held = {
        rank_id
        for sync_point in blame.sync_points
        if not sync_point.by_elimination
        for rank_id in sync_point.waiters
    }
    if moving := [
        rank_id for rank_id, local_chain in local_chains.items() if local_chain.motion and rank_id not in held
    ]:
        return f"{who(blame, moving)} {agree('is', len(moving) > 1)} still running, so this may be only slow"
    ends = [local_chains[rank_id] for rank_id in blame.culprits or local_chains if rank_id in local_chains]
    if any(
        local_chain.last.thread.activity is None and local_chain.code != "stopped" for local_chain in ends
    ):
        return "what the job waits for could not be measured, and may be at work"
    if work := _work_that_may_be_awaited(evidence, ends):
        return f"{work}, and may be what the job waits for"
    if may_be_idle_server(evidence, blame):
        return "the job accepts connections and waits for work, as a server without requests would"
    if all(
        local_chain.last.idle and local_chain.last is local_chain.waits[0]
        for local_chain in local_chains.values()
    ):
        return "every process is idle, as a server without requests would be"
    if blame.shape == "unseen" or any(
        one not in local_chains and one not in evidence.gone_ranks for one in blame.culprits
    ):
        return "the wait ends at a rank that could not be seen, which may be at work"
    if blame.rank_table.unseen() and any(
        local_chain.last.sign is BUILD_LOCK for local_chain in local_chains.values()
    ):
        return "a rank that could not be seen may hold the build lock"
    if _pause_left(evidence):
        return f"this job often pauses for {duration(_usual_pause(evidence))} between collectives"
    return _doubt_about_gpu(evidence, blame)


def _work_that_may_be_awaited(evidence: Evidence, ends: list[LocalChain]) -> Work | None:
    """Work near a wait that does not say what it is for, such as a sleep in a loop that polls a thread."""
    vague = [
        local_chain for local_chain in ends if _is_vague(local_chain.waits[0]) or _is_vague(local_chain.last)
    ]
    awaited = {id(wait.member) for local_chain in vague for wait in local_chain.waits}
    ranks = {
        (local_chain.waits[0].member.host, rank)
        for local_chain in vague
        for rank in (local_chain.waits[0].member.rank, None)
    }
    near = [
        member
        for member in evidence.members
        if id(member) in awaited or ((member.host, member.rank) in ranks and not member.outsider)
    ]
    return next(work_in_window(evidence, near), None)


def _is_vague(wait: Wait) -> bool:
    if wait.code == "stdin-wait":
        return wait.thread.resource is not None and wait.thread.resource.kind == "pipe"
    return wait.code in _VAGUE_WAITS


def _doubt_about_gpu(evidence: Evidence, blame: Blame) -> str | None:
    """From the host, a long kernel and an endless one look the same."""
    ends = [
        blame.local_chains[rank_id].last
        for rank_id in blame.culprits or blame.local_chains
        if rank_id in blame.local_chains
    ]
    on_gpu = [wait for wait in ends if wait.mechanism == "gpu-sync-wait"]
    if not on_gpu or blame.shape == "ring":
        return None
    if blame.culprits and any(wait.guessed for wait in on_gpu):
        return "it runs in C code, which may be computing rather than waiting for the GPU"
    traffic = [node.gpu_memory_busy for node in evidence.nodes if node.answered]
    if any(traffic):
        return "a GPU of the job is reading and writing its memory, so a kernel may be at work"
    return None if False in traffic else "NVML did not say whether a kernel is at work"
