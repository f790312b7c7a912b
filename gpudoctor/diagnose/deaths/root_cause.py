"""Find the failure that ended an attempt, and the symptom that the other ranks showed."""

import re
from collections.abc import Iterable

from gpudoctor.causes import death_codes as codes
from gpudoctor.causes.catalogue import traits_of
from gpudoctor.diagnose.deaths.echoes import is_bare_abort, own_failures
from gpudoctor.diagnose.deaths.endings import last_hint, plain_stop, unexplained_end
from gpudoctor.diagnose.deaths.notes import notes
from gpudoctor.diagnose.deaths.ranks import Accused, culprits, silent_ranks, victims
from gpudoctor.diagnose.deaths.roll_calls import without_stale_routine
from gpudoctor.diagnose.deaths.survival import unresolved_events
from gpudoctor.model.failures import Death, Failures
from gpudoctor.model.logs import Event, LogFacts
from gpudoctor.model.stacks import Frame
from gpudoctor.model.wording import Phrase, duration

_ABOUT_THE_GPU = re.compile(r"(?i)cuda|gpu|nccl|nvidia")
_CLEARLY_EARLIER_SECONDS = 30  # Closer than this, two ranks' lines can be in either order.
# Seconds from the last progress until the scheduler ended the job.
_SILENCE_OF_A_WORKING_JOB = 300
_SILENCE_WORTH_A_NOTE = 1800


def examine(log: LogFacts) -> Failures:
    """Sort a log's events into the root failure, its culprits, the symptom and its victims."""
    events = _in_order(without_stale_routine(unresolved_events(log), log))
    failures = own_failures(events)
    symptom = _symptom(events) or _timeout_heard_of(log)
    root = _root(failures, events, symptom, log)
    stop = None if root or _waited_before(symptom, events) else plain_stop(events, log)
    all_well = not events and not symptom
    found = Failures(
        failed=any(_shows_failure(event, log) for event in (root, symptom, *events) if event),
        finished=log.finished and all_well,
        working=log.working and all_well,
        interrupted=log.interrupted,
        last_words=log.last_words,
        supervised=log.supervised,
        launcher_blames=log.launcher_blames,
        notes=notes(root or stop or symptom, failures, events, log),
    )
    if root and root.weight == "outside" and log.dumped:
        if root.silence is not None and root.silence < _SILENCE_OF_A_WORKING_JOB:
            found.working = True  # The stacks show only where the signal found it.
        else:
            root, symptom = None, root  # It had been found stuck: the scheduler only ended its wait.
    if root:
        found.root = _root_death(root, culprits(root, failures, events, log), events)
    elif stop:
        found.stop, found.stopped_at_work = _stop_death(stop), _was_at_work(stop)
    else:
        found.unexplained = unexplained_end(events)
    found.victims = victims(events, found.root.ranks if found.root else [])
    if symptom:
        found.symptom = _death(symptom, found.victims)
    if symptom and found.symptom and not root:
        silent = silent_ranks(symptom, events, log)
        found.silent, found.symptom.inferred = list(silent.ranks), list(silent.inferred)
    return found


def _shows_failure(event: Event, log: LogFacts) -> bool:
    """A Ctrl-C is none: it does not show that the job would not have gone on."""
    is_ctrl_c = log.interrupted and event.code == codes.ENDED_FROM_OUTSIDE
    return event.weight != "wait" and not is_ctrl_c


def _in_order(events: list[Event]) -> list[Event]:
    """Sort the files by the time of their first failure. Each keeps its own order."""
    starts: dict[str, float] = {}
    for event in events:
        if event.time is not None and event.weight != "wait":
            starts.setdefault(event.citation.file, event.time)
    # A bare traceback has no time, and is what the timed lines of launchers and watchdogs react to.
    return sorted(events, key=lambda event: starts.get(event.citation.file, 0.0))


