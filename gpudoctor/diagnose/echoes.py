"""Tell the failures that count from those a job got over, and from those that only followed another."""

from collections import defaultdict

from gpudoctor.model.logs import Event, LogFacts

_GOING_ON = 2  # Lines of progress. One may come from a rank that has yet to notice.
_STALE_SECONDS = 2 * 86400  # The kernel's log may be in another time zone, and covers other jobs.
_NEVER_AN_ECHO = ("gpu-hardware", "host-oom")


def standing(log: LogFacts) -> list[Event]:
    """The failures and waits that the job did not get over."""
    exits = [event for event in log.events if event.status is not None and not event.progress_after]
    died = any(event.status and event.fatal for event in log.events)
    exited_well = bool(exits) and not died and exits[-1].status == 0
    events = [
        event for event in log.events if event.status != 0 and not _survived(event, log, died, exited_well)
    ]
    own = [event for event in events if not event.kernel]
    if not own and (exited_well or log.finished):
        return []  # Whatever the kernel saw, it was not this job's end.
    times = [event.time for event in own if event.time is not None]
    return [
        event
        for event in events
        if not (
            event.kernel and times and event.time and _STALE_SECONDS < min(times) - event.time < 300 * 86400
        )
    ]


def _survived(event: Event, log: LogFacts, died: bool, exited_well: bool) -> bool:
    if event.weight in ("noise", "hint", "fallback"):
        return True
    if event.weight == "outside":
        return exited_well and event.progress_after >= _GOING_ON
    if event.weight == "wait":
        return event.progress_after > 0 or event.finish_after or exited_well
    if event.fatal or event.weight == "timeout":
        # Output that sat in a buffer appears after the traceback, so progress alone proves nothing.
        completed = event.progress_after >= _GOING_ON and (event.finish_after or exited_well)
        at_exit = exited_well and (event.finish_before or not event.raised)
        return not died and (
            completed or at_exit or (not event.fatal and log.working and event.progress_after > 5)
        )
    if event.code == "driver-shutdown" and died:
        return False
    went_on = event.progress_after >= _GOING_ON or (event.progress_after > 0 and log.working and not died)
    return (
        went_on
        or exited_well
        or (
            not died
            and (
                event.finish_after
                or (event.finish_before and not event.kernel and event.code != "driver-shutdown")
            )
        )
    )


def own_failures(events: list[Event]) -> list[Event]:
    """Those of `events` that are nobody's echo, in their order."""
    reacting: dict[int | None, list[Event]] = defaultdict(list)
    ended: dict[str, Event] = {}
    failures = []
    for event in events:
        if event.weight in ("cause", "vague") and not _is_echo(event, reacting, ended):
            failures.append(event)
        elif event.weight == "outside":
            ended.setdefault(event.citation.file, event)
        elif event.weight == "timeout" or (event.weight == "echo" and event.code):
            reacting[event.rank] = [*reacting[event.rank][:3], event]
    return failures


def _is_echo(event: Event, reacting: dict[int | None, list[Event]], ended: dict[str, Event]) -> bool:
    if event.code in _NEVER_AN_ECHO and not event.raised:
        return False
    if event.citation.file in ended:
        return True
    if event.code == "driver-shutdown":
        return any(reacting.values())
    own = reacting.get(event.rank, []) if event.rank is not None else []
    if any(one.weight == "timeout" or one.fatal for one in own) and event.code != "gpu-hardware":
        return not (event.code == "network-error" and event.weight == "cause")
    if event.weight == "cause" and event.code != "sigkill":
        return False
    # What is left is vague: an abort, a kill, or some exception. Whose it is may not be known.
    others = (
        [one for ones in reacting.values() for one in ones]
        if event.rank is None
        else own + reacting.get(None, [])
    )
    if event.code in ("user-exception", "sigkill"):
        return event.rank is None and any(one.weight == "timeout" for one in others)
    return any(one.weight == "timeout" or not one.raised for one in others)
