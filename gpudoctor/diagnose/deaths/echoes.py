"""Tell a process's own failures from echoes: failures that only followed another."""

import re

from gpudoctor.causes import death_codes as codes
from gpudoctor.model.logs import Event


def own_failures(events: list[Event]) -> list[Event]:
    """Those of `events` that are nobody's echo, in their order."""
    bound_to_abort = {one.rank for one in events if one.weight == "timeout" or _announces_abort(one)} - {None}
    set_off = {event.echoes for event in events if event.echoes}
    earlier = _Reactions()
    failures = []
    for event in events:
        # The watchdog ends a rank by an abort, even where the file that shows it is read before the rank's log.
        if is_bare_abort(event) and event.rank in bound_to_abort:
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


def _announces_abort(event: Event) -> bool:
    """Whether a rank's watchdog says that it will end the process."""
    return event.weight == "echo" and not event.code and event.rank is not None and not event.fatal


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
        elif _announces_abort(event):
            self._aborting.add(event.rank)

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
