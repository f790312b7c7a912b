"""Order an attempt's failures and drop the echoes."""

import re

from gpudoctor.causes.catalogue import CATALOGUE
from gpudoctor.causes.deaths import EXPLAINS
from gpudoctor.diagnose.deaths.echoes import own_failures, standing
from gpudoctor.diagnose.deaths.notes import notes
from gpudoctor.diagnose.deaths.ranks import culprits, silent, victims
from gpudoctor.model.failures import Death, Failures
from gpudoctor.model.logs import Event, LogFacts
from gpudoctor.model.stacks import Frame
from gpudoctor.model.wording import Phrase, duration

# These are not waits for another rank.
_OWN_WAITS = ("stdin-wait", "file-lock", "file-io", "stopped", "dataloader-wait")
_ABOUT_THE_GPU = re.compile(r"(?i)cuda|gpu|nccl|nvidia")
_LONG_BEFORE = 30  # Seconds. Closer than this, two ranks' lines can be in either order.
_SHORT_SILENCE, _LONG_SILENCE = 300, 1800


def examine(log: LogFacts) -> Failures:
    events = _in_order(standing(log))
    failures = own_failures(events)
    symptom = _symptom(events) or _reported_timeout(log)
    root = _root(failures, events, symptom, log)
    log_failures = Failures(
        failed=any(event and event.weight != "wait" for event in (root, symptom, *events)),
        finished=log.finished and not (events or symptom),
        working=log.working and not (events or symptom),
        launcher_blames=log.launcher_blames,
        notes=notes(root or symptom, failures, events, log),
    )
    if root and root.weight == "outside" and log.dumped:
        if root.silence is not None and root.silence < _SHORT_SILENCE:
            log_failures.working = True  # The stacks show only where the signal found it.
        else:
            root, symptom = None, root  # It had been found stuck: the scheduler only ended its wait.
    if root:
        log_failures.root = _death(root)
        log_failures.root.ranks, inferred = culprits(root, failures, events, log)
        log_failures.root.inferred += inferred
        log_failures.root.frame = root.frame or _crash_site(root, events)
    log_failures.victims = victims(events, log_failures.root.ranks if log_failures.root else [])
    if symptom:
        log_failures.symptom = _death(symptom)
        log_failures.symptom.ranks = log_failures.victims
        if not root:
            log_failures.silent, log_failures.symptom.inferred = silent(symptom, events, log)
    return log_failures


def _in_order(events: list[Event]) -> list[Event]:
    """Files keep their own order, and follow each other by the time of their first failure."""
    starts: dict[str, float] = {}
    for event in events:
        if event.time is not None and event.weight != "wait":
            starts.setdefault(event.citation.file, event.time)
    # A bare traceback has no time, and is what the timed lines of launchers and watchdogs react to.
    return sorted(events, key=lambda event: starts.get(event.citation.file, 0.0))


def _symptom(events: list[Event]) -> Event | None:
    waits = [event for event in events if event.weight == "wait"]
    timeout = next((event for event in events if event.weight == "timeout"), None)
    echo = next((event for event in events if event.weight == "echo" and event.code), None)
    if own := [event for event in waits if event.code in _OWN_WAITS]:
        return own[-1]
    if timeout and echo and timeout.time and echo.time and echo.time < timeout.time - _LONG_BEFORE:
        return echo
    return timeout or (waits[-1] if waits else echo)


def _reported_timeout(log: LogFacts) -> Event | None:
    """The logs at hand may only have heard of another rank's timeout."""
    return next(
        (
            e
            for e in log.events
            if e.code == "collective-timeout" and not (e.progress_after or e.finish_after)
        ),
        None,
    )


def _root(failures: list[Event], events: list[Event], symptom: Event | None, log: LogFacts) -> Event | None:
    scheduler = next((e for e in events if e.weight == "outside" and e.code != "ended-from-outside"), None)
    fallback = next((event for event in log.events if event.weight == "fallback"), None)
    first = _first_failure(failures, symptom)
    if first and not (scheduler and _may_be_its_doing(first, scheduler)):
        if fallback and _missed_the_gpu(first, log):
            return fallback
        return next((event for event in failures if first.code in EXPLAINS.get(event.code or "", ())), first)
    if fallback and not log.used_gpu and not symptom:
        return fallback
    if symptom and symptom.code in _OWN_WAITS and symptom.rank is not None:
        return symptom
    if scheduler:
        hung_first = symptom in events[: events.index(scheduler)] and symptom and symptom.code != "peer-died"
        return None if hung_first else scheduler
    return None if symptom else _last_hint(events, log)


