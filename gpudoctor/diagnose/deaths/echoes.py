"""Tell the failures that count from those a job got over, and from those that only followed another."""

from gpudoctor.model.logs import Event, LogFacts

_GOING_ON = 2  # Lines of progress. A single one may come from a rank that has yet to notice.
_LONG_GOING_ON = 6
_UNRELATED_SECONDS = 15 * 3600  # More than any two time zones are apart.
_MOST_OF_A_YEAR = 300 * 86400  # Times wrap round at New Year.


def standing(log: LogFacts) -> list[Event]:
    """The failures and waits that the job did not get over."""
    died = any(event.status and event.fatal for event in log.events)
    first_kills = {e.citation.file: e for e in reversed(log.events) if e.code == "sigkill" and e.fatal}
    events = [
        event
        for event in log.events
        if _accounts_for(event, first_kills.get(event.citation.file)) or not _survived(event, log, died)
    ]
    own = [event for event in events if not event.kernel]
    if not own and log.finished:
        return []  # Whatever the kernel saw, it did not end this job.
    times = [event.time for event in own or events if event.time is not None]
    uptime = max((event.uptime or 0 for event in events), default=0)
    return [event for event in events if not _about_another_job(event, max(times, default=None), uptime)]


def _accounts_for(event: Event, kill: Event | None) -> bool:
    """A scheduler reports an OOM kill after the exit. Whatever the batch script prints next is no recovery."""
    if kill is None or (event.code, event.weight) != ("host-oom", "cause"):
        return False
    return (kill.citation.line or 0) < (event.citation.line or 0)


def _about_another_job(event: Event, time: float | None, uptime: float) -> bool:
    if not event.kernel:
        return False
    if time is not None and event.time is not None:
        return _UNRELATED_SECONDS < abs(time - event.time) < _MOST_OF_A_YEAR
    return event.uptime is not None and uptime - event.uptime > _UNRELATED_SECONDS


def _survived(event: Event, log: LogFacts, died: bool) -> bool:
    if event.weight in ("noise", "hint", "fallback"):
        return True
    if event.weight == "wait":
        return event.progress_after > 0 or event.finish_after
    went_on = event.progress_after >= _GOING_ON
    if died:
        return went_on and not event.fatal and event.weight not in ("timeout", "outside")
    if event.weight == "outside":
        return not event.fatal and went_on and (event.finish_after or log.working)
    if event.fatal or event.weight == "timeout":
        # Output that sat in a buffer appears after the error, so a little progress proves nothing.
        carried_on = not event.fatal and log.working and event.progress_after >= _LONG_GOING_ON
        return (
            carried_on or (went_on and event.finish_after) or (event.finish_before and event.clean_exit_after)
        )
    return went_on or _did_no_harm(event, log)


def _did_no_harm(event: Event, log: LogFacts) -> bool:
    """For an error that was merely logged, in a job that nobody saw die."""
    if event.clean_exit_after or (event.progress_after and (log.working or event.finish_after)):
        return True
    if event.finish_before or event.finish_after:
        return event.weight != "cause" and not event.status
    return log.finished  # The finish is in another file.


def own_failures(events: list[Event]) -> list[Event]:
    """Those of `events` that are nobody's echo, in their order."""
    seen = _Reactions()
    # A timeout ends in an abort, even where the launcher's log is read before the rank's own.
    timed_out = {event.rank for event in events if event.weight == "timeout"} - {None}
    events = [
        e for e in events if not (e.rank in timed_out and (e.code, e.weight) == ("native-crash", "vague"))
    ]
    failures = []
    for event in events:
        if event.weight in ("cause", "vague") and not seen.account_for(event):
            failures.append(event)
        seen.add(event)
    return failures


class _Reactions:
    """Who has already timed out or lost a peer. The rank None is any process whose rank is unknown."""

    def __init__(self) -> None:
        self._ended_files: set[str] = set()
        self._timed_out: set[int | None] = set()
        self._dying: set[int | None] = set()  # Of a timeout or a lost peer.
        self._aborting: set[int | None] = set()  # They met either in native code, which ends in an abort.

    def add(self, event: Event) -> None:
        if event.weight == "outside":
            self._ended_files.add(event.citation.file)
        elif event.weight == "timeout":
            for ranks in (self._timed_out, self._dying, self._aborting):
                ranks.add(event.rank)
        elif event.weight == "echo" and event.code:
            self._dying.update([event.rank] if event.fatal else [])
            self._aborting.update([] if event.raised else [event.rank])
        elif event.weight == "echo" and event.rank is not None and not event.fatal:
            self._aborting.add(event.rank)  # Its watchdog announced that it would end the process.

    def account_for(self, event: Event) -> bool:
        rank = event.rank
        if event.kernel or event.code == "gpu-hardware" or (event.code == "host-oom" and not event.raised):
            return False  # No teardown causes these, and they are often reported late.
        if event.citation.file in self._ended_files:
            return True
        if event.code == "driver-shutdown":
            return bool(self._dying or self._aborting)
        if rank is not None and rank in self._dying:
            return not (event.code == "network-error" and event.weight == "cause")
        if event.code in ("user-exception", "sigkill"):
            return rank is None and bool(self._timed_out)
        if event.weight == "cause":
            return False
        if event.code != "native-crash":
            return bool(self._timed_out if rank is None else self._timed_out & {None})
        return bool(self._aborting if rank is None else self._aborting & {rank, None})