def _symptom(events: list[Event]) -> Event | None:
    """The event that best shows what the ranks were waiting for."""
    latest_waits = [event for event in reversed(events) if event.weight == "wait"]
    if local_wait := _first(wait for wait in latest_waits if traits_of(wait.code).blames_speaker):
        return local_wait
    timeout = _first(event for event in events if event.weight == "timeout")
    echo = _first(event for event in events if event.weight == "echo" and event.code)
    if timeout and echo and _is_clearly_earlier(echo, timeout):
        return echo
    return timeout or _first(latest_waits) or echo


def _is_clearly_earlier(one: Event, other: Event) -> bool:
    if not one.time or not other.time:
        return False
    return one.time < other.time - _CLEARLY_EARLIER_SECONDS


def _timeout_heard_of(log: LogFacts) -> Event | None:
    """A mention of a timeout that no work followed. The logs at hand may only have heard of another rank's."""
    mentions = (event for event in log.events if event.code == codes.COLLECTIVE_TIMEOUT)
    return _first(event for event in mentions if not event.work_followed)


def _root(failures: list[Event], events: list[Event], symptom: Event | None, log: LogFacts) -> Event | None:
    """The event that ended the attempt. None if the log shows only a symptom, or nothing."""
    scheduler = _first(event for event in events if _is_the_schedulers(event))
    fallback = _first(event for event in log.events if event.weight == "fallback")
    first = _first_failure(failures, symptom)
    if first and not _may_be_the_schedulers_doing(first, scheduler):
        if fallback and _missed_the_gpu(first, log):
            return fallback
        deeper = _first(event for event in failures if first.code in traits_of(event.code).explains)
        return deeper or first
    if fallback and not log.used_gpu and not symptom:
        return fallback
    if (
        symptom
        and symptom.rank is not None
        and not symptom.routine
        and traits_of(symptom.code).blames_speaker
    ):
        return symptom
    if scheduler:
        return None if _hung_before(scheduler, symptom, events) else scheduler
    if symptom:
        return None
    return last_hint(events, log)


def _is_the_schedulers(event: Event) -> bool:
    """Whether the line says that the job was ended from outside, and why."""
    return event.weight == "outside" and event.code != codes.ENDED_FROM_OUTSIDE


def _hung_before(scheduler: Event, symptom: Event | None, events: list[Event]) -> bool:
    if symptom is None or symptom.code == codes.PEER_DIED:
        return False
    return symptom in events[: events.index(scheduler)]


def _waited_before(symptom: Event | None, events: list[Event]) -> bool:
    """Whether some process had timed out, lost a peer or was waiting before anything told the job to stop."""
    if symptom is None:
        return False
    stop = _first(event for event in events if event.code == codes.ENDED_FROM_OUTSIDE)
    return stop is None or symptom.weight != "echo" or symptom in events[: events.index(stop)]


def _was_at_work(stop: Event) -> bool:
    return stop.amid_work and (stop.silence or 0) < _SILENCE_OF_A_WORKING_JOB


def _stop_death(stop: Event) -> Death:
    death = _death(stop, [])
    death.code = codes.ENDED_FROM_OUTSIDE
    death.doing = Phrase(traits_of(death.code).doing).of(1)
    return death


def _first_failure(failures: list[Event], symptom: Event | None) -> Event | None:
    """The earliest of the failures that are most surely the job's end."""
    failures = _without_abort_at_exit([event for event in failures if event.code])
    failures = _without_driver_shutdown(failures)
    sure = [event for event in failures if event.weight == "cause" or (event.fatal and event.raised)]
    if sure:
        # The kernel logs other jobs' faults too, so the job's own account goes first.
        return _first(event for event in sure if not event.kernel) or sure[0]
    if known := _first(event for event in failures if event.code != codes.USER_EXCEPTION):
        return known
    # An exception that was caught is the last thing to suspect.
    return _first(event for event in failures if event.frame or not symptom)


def _without_abort_at_exit(failures: list[Event]) -> list[Event]:
    """Drop the abort of a process that had printed an exception and done no more work."""
    leaving: set[int | None] = set()
    kept = []
    for event in failures:
        aborts = event.code == codes.DRIVER_SHUTDOWN or is_bare_abort(event)
        if aborts and event.rank in leaving:
            continue
        kept.append(event)
        if event.raised and event.frame and not aborts and not event.work_followed:
            leaving.add(event.rank)
    return kept


