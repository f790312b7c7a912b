"""Whether a thread moved between two samples. `why-hang`, `--watch`, `check` and `run` all ask here.

A hung job is not silent: its victims spin, gloo wakes a hundred times a second, and heartbeat threads print and
poll. So no single counter tells, and each is read beside what the thread waits for.
"""

from itertools import dropwhile, pairwise

from gpudoctor.causes import wait_codes as codes
from gpudoctor.causes.catalogue import traits_of
from gpudoctor.causes.waits_peers import POINT_TO_POINT
from gpudoctor.diagnose.waits.activity import Activity, Motion, activity_of
from gpudoctor.diagnose.waits.collective_rates import has_advanced, launches_advanced
from gpudoctor.diagnose.waits.frames import read_stack
from gpudoctor.diagnose.waits.thread_wait import Wait
from gpudoctor.frameworks.registry.known import gather
from gpudoctor.frameworks.registry.stacks import stack_is, thread_is
from gpudoctor.model.evidence import Evidence, Member
from gpudoctor.model.stacks import LOCALS, Thread

STEP_FACTS = gather(lambda one: one.step_variables)
_BATCH_FACTS = gather(lambda one: one.batch_variables)
_LOG_LINE_BYTES = 200
_POLL_CPU_SECONDS = 0.0005  # A loop that only checks and sleeps again costs less than this a round.
_STRAY_SLICES = 2  # A signal, or the kernel moving a thread, wakes it this often by chance.
_SPINNING_SHARE = 0.9
_POLLING_SHARE = 0.05


def motion_of(wait: Wait, spins_to_wait: bool) -> Motion:
    """Return the state of the thread in `wait`. With `spins_to_wait`, its CPU time is no sign of work."""
    thread, activity = wait.thread, wait.activity
    if wait.mechanism == codes.STOPPED:
        return Motion.STILL
    if activity is None:
        return Motion.STIRRING if _changed_place(thread) else Motion.UNMEASURED
    if activity.moves_data or has_stepped(thread) or (activity.computes and not spins_to_wait):
        return Motion.WORKING
    if made_progress(wait) or _stirred(wait, activity):
        return Motion.STIRRING
    return Motion.STILL


def made_progress(wait: Wait) -> bool:
    """Whether the thread did something that no endless loop would do."""
    thread, activity = wait.thread, wait.activity
    if activity is None or wait.mechanism == codes.STOPPED:
        return False
    if activity.moves_data or _took_another_batch(thread):
        return True
    if thread.main and ran_backward(wait.member):
        return True
    if wait.shows("pool") and any(map(passed_on_results, wait.member.threads)):
        return True
    if _socket_was_used(thread, activity) and thread.resource and thread.resource.received:
        return True
    # gloo records no send or receive, but the caller writes each one's header.
    exchanges = wait.operation in POINT_TO_POINT and activity.slices > _STRAY_SLICES
    return activity.io_bytes > 0 and (exchanges or wait.idle)


def goes_round(wait: Wait) -> bool:
    """Whether the thread woke from a sleep, a queue or an event, and went back to it.

    That is all that shows of a poll, and of a loop that does a little work in each round.
    """
    if wait.idle or wait.activity is None or not wait.activity.slices:
        return False
    if wait.mechanism == codes.SLEEP:
        return not wait.guessed
    if wait.waits_for != "signal" or wait.phase or wait.awaits_tasks:
        return False  # The wait says what it is for, and a library that polls for that does nothing else.
    return wait.in_plumbing or read_stack(wait.thread.frames).user_on_top


def collective_progress(evidence: Evidence) -> str | None:
    """Return what shows that the ranks are still exchanging data, if anything does."""
    if any(map(has_advanced, evidence.tracks)):
        return "the job's collectives advanced"
    if launches_advanced(evidence.ras):
        return "NCCL's collective counts advanced"
    if any(member.communicates and _gloo_sent(member) for member in evidence.members):
        return "data moved between the ranks"
    return None


def gpu_traffic(evidence: Evidence) -> bool | None:
    """Whether any GPU of the job read or wrote its memory. None where NVML was not read, or did not say."""
    samples = [sample for node in evidence.nodes for sample in node.gpu_samples]
    return any(sample.memory_utilisation for sample in samples) if samples else None


def is_gloo(thread: Thread) -> bool:
    """Whether the thread's reads and writes are data that moves between ranks, as those of gloo's threads are."""
    return thread_is(thread, "transport")


def has_stepped(thread: Thread) -> bool:
    """Whether a variable that counts the thread's steps, batches or samples has changed."""
    return steps_counted(thread) > 0 or _took_another_batch(thread)


def steps_counted(thread: Thread) -> int:
    """Return how far the thread's step variable rose from its first sample to its last."""
    before, after = thread.first_facts, thread.facts
    values = ((before.get(name, ""), after.get(name, "")) for name in STEP_FACTS)
    return max(
        (int(last) - int(first) for first, last in values if first.isdecimal() and last.isdecimal()),
        default=0,
    )


def is_stepping(thread: Thread) -> bool:
    """Whether the thread goes round a training loop. That is progress only if no other rank waits for it."""
    # An endless loop in one forward() or __getitem__ moves too, but never in the frames from torch's outward.
    stacks = (thread.frames, *thread.other_stacks())
    from_torch = {
        tuple(dropwhile(lambda frame: not stack_is([frame], "training"), stack)) for stack in stacks
    }
    return steps_counted(thread) > 0 or len(from_torch) > 1


