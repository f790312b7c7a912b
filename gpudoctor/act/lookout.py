"""Look at a job again and again, from a helper process, so that no signal has to wait for a look."""

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, Pipe
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from gpudoctor.diagnose.patience import main_job
from gpudoctor.injob.kernel import PR_SET_NAME, prctl
from gpudoctor.model.errors import UserError
from gpudoctor.model.evidence import Evidence
from gpudoctor.model.findings import Gap
from gpudoctor.model.report import Report
from gpudoctor.probes.deadline import die_with_parent

if TYPE_CHECKING:
    from gpudoctor.collect.live import Look

_SHORTEST_WINDOW = 1.0
_HASTE = 6  # A hung job loses nothing by being looked at more often.

Observer = Callable[["Look"], list[Evidence]]


class Sighting(NamedTuple):
    at: float
    report: Report
    evidence: Evidence | None

    @property
    def window(self) -> float:
        return (self.evidence and self.evidence.window) or 0.0


class Lookout:
    def __init__(self, observe: Observer, pause: float) -> None:
        self.pause = pause
        self._sightings, sender = Pipe(duplex=False)
        self.pid = os.fork()
        if self.pid == 0:
            _serve(observe, pause, sender)
        sender.close()

    def news(self) -> Iterator[Sighting]:
        with contextlib.suppress(EOFError, OSError):  # The helper has died.
            while self._sightings.poll():
                yield self._sightings.recv()


def _serve(observe: Observer, pause: float, sender: Connection) -> NoReturn:
    try:
        die_with_parent()
        prctl(PR_SET_NAME, b"gpudoctor-watch")
        os.setpgid(0, 0)  # Out of reach of the terminal's signals.
        null = os.open(os.devnull, os.O_RDWR)
        for stream in (0, 1, 2):
            os.dup2(null, stream)
        time.sleep(pause)
        for sighting in _sightings(observe, pause):
            sender.send(sighting)
    finally:
        os._exit(0)


def _sightings(observe: Observer, pause: float) -> Iterator[Sighting]:
    # Loaded here, so that the job's start does not wait for it.
    from gpudoctor.collect.live import DEFAULT_WINDOW, Look
    from gpudoctor.collect.watch import StallClock
    from gpudoctor.diagnose.verdict import judge

    clocks: dict[str | None, StallClock] = defaultdict(StallClock)
    window = min(DEFAULT_WINDOW, max(_SHORTEST_WINDOW, pause))
    suspect = False
    while True:
        try:
            # A signal disturbs, so even without ptrace only a job that seems hung is asked for its stacks.
            jobs = observe(Look(window=window, stacks="fallback" if suspect else "py-spy"))
            reports = [judge(job) for job in jobs]
            report = main_job(reports)
            evidence = jobs[reports.index(report)]
            clocks[evidence.job].update(evidence, report)
        except Exception as error:  # Whatever goes wrong in a look, the job must not pay for it.
            time.sleep(window)
            report, evidence = _unseen(error), None
        suspect = report.verdict == "hung"
        yield Sighting(time.monotonic(), report, evidence)
        time.sleep(pause / _HASTE if suspect else pause)


def _unseen(error: Exception) -> Report:
    why = error.problem if isinstance(error, UserError) else f"internal error ({error!r})"
    return Report(
        verdict="unclear", headline=why, gaps=[Gap("the job", why, "see what `gpudoctor why-hang` says")]
    )
