"""What a log holds besides the cause: other failures, and lines that only look like one."""

from gpudoctor.causes.catalogue import CATALOGUE
from gpudoctor.causes.deaths import EXPLAINS
from gpudoctor.diagnose.deaths.ranks import same_failure
from gpudoctor.model.findings import Finding
from gpudoctor.model.logs import Event, LogFacts
from gpudoctor.model.wording import Phrase, listing

_PART_OF_ANY_DEATH = ("native-crash", "sigkill", "driver-shutdown")
_MOST_NOTES = 5
_QUOTED = 60  # Characters.


def notes(cause: Event | None, failures: list[Event], events: list[Event], log: LogFacts) -> list[Finding]:
    counted = {id(event) for event in (*events, cause)}
    dropped = [event for event in log.events if id(event) not in counted and event.code != "xid"]
    if cause:
        others = [event for event in failures if _is_separate(event, cause)]
    else:
        others = [event for event in events if event.code == "ended-from-outside"]
    # A GPU's fault matters to the node even where it was not this job's end.
    others += [event for event in dropped if event.kernel and event.code == "gpu-hardware"]
    # A foretaste of the cause is not harmless, whatever the job printed after it.
    dropped = [event for event in dropped if not (cause and event.code == cause.code)]
    first_of_each = {event.code: event for event in reversed(others)}
    if cause and cause.code == "gpu-hardware":
        dropped = [event for event in dropped if not event.kernel]  # The lesser Xids are part of the fault.
    files = {event.citation.file for event in log.events}
    other_failures = [*map(_other_failure, first_of_each.values())][:_MOST_NOTES]
    return other_failures + _unknown_xids(log) + _harmless(dropped, len(files) > 1)


def _unknown_xids(log: LogFacts) -> list[Finding]:
    """A note for each Xid that can be called neither a fault nor harmless."""
    events = {event.detail: event for event in log.events if event.code == "xid"}
    return [
        Finding(
            code="xid",
            severity="info",
            summary=f"{event.detail}; it is no evidence for or against the hardware",
            evidence=[str(event.citation)],
            remedy=event.remedy or CATALOGUE["xid"].remedies[0],
            host=event.host,
        )
        for event in list(events.values())[:_MOST_NOTES]
    ]


def _is_separate(failure: Event, cause: Event) -> bool:
    if (
        failure.code is None
        or not (failure.fatal or failure.weight == "cause")
        or same_failure(failure, cause)
    ):
        return False
    explained = failure.code in _PART_OF_ANY_DEATH or failure.code in EXPLAINS.get(cause.code or "", ())
    return not explained and (failure.rank != cause.rank or failure.kernel)


def _other_failure(event: Event) -> Finding:
    cause = CATALOGUE[event.code or ""]
    return Finding(
        code=cause.code,
        severity="warning",
        summary=cause.title
        if event.rank is None
        else f"Besides that, rank {event.rank} {Phrase(cause.doing).of(1)}",
        evidence=[str(event.citation)],
        remedy=event.remedy or cause.remedies[0],
        restart_helps=cause.restart_helps,
        host=event.host,
    )


def _harmless(dropped: list[Event], several_files: bool) -> list[Finding]:
    examples: dict[str, Event] = {}
    for event in dropped:
        if reason := _why_harmless(event):
            examples.setdefault(reason, event)
    if not examples:
        return []
    lines = [f"{e.citation.file}:{e.citation.line}: {e.detail[:70]} ({why})" for why, e in examples.items()]
    reasons = [_in_brief(event, why, several_files) for why, event in examples.items()]
    finding = Finding(
        code="harmless-noise",
        severity="info",
        summary=f"harmless: {listing(reasons, _MOST_NOTES)}",
        evidence=lines[:_MOST_NOTES],
        remedy=CATALOGUE["harmless-noise"].remedies[0],
    )
    return [finding]


def _in_brief(event: Event, why: str, with_file: bool) -> str:
    """The reason for known noise already says what the line was; for any other, quote it."""
    place = f"{event.citation.file}:{event.citation.line}" if with_file else f"line {event.citation.line}"
    if event.weight == "noise":
        return f"{place} ({why})"
    words = event.detail if len(event.detail) <= _QUOTED else f"{event.detail[:_QUOTED].rsplit(' ', 1)[0]}..."
    return f'{place} ("{words}": {why})'


def _why_harmless(event: Event) -> str | None:
    if event.weight == "noise":
        return event.remedy
    if event.code == "driver-shutdown":
        return "CUDA unloading at exit"
    if not event.code or event.kernel or event.weight in ("fallback", "wait"):
        return None
    if event.progress_after or event.finish_after:
        return "the job went on afterwards"
    return "the work was done by then" if event.finish_before else None