def ran_backward(member: Member) -> bool:
    """Whether the process's autograd thread was given work again and again, as it is at every training step."""
    return any(_was_given_work(thread) for thread in member.threads if thread_is(thread, "backward"))


def passed_on_results(thread: Thread) -> bool:
    """Whether the thread only relays the results of an engine or a pool, and has relayed some."""
    activity = activity_of(thread.counters) if stack_is(thread.frames, "results") else None
    return activity is not None and activity.io_bytes > 0


def is_in_one_long_call(wait: Wait) -> bool:
    """Whether the thread kept the GIL, its line and its variables, as in a regular expression that backtracks."""
    thread, activity = wait.thread, wait.activity
    if activity and activity.cpu_seconds + activity.queued_seconds < _SPINNING_SHARE * activity.seconds:
        return False  # It slept, so it let go of the GIL between our samples.
    return thread.unchanged and bool(thread.holds_gil) and not made_progress(wait)


def _stirred(wait: Wait, activity: Activity) -> bool:
    """Whether the thread did more than wake, see that nothing had changed, and wait again."""
    thread = wait.thread
    if wait.idle:
        return False
    if wait.mechanism == codes.BUSY_LOOP or _changed_place(thread) or _was_just_released(wait):
        return True
    if wait.spins_on_gpu:  # A thread that only spins writes nothing.
        return activity.io_bytes > 0 or _locals_changed(thread)
    if traits_of(wait.mechanism).polls:
        return False
    if _locals_changed(thread) or _socket_was_used(thread, activity):
        return True
    if wait.unknown and not (thread.frames or wait.member.communicates) and _others_moved_bytes(wait):
        return True  # Without a stack, nothing tells a heartbeat from the results that it waits for.
    if wait.shows("pool") and wait.mechanism == codes.IPC_WAIT:
        return False  # It polls a manager process, which answers each time. Only the workers tell.
    # A loop that retries one sample may log each try.
    retrying = "sample" in thread.facts and activity.io_bytes <= _LOG_LINE_BYTES * activity.slices
    if activity.io_bytes and not retrying:
        return True
    if wait.has_timer:
        return activity.slices > 1 and activity.cpu_seconds > _POLL_CPU_SECONDS * activity.slices
    # Only what it waits for wakes a call with no timeout. A slow upload's does so seldom.
    sends = thread.syscall is not None and thread.syscall.name.startswith("send")
    return activity.slices > (0 if sends else _STRAY_SLICES)


def _others_moved_bytes(wait: Wait) -> bool:
    listed = (one.counters for one in wait.member.threads if one is not wait.thread)
    activities = map(activity_of, (wait.member.other_threads, *listed))
    return any(activity and activity.io_bytes > 0 for activity in activities)


def _was_just_released(wait: Wait) -> bool:
    """Whether what the thread waits for came as the look ended, too late for any counter to show."""
    if wait.mechanism == codes.SLEEP:
        return wait.member.child_ended
    return wait.mechanism == codes.NETWORK_IO and wait.member.answered_late


def _was_given_work(autograd: Thread) -> bool:
    activity, call = activity_of(autograd.counters), autograd.syscall
    if activity is None or activity.slices <= _STRAY_SLICES or activity.cpu_share >= _SPINNING_SHARE:
        return False
    # Under TORCH_NCCL_BLOCKING_WAIT the thread polls a collective, with hundreds of naps a second.
    if call is None or call.timed or (autograd.frames and not autograd.changed):
        return False
    return call.name == "futex" or activity.computes


def _socket_was_used(thread: Thread, activity: Activity) -> bool:
    """Whether the thread woke, and its socket was opened or received data, between the two samples."""
    socket = thread.resource
    if socket is None or socket.kind != "socket" or socket.idle_seconds is None:
        return False
    return socket.idle_seconds < activity.seconds and activity.slices > 0


def _took_another_batch(thread: Thread) -> bool:
    before, after = thread.first_facts, thread.facts
    return any(before[name] != after[name] for name in _BATCH_FACTS if name in before and name in after)


def _locals_changed(thread: Thread) -> bool:
    return thread.first_facts.get(LOCALS) != thread.facts.get(LOCALS)


def _changed_place(thread: Thread) -> bool:
    """Whether the thread was at another line of the user's code in some earlier sample."""
    if (series := thread.series) is None:
        return False
    here = read_stack(thread.frames).user_frame
    elsewhere = [read_stack(frames).user_frame != here for frames in series.each_stack()]
    if not series.rate:
        return any(elsewhere)
    # A recording has hundreds of samples, and so catches even a loop that only polls off its line.
    visits = pairwise([*series.changes, (series.end, 0)])
    seconds = sum(left - came for (came, stack), (left, _) in visits if elsewhere[stack])
    return seconds > _POLLING_SHARE * (series.end - series.changes[0][0])


def _gloo_sent(member: Member) -> bool:
    for thread in member.threads:
        counters = thread.counters
        # The cheapest test comes first, as a large job has 100,000 threads.
        if counters and (counters[-1].io_bytes or 0) > (counters[0].io_bytes or 0) and is_gloo(thread):
            return True
    return False