def _without_driver_shutdown(failures: list[Event]) -> list[Event]:
    """Drop "driver shutting down", unless only its own abort went wrong. CUDA unloads at every exit."""
    others = [event for event in failures if event.code != codes.DRIVER_SHUTDOWN]
    grave = (event for event in others if event.fatal or event.weight == "cause")
    if any(event.code != codes.NATIVE_CRASH for event in grave):
        return others
    return failures


def _may_be_the_schedulers_doing(failure: Event, scheduler: Event | None) -> bool:
    """Whether the scheduler's signals could have caused the failure. It may report them later or elsewhere."""
    if scheduler is None:
        return False
    if traits_of(failure.code).follows_a_kill:
        return failure.citation.file != scheduler.citation.file or not failure.fatal
    return failure.code == codes.USER_EXCEPTION and not failure.fatal and not failure.frame


def _missed_the_gpu(failure: Event, log: LogFacts) -> bool:
    """Whether the failure is what befalls a job that has fallen back to the CPU."""
    if failure.code == codes.USER_EXCEPTION:
        return not log.used_gpu and bool(_ABOUT_THE_GPU.search(failure.detail))
    return failure.code == codes.BAD_DEVICE


def _root_death(root: Event, accused: Accused, events: list[Event]) -> Death:
    death = _death(root, list(accused.ranks))
    death.inferred += accused.inferred
    death.frame = root.frame or _crash_site(root, events)
    return death


def _crash_site(root: Event, events: list[Event]) -> Frame | None:
    """The line of a native crash. A launcher sees only the signal; faulthandler has the line."""
    if root.code != codes.NATIVE_CRASH:
        return None
    for event in events:
        if (event.code, event.rank) == (root.code, root.rank) and event.frame and not event.raised:
            return event.frame
    return None


def _death(event: Event, ranks: list[int]) -> Death:
    work_was_done = event.code == codes.DRIVER_SHUTDOWN and event.finish_logged
    return Death(
        code=event.code or "",
        ranks=ranks,
        host=event.host,
        pid=event.pid,
        doing=_doing(event),
        frame=event.frame,
        citation=event.citation,
        inferred=_circumstances(event),
        finish_logged=event.finish_logged,
        routine=event.routine,
        remedy=event.remedy,
        restart_helps=False if work_was_done else event.restart_helps,
    )


def _doing(event: Event) -> str:
    """What happened to the process. The line need not be its own: it may be its launcher's, or the kernel's."""
    if not event.detail:
        return Phrase(traits_of(event.code).doing).of(1)
    if event.raised:
        return f"raised {event.detail}"
    if event.status:
        return f"ended: {event.detail}"
    if event.routine:
        return f"last logged: {event.detail}"
    return f"ran into: {event.detail}"


def _circumstances(event: Event) -> list[str]:
    if event.is_hint and event.code == codes.USER_EXCEPTION:
        return ["a script may go on after such an error, but no work followed this one"]
    if event.is_hint:
        return ["this is only a warning, but it is the last one before the job died"]
    if event.weight == "fallback" and event.work_followed:
        return ["the job went on without its GPU, on the CPU"]
    if event.code == codes.DRIVER_SHUTDOWN:
        if event.finish_logged:
            return ["the work had finished before this, so its results stand"]
        return ["the process was already exiting; the log does not show whether its work had finished"]
    if event.frame and event.code == codes.ENDED_FROM_OUTSIDE:
        return ["its stack shows where the signal found it, which does not prove that it was stuck there"]
    if event.silence and event.silence > _SILENCE_WORTH_A_NOTE:
        return [
            f"by the log's clocks there had been no progress for {duration(event.silence)}: it may have hung"
        ]
    return []


def _first(events: Iterable[Event]) -> Event | None:
    return next(iter(events), None)
