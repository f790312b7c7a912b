"""Tell a process's own failures from echoes: failures that only followed another."""

import re

from gpudoctor.causes import death_codes as codes
from gpudoctor.model.logs import Event


def own_failures(events: list[Event]) -> list[Event]:
    """Those of `events` that are nobody's echo, in their order."""
    timed_out = {event.rank for event in events if event.weight == "timeout"} - {None}
    set_off = {event.echoes for event in events if event.echoes}
    earlier = _Reactions()
    failures = []
    for event in events:
        # A timeout ends in an abort, even where the launcher's log is read before the rank's own.
        if is_bare_abort(event) and event.rank in timed_out:
            continue
        if any(re.search(pattern, event.citation.text) for pattern in set_off):
            continue
        if event.weight in ("cause", "vague") and not earlier.explain(event):
            failures.append(event)
        earlier.add(event)
    return failures


def is_bare_abort(event: Event) -> bool:
    """Whether native code gave up without saying why, as it does at the end of many other failures."""
    return event.code == codes.NATIVE_CRASH and event.weight == "vague"


def _is_never_an_echo(event: Event) -> bool:
    """No teardown causes these, and they are often reported late."""
    if event.kernel or event.code == codes.GPU_HARDWARE:
        return True
    return event.code == codes.HOST_OOM and not event.raised


class _Reactions:
    """Who has already timed out or lost a peer. The rank None is any process whose rank is unknown."""

    def __init__(self) -> None:
        self._ended_files: set[str] = set()  # They say that something outside ended the job.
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
            if event.fatal:
                self._dying.add(event.rank)
            if not event.raised:
                self._aborting.add(event.rank)
        elif event.weight == "echo" and event.rank is not None and not event.fatal:
            self._aborting.add(event.rank)  # Its watchdog announced that it would end the process.

    def explain(self, event: Event) -> bool:
        """Whether the failure is what these reactions lead to."""
        if _is_never_an_echo(event):
            return False
        if event.citation.file in self._ended_files:
            return True
        if event.code == codes.DRIVER_SHUTDOWN:
            return bool(self._dying or self._aborting)
        if event.rank is not None and event.rank in self._dying:
            proves_network_fault = event.code == codes.NETWORK_ERROR and event.weight == "cause"
            return not proves_network_fault
        if event.code in (codes.USER_EXCEPTION, codes.SIGKILL):
            return event.rank is None and bool(self._timed_out)
        if event.weight == "cause":
            return False
        if event.code == codes.NATIVE_CRASH:
            return _may_be_among(event.rank, self._aborting)
        return _may_be_among(event.rank, self._timed_out)


def _may_be_among(rank: int | None, ranks: set[int | None]) -> bool:
    if rank is None:
        return bool(ranks)
    return rank in ranks or None in ranks
