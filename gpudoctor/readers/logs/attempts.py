"""Find where one attempt ends and the next begins, in a log that holds several."""

import re
from collections.abc import Sequence

from gpudoctor.readers.logs.events import RawEvent
from gpudoctor.readers.logs.own_notices import RESTART_NOTICE
from gpudoctor.readers.logs.timeline import Timeline
from gpudoctor.readers.text.prefixes import LogLine, Speaker

# After one of these, the launcher is gone.
_FINAL = re.compile(
    "ChildFailedError|CANCELLED AT|exits with return code|Exited with exit code|Per user-direction"
    "|mpirun noticed that|SignalException|Process(?:Raised|Exited)Exception"
)
_START = re.compile(
    r"Setting OMP_NUM_THREADS environment|Starting elastic_operator|WORLD INFO DICT|Restoring states from"
    r"|[Rr]esum(?:ing|ed) (?:training )?from|Initializing distributed: GLOBAL_RANK: 0"
)
_RESTART = re.compile(
    rf"\d+/\d+ attempts left|will restart worker group|{RESTART_NOTICE}"
    r"|^\W*(?i:(?:starting |launching )?(?:attempt|restart)[ #]+\d+(?: ?(?:/|of) ?\d+)?(?:\W*$"
    r"|[:,]? \(?(?:start|on |at |job|resum)))"
    r"|(?i:restart[ _]count)\W{1,3}[1-9]\d*"
)
SKIM_MARKS = (
    _FINAL.pattern,
    _START.pattern,
    "attempts left|will restart worker group",
    r"(?i:attempt [#\d]|restart [#\d]|restart[ _]count)",
)
_PROGRESS_AFTER_THE_END = 500  # More lines than a rank's output buffer holds.


class Boundaries:
    """The positions at which attempts start. Nothing counts as a restart until something has failed."""

    def __init__(self, timeline: Timeline) -> None:
        self.starts: list[int] = []
        self._timeline = timeline
        self._over: int | None = None
        self._late_progress = 0
        self._notice: str | None = None
        self._reported: dict[tuple[Speaker, str], int] = {}  # Where each torchrun last reported a failure.
        self._may_restart: int | None = None

    def progress(self) -> None:
        self._late_progress += self._over is not None
        if self._may_restart is not None:  # By default torchrun restarts its workers without a word.
            self._cut(self._may_restart)
        elif self._over is not None and self._late_progress > _PROGRESS_AFTER_THE_END:
            self._cut(self._over)

    def feed(self, line: LogLine) -> bool:
        """Return whether an attempt may end or begin at this line."""
        text, position = line.text, self._timeline.position
        if "failed (exitcode" in text:
            # The logger's stamp holds the agent's pid, which tells the agents of a job apart.
            stamp = line.whole.removesuffix(text).split()
            agent = line.speaker, stamp[-2] if len(stamp) > 1 else ""
            if agent in self._reported and (agent[1].isdecimal() or line.speaker.task is not None):
                self._cut(self._reported[agent])
            self._reported[agent] = self._may_restart = position + 1
            return True
        if _FINAL.search(text, 0, 400):
            self._over, self._may_restart = position + 1, None
            self._reported.clear()
            return False
        if self._timeline.latest("failure") < max(self.starts[-1:], default=0):
            return False
        # Every node of a job prints the same notice.
        notice = found[0] if (found := _RESTART.search(text, 0, 300)) else self._notice
        if notice != self._notice or ((self._over or self._may_restart) and _START.search(text, 0, 300)):
            self._notice = notice
            self._cut(position)
            return True
        return False

    def _cut(self, position: int) -> None:
        if position > max(self.starts[-1:], default=0):
            self.starts.append(position)
        self._over = self._may_restart = None
        self._late_progress = 0
        self._reported.clear()


def is_late_output(before: Sequence[RawEvent], after: Sequence[RawEvent]) -> bool:
    """Whether what follows a boundary is no attempt, but only the exit of the process that raised before it.

    A process's buffered output follows its traceback, and may hold words such as "starting attempt 2".
    """
    if any(one.event.status for one in before) or not any(one.event.raised for one in before):
        return False
    return any(one.event.status for one in after) and not any(one.event.code for one in after)