def _first_failure(failures: list[Event], symptom: Event | None) -> Event | None:
    failures = _without_abort_at_exit([event for event in failures if event.code])
    # CUDA unloads at every exit, so its complaint counts only if nothing but its own abort went wrong.
    others = [event for event in failures if event.code != "driver-shutdown"]
    if any(event.code != "native-crash" and (event.fatal or event.weight == "cause") for event in others):
        failures = others
    sure = [event for event in failures if event.weight == "cause" or (event.fatal and event.raised)]
    # The kernel logs other jobs' faults too, so the job's own account goes first.
    if candidates := [event for event in sure if not event.kernel] or sure:
        return candidates[0]
    # An exception that was caught is the last thing to suspect.
    uncaught = [event for event in failures if event.code != "user-exception"]
    caught = [event for event in failures if event.frame or not symptom]
    return next(iter(uncaught or caught), None)


def _without_abort_at_exit(failures: list[Event]) -> list[Event]:
    """A process that prints an exception, does no more work and aborts was ended by that exception."""
    leaving: set[int | None] = set()
    kept = []
    for event in failures:
        aborts = event.code == "driver-shutdown" or (event.code, event.weight) == ("native-crash", "vague")
        if not (aborts and event.rank in leaving):
            kept.append(event)
        if event.raised and event.frame and not (aborts or event.progress_after or event.finish_after):
            leaving.add(event.rank)
    return kept


def _may_be_its_doing(failure: Event, scheduler: Event) -> bool:
    """A scheduler ends a job with signals, and says so in its own time and place."""
    elsewhere = failure.citation.file != scheduler.citation.file
    if failure.code in ("sigkill", "dataloader-worker-died"):
        return elsewhere or not failure.fatal
    return failure.code == "user-exception" and not failure.fatal and not failure.frame


def _missed_the_gpu(failure: Event, log: LogFacts) -> bool:
    if failure.code == "user-exception":
        return not log.used_gpu and bool(_ABOUT_THE_GPU.search(failure.detail))
    return failure.code == "bad-device"


def _last_hint(events: list[Event], log: LogFacts) -> Event | None:
    """Where a job died without saying why, its last warning may."""
    if not any(event.fatal and event.weight != "outside" for event in events):
        return None
    hints = (event for event in reversed(log.events) if event.weight == "hint")
    telling = (hint for hint in hints if hint.code not in (None, "user-exception", "peer-died"))
    return next((hint for hint in telling if not hint.progress_after and not hint.finish_after), None)


def _crash_site(root: Event, events: list[Event]) -> Frame | None:
    """A launcher sees only the signal; faulthandler, perhaps in another file, has the line."""
    if root.code != "native-crash":
        return None
    sites = (e.frame for e in events if (e.code, e.rank) == (root.code, root.rank) and not e.raised)
    return next(filter(None, sites), None)


def _death(event: Event) -> Death:
    return Death(
        code=event.code or "",
        host=event.host,
        pid=event.pid,
        doing=_doing(event),
        frame=event.frame,
        citation=event.citation,
        inferred=_circumstances(event),
        finish_logged=event.finish_before or event.finish_after,
        remedy=event.remedy,
        restart_helps=event.restart_helps,
    )


def _doing(event: Event) -> str:
    """The line need not be the process's own: it may be its launcher's, or the kernel's."""
    if not event.detail:
        return Phrase(CATALOGUE[event.code or ""].doing).of(1)
    return f"{'raised' if event.raised else 'ended:' if event.status else 'ran into:'} {event.detail}"


def _circumstances(event: Event) -> list[str]:
    if event.weight == "hint":
        return ["this is only a warning, but it is the last one before the job died"]
    if event.weight == "fallback" and (event.progress_after or event.finish_after):
        return ["the job went on without its GPU, on the CPU"]
    if event.code == "driver-shutdown":
        if event.finish_before or event.finish_after:
            return ["the work had finished before this, so its results stand"]
        return ["the process was already exiting; the log does not show whether its work had finished"]
    if event.silence and event.silence > _LONG_SILENCE:
        return [
            f"by the log's clocks there had been no progress for {duration(event.silence)}: it may have hung"
        ]
    return []
