"""Order an attempt's failures and drop the echoes."""

import re
from collections import Counter

from gpudoctor.causes.catalogue import CATALOGUE
from gpudoctor.causes.deaths import EXPLAINS
from gpudoctor.diagnose.death_ranks import culprits, same_failure, silent, victims
from gpudoctor.diagnose.echoes import own_failures, standing
from gpudoctor.model.autopsy import Autopsy, Death
from gpudoctor.model.findings import Finding
from gpudoctor.model.logs import Event, LogFacts
from gpudoctor.model.wording import count

_UNKNOWN_HAND = "ended-from-outside"
_OWN_WAITS = ("stdin-wait", "file-lock", "file-io", "stopped")  # These are not waits for another rank.
_ABOUT_THE_GPU = re.compile(r"(?i)cuda|gpu|nccl|nvidia")
_LONG_BEFORE = 30  # Seconds.
_MOST_NOTES = 5


def examine(log: LogFacts) -> Autopsy:
    events = _in_order(standing(log))
    failures = own_failures(events)
    symptom = _symptom(events)
    root = _root(failures, events, symptom, log)
    failed = root is not None or any(event.weight != "wait" for event in events)
    autopsy = Autopsy(
        failed=failed,
        finished=not events
        and (log.finished or any(e.status == 0 and not e.progress_after for e in log.events)),
        working=log.working and not events,
        launcher_blames=log.launcher_blames,
    )
    if root and root.weight == "outside" and log.dumped:
        root, symptom = None, root  # The job had been found stuck: the scheduler only ended its wait.
    if root:
        autopsy.root = _death(root)
        autopsy.root.ranks, inferred = culprits(root, failures, events, log)
        autopsy.root.inferred += inferred
    autopsy.victims = victims(events, autopsy.root.ranks if autopsy.root else [])
    if symptom:
        autopsy.symptom = _death(symptom)
        autopsy.symptom.ranks = autopsy.victims
        autopsy.silent = [] if root else silent(symptom, events, log)
    autopsy.notes = _other_failures(root, failures, events, symptom) + _harmless(log, events, root)
    return autopsy


def _in_order(events: list[Event]) -> list[Event]:
    """Files keep their own order, and follow each other by the time of their first failure."""
    starts: dict[str, float] = {}
    for event in events:
        if event.time is not None and event.weight != "wait":
            starts.setdefault(event.citation.file, event.time)
    # A bare traceback has no time, and is what the timed lines of launchers and watchdogs react to.
    return sorted(events, key=lambda event: starts.get(event.citation.file, 0.0))


def _root(failures: list[Event], events: list[Event], symptom: Event | None, log: LogFacts) -> Event | None:
    outside = next(
        (event for event in events if event.weight == "outside" and event.code != _UNKNOWN_HAND), None
    )
    first = _first_failure(failures, symptom)
    if (
        outside
        and first
        and first.citation.file != outside.citation.file
        and first.code in ("sigkill", "dataloader-worker-died")
    ):
        first = None
    fallback = next((event for event in log.events if event.weight == "fallback"), None)
    if first:
        ran_without_gpu = first.code in ("bad-device", "user-exception") and _ABOUT_THE_GPU.search(
            first.detail
        )
        if fallback and ran_without_gpu and not (log.used_gpu and first.code == "user-exception"):
            return fallback
        return next((event for event in failures if first.code in EXPLAINS.get(event.code or "", ())), first)
    if fallback and not log.used_gpu and not symptom:
        return fallback
    if symptom and symptom.code in _OWN_WAITS and symptom.weight == "wait" and symptom.rank is not None:
        return symptom
    if outside:
        earlier = symptom and symptom.code != "peer-died" and events.index(symptom) < events.index(outside)
        return None if earlier else outside
    if symptom or not any(event.fatal and event.weight != "outside" for event in events):
        return None
    return next((e for e in reversed(log.events) if e.weight == "hint" and _may_explain(e)), None)


def _may_explain(hint: Event) -> bool:
    return (
        hint.code not in (None, "user-exception", "peer-died")
        and not hint.progress_after
        and not hint.finish_after
    )


