"""Which ranks a failure is pinned on, and which ranks stand out by their silence."""

import re

from gpudoctor.causes.deaths import EXPLAINS, NOBODYS_FAULT
from gpudoctor.model.logs import Event, LogFacts
from gpudoctor.model.wording import rank_list

# These strike a whole node or job, and torchrun ends the slower ranks before they can say so.
_SHARED_SETUP = ("driver-mismatch", "cuda-root-missing", "arch-mismatch", "duplicate-gpu")
_KILLED = ("sigkill", "native-crash")


def same_failure(one: Event, other: Event) -> bool:
    if one.code == other.code == "user-exception":
        return _wording(one) == _wording(other)
    return one.code == other.code


def culprits(
    root: Event, failures: list[Event], events: list[Event], log: LogFacts
) -> tuple[list[int], list[str]]:
    """The ranks that died of `root`, and what we had to infer to name them."""
    if root.code in NOBODYS_FAULT:
        return [], []
    effects = EXPLAINS.get(root.code or "", frozenset()) - NOBODYS_FAULT
    alike = [event for event in (root, *failures) if same_failure(event, root)]
    ranks = _ranks(alike) or _ranks([event for event in failures if event.code in effects])
    inferred = []
    if not ranks and (ranks := _by_exit_status(root, alike, events)):
        inferred.append("the error names no rank; this is the rank that the launcher saw exit by itself")
    spared = (
        _ranks([event for event in events if event.weight == "timeout" or event.code == "peer-died"]) - ranks
    )
    everyone = ranks >= {*log.ranks, *range(max(ranks, default=0))}
    if root.code in _SHARED_SETUP and not spared:
        return [], []
    if len(ranks) > 1 and everyone:
        return [], ["every rank in the log failed in the same way, so none is singled out"]
    return sorted(ranks), inferred


def _by_exit_status(root: Event, alike: list[Event], events: list[Event]) -> set[int]:
    """Before a process group exists, and in old versions of torch, errors carry no rank."""
    exits = [event for event in events if event.status and event.fatal and event.status != -15]
    if root.code in _KILLED or root.kernel:
        return set()
    if root.repeats > 1 and (root.fatal or not root.raised) and root.code == "user-exception":
        return set()  # Several ranks met it, and the launcher only saw the quickest. One may print it twice.
    if any(
        event.rank is None and event.code and not same_failure(event, root) and event.raised and event.fatal
        for event in events
    ):
        return set()  # Some other nameless rank failed too, and the exit may be that one's.
    spoken = _ranks([event for event in events if event.status is None and event.code])
    ranks = _ranks([event for event in exits if event.status != -9]) - spoken
    return ranks if len(ranks) == 1 else set()


def victims(events: list[Event], guilty: list[int]) -> list[int]:
    echoes = [event for event in events if event.code and event.weight in ("timeout", "echo")]
    return sorted(_ranks(echoes) - set(guilty))


def silent(symptom: Event, events: list[Event], log: LogFacts) -> tuple[list[int], list[str]]:
    """The ranks that the others waited for, where the log leaves no doubt, and what we had to infer."""
    if named := next((event.named for event in reversed(events) if event.named), None):
        return sorted(set(named)), []
    reports = [event for event in events if event.code and event.weight in ("timeout", "echo")]
    reporters = _ranks(reports) | set(log.waiting)
    if not reporters or any(event.rank is None and event.raised and event.frame for event in reports):
        return [], []  # A report without a rank may be the silent one's.
    if symptom.code == "peer-died":
        # A rank that the launcher had to end was alive, so it is not the one whose connections closed.
        gone = sorted(_ranks([event for event in events if event.status and event.fatal]) - reporters)
        return (gone, [f"{rank_list(gone)} exited without a word"]) if len(gone) == 1 else ([], [])
    if symptom.code == "collective-timeout" and (quiet := sorted(_quiet(reporters, log))):
        return quiet, [f"only {rank_list(quiet)} reported no timeout, and so never entered the collective"]
    return [], []


def _quiet(reporters: set[int], log: LogFacts) -> set[int]:
    """The launcher ends ranks before all of them have timed out, so only a few may be silent."""
    covered = reporters.union(log.ranks)
    span = range(min(covered), max(covered) + 1)
    if log.world_size == len(covered) + 1:
        span = range(log.world_size)
    if len(span) > len(covered):
        # One hole among ranks that fill whole nodes is a rank that said nothing. More make an excerpt.
        whole = len(span) == log.world_size or span.start % 4 == len(span) % 4 == 0
        return set(span) - covered if whole and len(span) - 1 == len(reporters) > 1 else set()
    quiet = covered - reporters
    if span.start > 0 or (log.world_size or 0) > len(span):  # The culprit may be out of sight.
        return quiet if len(quiet) == 1 and len(reporters) > 2 else set()
    return quiet if len(quiet) == 1 or 3 * len(quiet) <= len(reporters) else set()


def _ranks(events: list[Event]) -> set[int]:
    return {event.rank for event in events if event.rank is not None}


def _wording(event: Event) -> str:
    return re.sub(r"\d+|'[^']*'", "", event.detail)[:40]
