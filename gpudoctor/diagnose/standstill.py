"""Hung, progressing or unclear: what a window of watching a live job can and cannot show."""

from typing import NamedTuple

from gpudoctor.causes.waits_local import BUILD_LOCK
from gpudoctor.diagnose.blame import Blame
from gpudoctor.diagnose.motion import Motion, collective_progress, is_stepping
from gpudoctor.diagnose.phrases import agree, who
from gpudoctor.diagnose.servers import may_be_idle_server
from gpudoctor.diagnose.trails import Trail
from gpudoctor.diagnose.waits import Wait
from gpudoctor.diagnose.work import Work, step_printed, work_in_window
from gpudoctor.model.evidence import Evidence
from gpudoctor.model.report import Verdict
from gpudoctor.model.wording import duration

_PAUSE_MARGIN = 1.5
_WORTH_WAITING = 10.0
_VAGUE_WAITS = (None, "sleep", "lock-wait", "ipc-wait", "child-wait")


class Standstill(NamedTuple):
    verdict: Verdict
    reason: str


def judge_standstill(evidence: Evidence, blame: Blame) -> Standstill:
    window = duration(evidence.window or 0)
    if progress := collective_progress(evidence) or _work_without_collectives(blame):
        return Standstill("progressing", f"{progress} in {window}")
    if (line := step_printed(evidence.output)) and blame.shape != "ring":
        if blame.victims:
            return Standstill("unclear", f"the job printed {line.text!r}, so this may be only slow")
        return Standstill("progressing", f"the job printed a new step in {window}")
    if doubt := _doubt(evidence, blame):
        return Standstill("unclear", doubt)
    quiet = "no collective completed and " if len(blame.trails) > 1 or evidence.tracks else ""
    return Standstill("hung", f"{quiet}nothing that the job waits for moved in {window}")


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
    for actor in blame.culprits:
        last = blame.trails[actor].last if actor in blame.trails else None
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
    trails = blame.trails
    if any(trail.with_peers and trail.motion is Motion.WORKING for trail in trails.values()):
        return "the ranks ran training steps"
    ends = [trails[actor] for actor in blame.culprits if actor in trails]
    if ends and len(ends) == len(blame.culprits):
        if all(trail.motion is Motion.WORKING for trail in ends):
            return f"{who(blame, blame.culprits)} moved data"
        if not blame.victims and all(trail.motion and is_stepping(trail.waits[0]) for trail in ends):
            return f"{who(blame, blame.culprits)} ran training steps"
    return None


def _doubt(evidence: Evidence, blame: Blame) -> str | None:
    trails = blame.trails
    if not any(trail.last.thread.activity or trail.code == "stopped" for trail in trails.values()):
        return (
            evidence.gaps[0].why if evidence.gaps and not trails else "no process of the job could be watched"
        )
    # A rank that provably waits for another may twitch; that is not work.
    held = {actor for meeting in blame.meetings if not meeting.by_elimination for actor in meeting.waiters}
    if moving := [actor for actor, trail in trails.items() if trail.motion and actor not in held]:
        return f"{who(blame, moving)} {agree('is', len(moving) > 1)} still running, so this may be only slow"
    ends = [trails[actor] for actor in blame.culprits or trails if actor in trails]
    if any(trail.last.thread.activity is None and trail.code != "stopped" for trail in ends):
        return "what the job waits for could not be measured, and may be at work"
    if work := _work_that_may_be_awaited(evidence, ends):
        return f"{work}, and may be what the job waits for"
    if may_be_idle_server(evidence, blame):
        return "the job accepts connections and waits for work, as a server without requests would"
    if all(trail.last.idle and trail.last is trail.waits[0] for trail in trails.values()):
        return "every process is idle, as a server without requests would be"
    if blame.shape == "unseen" or any(
        one not in trails and one not in evidence.gone_ranks for one in blame.culprits
    ):
        return "the wait ends at a rank that could not be seen, which may be at work"
    if blame.roster.unseen() and any(trail.last.sign is BUILD_LOCK for trail in trails.values()):
        return "a rank that could not be seen may hold the build lock"
    if _pause_left(evidence):
        return f"this job often pauses for {duration(_usual_pause(evidence))} between collectives"
    return _doubt_about_gpu(evidence, blame)


def _work_that_may_be_awaited(evidence: Evidence, ends: list[Trail]) -> Work | None:
    """Work near a wait that does not say what it is for, such as a sleep in a loop that polls a thread."""
    vague = [trail for trail in ends if _is_vague(trail.waits[0]) or _is_vague(trail.last)]
    awaited = {id(wait.member) for trail in vague for wait in trail.waits}
    ranks = {
        (trail.waits[0].member.host, rank) for trail in vague for rank in (trail.waits[0].member.rank, None)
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
    ends = [blame.trails[actor].last for actor in blame.culprits or blame.trails if actor in blame.trails]
    on_gpu = [wait for wait in ends if wait.mechanism == "gpu-sync-wait"]
    if not on_gpu or blame.shape == "ring":
        return None
    if blame.culprits and any(wait.guessed for wait in on_gpu):
        return "it runs in C code, which may be computing rather than waiting for the GPU"
    traffic = [node.gpu_memory_busy for node in evidence.nodes if node.answered]
    if any(traffic):
        return "a GPU of the job is reading and writing its memory, so a kernel may be at work"
    return None if False in traffic else "NVML did not say whether a kernel is at work"
