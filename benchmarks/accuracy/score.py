"""What counts as a right answer, and the tables of a run."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.accuracy.plan import DEATHS, Trial

TARGET_SHARE = 0.97

_CAUSES = {
    "sleep": "sleep",
    "file": "file-io",
    "socket": "network-io",
    "lock": "lock-wait",
    "child": "child-wait",
    "stop": "stopped",
    "exception": "user-exception",
    "segfault": "native-crash",
    "kill": "sigkill",
}
_PHASES = {"torch/utils/data/dataloader.py": "dataloader-wait", "torch/serialization.py": "checkpoint-wait"}


class Answer(NamedTuple):
    verdict: str
    cause: str | None
    culprits: list[int]


class Outcome(NamedTuple):
    kind: str
    trial: Trial
    stack: list[str]  # The calls that were under way when the fault struck, outermost first.
    answer: Answer
    verdict_after: str | None = None  # On the job once it moved again. None after a death.

    @property
    def expected(self) -> Answer:
        verdict = "failed" if self.trial.fault in DEATHS else "hung"
        return Answer(verdict, fair_cause(self.trial.fault, self.stack), [self.trial.rank])

    @property
    def right(self) -> bool:
        return self.answer == self.expected

    @property
    def blames_innocent(self) -> bool:
        return any(rank != self.trial.rank for rank in self.answer.culprits)


def fair_cause(fault: str, stack: list[str]) -> str:
    """Return the one cause that is right. A phase beats the wait under it, but not a stop or a death."""
    if fault == "stop" or fault in DEATHS:
        return _CAUSES[fault]
    phases = (code for call in stack for file, code in _PHASES.items() if file in call)
    return next(phases, _CAUSES[fault])


def meets_target(outcomes: list[Outcome]) -> bool:
    if any(one.blames_innocent or one.verdict_after == "hung" for one in outcomes):
        return False
    return sum(one.right for one in outcomes) >= TARGET_SHARE * len(outcomes)


def tables(outcomes: list[Outcome]) -> str:
    heading = _columns("", "right", "innocent blamed", "moving: hung", "moving: unclear")
    by_kind = _rows(outcomes, lambda one: one.kind)
    by_fault = _rows(outcomes, lambda one: one.trial.fault)
    return "\n".join([heading, *by_kind, "", *by_fault, "", _row("all", outcomes)])


def _rows(outcomes: list[Outcome], name_of: Callable[[Outcome], str]) -> list[str]:
    groups = defaultdict(list)
    for outcome in outcomes:
        groups[name_of(outcome)].append(outcome)
    return [_row(name, group) for name, group in sorted(groups.items())]


def _row(name: str, outcomes: list[Outcome]) -> str:
    right = sum(one.right for one in outcomes)
    moving = [one.verdict_after for one in outcomes if one.verdict_after]
    return _columns(
        name,
        f"{right} of {len(outcomes)} ({right / len(outcomes):.1%})",
        str(sum(one.blames_innocent for one in outcomes)),
        f"{moving.count('hung')} of {len(moving)}",
        f"{moving.count('unclear')} of {len(moving)}",
    )


def _columns(name: str, *figures: str) -> str:
    return name.ljust(20) + "".join(figure.rjust(21) for figure in figures)
