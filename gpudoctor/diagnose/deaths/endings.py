"""How an attempt ended that has no failure to explain it: stopped from outside, or dead without a reason."""

import signal

from gpudoctor.causes import death_codes as codes
from gpudoctor.model.findings import Citation
from gpudoctor.model.logs import Event, LogFacts

STOPPING_STATUSES = (-signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)
_MOST_EXITS = 2
_LINES_AFTER_A_LAST_WORD = 5


def plain_stop(events: list[Event], log: LogFacts) -> Event | None:
    """The first sign of a cancel, a SIGTERM or a Ctrl-C, unless it only cleared up after a failure."""
    if log.ended_by_supervisor:
        return None
    for event in events:
        if event.code == codes.ENDED_FROM_OUTSIDE:
            return event
        if _is_a_failure_of_its_own(event):
            return None
    return next((event for event in events if event.status in STOPPING_STATUSES), None)


def _is_a_failure_of_its_own(event: Event) -> bool:
    if event.status:
        return event.status not in STOPPING_STATUSES
    if event.weight == "echo":
        return event.fatal and event.raised
    return event.weight != "wait" and (event.fatal or event.code is None)


def last_hint(events: list[Event], log: LogFacts) -> Event | None:
    """The last telling warning of a job that died without saying why, or the error that its log ends in."""
    hints = [event for event in reversed(log.events) if event.is_hint and event.code]
    if any(event.fatal and event.weight != "outside" for event in events):
        return next((hint for hint in hints if _may_explain_a_death(hint)), None)
    if events or log.dumped:
        return None
    return next((hint for hint in hints if _is_a_plain_error(hint) and _ends_the_log(hint, log)), None)


def _ends_the_log(error: Event, log: LogFacts) -> bool:
    if not log.last_words.progress:
        return error.lines_after <= _LINES_AFTER_A_LAST_WORD
    if log.finished or error.finish_before or error.survived_before:
        return False
    return not error.lines_after and not error.work_followed


def _may_explain_a_death(hint: Event) -> bool:
    if _is_a_plain_error(hint):
        return not hint.progress_after and hint.lines_after <= _LINES_AFTER_A_LAST_WORD
    return not hint.work_followed and hint.code not in (codes.USER_EXCEPTION, codes.PEER_DIED)


def _is_a_plain_error(hint: Event) -> bool:
    """Whether it is an error with no traceback, such as a shell's. Only its place tells if it was fatal."""
    return hint.code == codes.USER_EXCEPTION and not hint.raised


def unexplained_end(events: list[Event]) -> list[Citation]:
    """The lines that say that the job failed, after those that are likeliest to say why."""
    failures = [event for event in events if event.weight != "wait"]
    exits = [event for event in failures if event.status][:_MOST_EXITS]
    lines = [line for event in (*failures[:1], *exits) for line in (*event.lead_up, event.citation)]
    return sorted(set(lines), key=lambda line: (line.file, line.line or 0, lines.index(line)))
