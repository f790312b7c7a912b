"""What one process shows of being a server: its port, its engine's step, and the thread that has a request."""

from collections.abc import Sequence

from gpudoctor.causes import wait_codes as codes
from gpudoctor.diagnose.waits.activity import Motion
from gpudoctor.diagnose.waits.collective_rates import has_advanced
from gpudoctor.diagnose.waits.frames import bare_name
from gpudoctor.diagnose.waits.job_threads import JobThreads
from gpudoctor.diagnose.waits.motion import passed_on_results
from gpudoctor.diagnose.waits.printed import printed_training_steps
from gpudoctor.diagnose.waits.thread_wait import Wait
from gpudoctor.frameworks.registry.entry import FrameMeaning
from gpudoctor.frameworks.registry.stacks import stack_is
from gpudoctor.model.evidence import Evidence, Member

_QUEUE_READS = ("get", "recv")


def engines_in_a_step(evidence: Evidence) -> list[Member]:
    """Return the engines and workers that were in a step in every sample. They enter one only with work."""
    # In a large job ranks share their lists of frames, so this test is quick.
    latest = {id(one.frames): one.frames for member in evidence.members for one in member.threads if one.main}
    if not any(stack_is(frames, "engine-step") for frames in latest.values()):
        return []
    return [member for member in evidence.members if main_thread_was(member, "engine-step") == {True}]


def stalled_replicas(job: JobThreads, engines: Sequence[Member]) -> list[Member]:
    """Return each of `engines` that completed no step, followed by its workers."""
    if not engines:
        return []
    workers = {id(one) for relay in filter(_relays_results, job.own) for one in job.descendants(relay)}
    advanced = {track.rank for track in job.evidence.tracks if has_advanced(track)}
    stalled = []
    for engine in (one for one in engines if id(one) not in workers):
        replica = [engine, *job.descendants(engine)]
        # One that has no request of its own may run empty steps, to keep its peers' collectives going.
        if not _completed_a_step(job, engine) and advanced.isdisjoint(one.rank for one in replica):
            stalled += replica
    return stalled


def _relays_results(member: Member) -> bool:
    return any(stack_is(thread.frames, "results") for thread in member.threads)


def _completed_a_step(job: JobThreads, engine: Member) -> bool:
    """Whether `engine` passed on results or, if it has no thread for that, moved at all."""
    if _relays_results(engine):
        return any(map(passed_on_results, engine.threads))
    main = job.wait(engine)
    return main.thread.changed or main.motion is not Motion.STILL


def main_thread_was(member: Member, meaning: FrameMeaning) -> set[bool]:
    """Return whether each sample of the main thread has this meaning. An outsider's work is not the job's."""
    mains = (thread for thread in member.threads if thread.main and thread.frames and not member.outsider)
    return {stack_is(frames, meaning) for main in mains for frames in (main.frames, *main.other_stacks())}


def accepts_requests(job: JobThreads, member: Member, has_peers: bool = False) -> bool:
    """Whether `member` has a port open, and a thread that waits for what comes in from outside the job."""
    if member.has_inbox:
        return True
    # A DataLoader worker has only inherited the ports of its rank.
    if not member.listens or member.outsider or member.role == "dataloader-worker":
        return False
    waits = [wait for wait in job.program_waits(member) if not (wait.thread.main and wait.is_worker)]
    if any(wait.idle or wait.accepts for wait in waits):
        return True
    # A process group listens too. Without one, the port may be served by threads that Python does not know.
    if member.communicates or has_peers:
        return False
    return any(wait.thread.main and awaits_a_message(wait) and not wait.awaits_tasks for wait in waits)


def longest_unanswered(job: JobThreads) -> float | None:
    """Return for how many seconds some client of the job has waited for the first byte of an answer."""
    if printed_training_steps(job.evidence.output):  # A rank that waits for a key in the store is no client.
        return None
    fronts = (member for member in job.own if member.unanswered_seconds and accepts_requests(job, member))
    return max((member.unanswered_seconds or 0.0 for member in fronts), default=None)


def awaits_a_message(wait: Wait) -> bool:
    """Whether the thread reads from a queue, or from a socket that leads to no other machine."""
    if wait.idle or wait.accepts:
        return True
    if wait.code == codes.NETWORK_IO:
        return wait.thread.resource is None or wait.thread.resource.idle_seconds is None
    if wait.code == codes.LOCK_WAIT:
        return any(bare_name(frame) in _QUEUE_READS for frame in wait.thread.frames)
    return wait.code == codes.IPC_WAIT


def is_at_rest(wait: Wait) -> bool:
    """Whether the thread waits as it might in a server without requests: for a message, an event or a child."""
    if awaits_a_message(wait) or wait.code in (codes.SLEEP, codes.CHILD_WAIT):
        return True
    return wait.code == codes.LOCK_WAIT and wait.in_plumbing


def takes_no_messages(wait: Wait) -> bool:
    """Whether the thread rests on something other than a message, and never woke to look for one."""
    if awaits_a_message(wait) or not is_at_rest(wait):
        return False
    return wait.activity is not None and not wait.activity.slices


def handler_of(job: JobThreads, server: Member) -> Wait:
    """Return the thread that likeliest serves a request. Where the main one only accepts, that is another."""
    main = job.wait(server)
    if not main.idle:
        return main
    return max(
        (wait for wait in job.program_waits(server) if not wait.idle),
        key=lambda wait: (wait.motion is Motion.WORKING, wait.in_users_code, wait.waits_for != "unknown"),
        default=main,
    )


def stuck_behind(job: JobThreads, front_end: Wait) -> list[Wait]:
    """Return the children and threads of an idle front end that are blocked in the user's code.

    A healthy server has threads that wait for all sorts of things, so those count only while it has a client.
    """
    member = front_end.member
    if front_end.is_worker or not front_end.thread.main:
        return []
    children = [job.wait(one) for one in job.children(member) if one.role == "other"]
    stuck = [wait for wait in children if _is_blocked(wait)]
    if member.has_client or member.unanswered_seconds:
        stuck += filter(_is_blocked, job.program_waits(member))
    if member.unanswered_seconds:
        stuck += filter(takes_no_messages, children)
    return [wait for wait in stuck if wait.in_users_code]


def _is_blocked(wait: Wait) -> bool:
    """Whether the thread was seen in a wait that is no usual way to wait for work."""
    if wait.guessed or is_at_rest(wait) or wait.mechanism == codes.STDIN_WAIT:
        return False
    return wait.waits_for in ("holder", "server") or wait.mechanism in (codes.LOCK_WAIT, codes.STOPPED)
