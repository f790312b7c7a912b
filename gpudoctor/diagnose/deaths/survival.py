"""Drop the events that a job got over, and the kernel's reports about other jobs."""

from gpudoctor.causes import death_codes as codes
from gpudoctor.diagnose.deaths.endings import STOPPING_STATUSES
from gpudoctor.model.logs import Event, LogFacts

# Lines of progress after an event. A single one may come from a rank that has yet to notice.
_SOME_PROGRESS = 2
_MUCH_PROGRESS = 6
_MORE_THAN_A_BUFFER = 500  # A dying process flushes up to 8 KiB of what it had printed earlier.
_MORE_THAN_A_MESSAGE = 5  # Ordinary lines after an exception. Fewer may be the rest of its text.
_UNRELATED_SECONDS = 15 * 3600  # More than any two time zones are apart.
_MOST_OF_A_YEAR = 300 * 86400  # Times wrap round at New Year.


def unresolved_events(log: LogFacts) -> list[Event]:
    """The failures and waits that the job did not get over."""
    events = _not_survived(log)
    own = [event for event in events if not event.kernel]
    if not own and log.finished:
        return []  # Whatever the kernel saw, it did not end this job.
    last_time = max((event.time for event in own or events if event.time is not None), default=None)
    last_uptime = max((event.uptime or 0 for event in events), default=0)
    return [event for event in events if not _is_about_another_job(event, last_time, last_uptime)]


def _not_survived(log: LogFacts) -> list[Event]:
    died = any(event.status and event.fatal for event in log.events)
    crashed = any(map(_is_a_crash, log.events))
    first_kills: dict[str, Event] = {}
    for event in log.events:
        if event.code == codes.SIGKILL and event.fatal:
            first_kills.setdefault(event.citation.file, event)
    return [
        event
        for event in log.events
        if crashed or not _was_shrugged_off(event, log)
        if _explains_kill(event, first_kills.get(event.citation.file)) or not _was_survived(event, log, died)
    ]


def _is_a_crash(event: Event) -> bool:
    """Whether a process died or gave up, other than by being told to stop."""
    if event.weight == "outside" or event.status in STOPPING_STATUSES:
        return False
    if event.code is None and not event.raised and not event.status:
        return False  # An exit that a launcher had ordered.
    return event.fatal or event.weight == "timeout"


def _was_shrugged_off(event: Event, log: LogFacts) -> bool:
    """Whether a thread's or a library's exception left its process unharmed, in a job where nothing crashed."""
    if event.caught_by is None:
        return False
    if event.caught_by == "import":
        return event.lines_after > 0 or event.work_followed
    if event.caught_by == "thread" and event.finish_before:
        return True  # The interpreter was closing what the thread used.
    if event.weight == "cause":
        return False
    if event.caught_by == "thread" and log.last_words.stage == "wound-up":
        return True
    went_on = event.lines_after + event.progress_after >= _MORE_THAN_A_MESSAGE
    return went_on and event.code == codes.USER_EXCEPTION


def _explains_kill(event: Event, kill: Event | None) -> bool:
    """Whether this is a scheduler's report of an OOM kill, which it prints after the exit.

    Whatever the batch script prints next is no recovery.
    """
    if kill is None or (event.code, event.weight) != (codes.HOST_OOM, "cause"):
        return False
    return (kill.citation.line or 0) < (event.citation.line or 0)


def _is_about_another_job(event: Event, last_time: float | None, last_uptime: float) -> bool:
    if not event.kernel:
        return False
    if last_time is not None and event.time is not None:
        return _UNRELATED_SECONDS < abs(last_time - event.time) < _MOST_OF_A_YEAR
    return event.uptime is not None and last_uptime - event.uptime > _UNRELATED_SECONDS


def _was_survived(event: Event, log: LogFacts, died: bool) -> bool:
    """Whether the job went on after the event. `died` says that some process was seen to exit badly."""
    if event.is_hint or event.weight in ("noise", "fallback"):
        return True
    if event.weight == "wait":
        return event.work_followed
    if event.progress_after - event.replies_after > _MORE_THAN_A_BUFFER and not event.kernel:
        return True
    if event.weight == "outside":
        return _outlived_stop(event, log, died)
    is_grave = event.fatal or event.weight == "timeout"
    if died:
        # A server's front end goes on answering queued requests after its engine has gone.
        return not is_grave and event.progress_after - event.replies_after >= _SOME_PROGRESS
    if is_grave:
        return _outlived_grave_error(event, log)
    return event.progress_after >= _SOME_PROGRESS or _did_no_harm(event, log)


def _outlived_stop(event: Event, log: LogFacts, died: bool) -> bool:
    """Whether a signal or a scheduler's warning was not the job's end."""
    if event.fatal:
        return False
    if event.code == codes.ENDED_FROM_OUTSIDE and event.progress_after >= _MUCH_PROGRESS:
        return True
    return not died and event.progress_after >= _SOME_PROGRESS and (event.finish_after or log.working)


def _outlived_grave_error(event: Event, log: LogFacts) -> bool:
    """Whether the job went on after a timeout or an uncaught exception.

    Output that sat in a buffer appears after the error, so a little progress proves nothing.
    """
    if event.progress_after >= _MUCH_PROGRESS and log.working and not event.fatal:
        return True
    if event.progress_after >= _SOME_PROGRESS and event.finish_after:
        return True
    return event.finish_before and event.clean_exit_after


def _did_no_harm(event: Event, log: LogFacts) -> bool:
    """Whether an error that was merely logged is harmless, in a job that nobody saw die."""
    if event.clean_exit_after or (event.survived_before and event.weight == "vague"):
        return True
    if event.progress_after and (log.working or event.finish_after):
        return True
    if event.finish_logged:
        return event.weight != "cause" and not event.status
    return log.finished  # The finish is in another file.