def _first_failure(failures: list[Event], symptom: Event | None) -> Event | None:
    failures = [event for event in failures if event.code]
    # CUDA unloads at every exit, so its complaint counts only if nothing else went wrong before it.
    shutdown = next((event for event in failures if event.code == "driver-shutdown"), None)
    if shutdown and any(
        e.code != "native-crash" or e.weight == "cause" for e in failures[: failures.index(shutdown)]
    ):
        failures = [event for event in failures if event.code != "driver-shutdown"]
    sure = [e for e in failures if e.weight == "cause" or (e.fatal and e.raised)]
    # The kernel logs other jobs' faults too, so the job's own account goes first.
    if candidates := [event for event in sure if not event.kernel] or sure:
        return candidates[0]
    return next(
        (event for event in failures if event.code != "user-exception" or event.frame or not symptom), None
    )


def _symptom(events: list[Event]) -> Event | None:
    waits = [event for event in events if event.weight == "wait"]
    timeout = next((event for event in events if event.weight == "timeout"), None)
    echo = next((event for event in events if event.weight == "echo" and event.code), None)
    if own := [event for event in waits if event.code in _OWN_WAITS]:
        return own[-1]
    if timeout and echo and timeout.time and echo.time and echo.time < timeout.time - _LONG_BEFORE:
        return echo
    return timeout or (waits[-1] if waits else echo)


def _death(event: Event) -> Death:
    death = Death(
        code=event.code or "",
        host=event.host,
        pid=event.pid,
        detail=event.detail,
        frame=event.frame,
        citation=event.citation,
        remedy=event.remedy,
        restart_helps=event.restart_helps,
    )
    if event.weight == "fallback" and (event.progress_after or event.finish_after):
        death.inferred.append("the job went on without its GPU, on the CPU")
    if event.code == "driver-shutdown":
        finished = event.finish_before or event.finish_after
        death.inferred.append(
            "the work had finished before this, so its results stand"
            if finished
            else "the process was already exiting; the log does not show whether its work had finished"
        )
    return death


def _other_failures(
    root: Event | None, failures: list[Event], events: list[Event], symptom: Event | None
) -> list[Finding]:
    """Failures that the root does not account for, one finding for each cause."""
    others = [event for event in failures if event.code and (event.weight == "cause" or event.fatal)]
    if root:
        expected = {*EXPLAINS.get(root.code or "", ()), "native-crash", "sigkill", "driver-shutdown"}
        others = [
            e
            for e in others
            if not same_failure(e, root) and e.code not in expected and (e.rank != root.rank or e.kernel)
        ]
    elif not symptom:
        others += [event for event in events if event.code == _UNKNOWN_HAND]
    return [_note(event) for event in {event.code: event for event in reversed(others)}.values()][
        :_MOST_NOTES
    ]


def _note(event: Event) -> Finding:
    cause = CATALOGUE[event.code or ""]
    return Finding(
        code=cause.code,
        severity="warning",
        summary=cause.title if event.rank is None else f"Also, rank {event.rank} {cause.doing}",
        evidence=[str(event.citation)],
        remedy=event.remedy or cause.remedies[0],
        restart_helps=cause.restart_helps,
        host=event.host,
    )


def _harmless(log: LogFacts, events: list[Event], root: Event | None) -> list[Finding]:
    counted = {id(event) for event in (*events, root)}
    reasons = [
        (reason, event)
        for event in log.events
        if id(event) not in counted and (reason := _why_harmless(event))
    ]
    if not reasons:
        return []
    times = Counter(reason for reason, _ in reasons)
    first = dict(reversed(reasons))
    lines = [
        f"{first[reason].citation.file}:{first[reason].citation.line}: {first[reason].detail[:70]} ({reason})"
        for reason in list(times)[:_MOST_NOTES]
    ]
    summary = f"{count(len(times), 'kind')} of alarming line did no harm"
    return [
        Finding(code="harmless-noise", severity="info", summary=summary, evidence=lines, remedy="ignore them")
    ]


def _why_harmless(event: Event) -> str | None:
    if event.weight == "noise":
        return event.remedy
    if event.code == "driver-shutdown":
        return "CUDA unloading at exit"
    if event.code and event.status is None and event.weight not in ("fallback", "wait") and not event.kernel:
        if event.progress_after or event.finish_after:
            return "the job went on afterwards"
        return "the work was done by then" if event.finish_before else None
    return None
