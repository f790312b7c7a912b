"""Find where one attempt ends and the next begins, in a log that holds several."""

from gpudoctor.readers.milestones import restart_notice, starts_job
from gpudoctor.readers.prefixes import Line, Speaker

# After one of these, the launcher is gone.
_FINAL = (
    "ChildFailedError",
    "CANCELLED AT",
    "exits with return code",
    "Exited with exit code",
    "Per user-direction",
    "mpirun noticed that",
    "SignalException",
    "ProcessRaisedException",
    "ProcessExitedException",
)


class Boundaries:
    """Positions at which attempts start. Nothing counts as a restart until something has failed."""

    def __init__(self) -> None:
        self.starts: list[int] = []
        self._failed = False
        self._over = False
        self._notices: set[str] = set()
        self._reported: dict[tuple[Speaker, str], int] = {}  # Where each torchrun last reported a failure.
        self._may_restart: int | None = None

    def failure(self) -> None:
        self._failed = True

    def progress(self) -> None:
        # By default torchrun restarts its workers without a word.
        if self._may_restart is not None:
            self._cut(self._may_restart)

    def line(self, line: Line, position: int) -> None:
        text = line.text
        if "failed (exitcode" in text:
            # The logger's stamp holds the agent's pid, which tells the agents of a job apart.
            stamp = line.whole.removesuffix(text).split()
            agent = line.speaker, stamp[-2] if len(stamp) > 1 else ""
            if agent in self._reported and (agent[1].isdecimal() or line.speaker.task is not None):
                self._cut(self._reported[agent])
            self._reported[agent] = self._may_restart = position + 1
        elif not self._failed:
            return
        elif any(mark in text for mark in _FINAL):
            self._over, self._may_restart = True, None
            self._reported.clear()
        elif (notice := restart_notice(text)) and notice not in self._notices:
            self._notices.add(notice)
            self._cut(position)
        elif (self._over or self._may_restart) and starts_job(text):
            self._cut(position)

    def _cut(self, position: int) -> None:
        if position > max(self.starts[-1:], default=0):
            self.starts.append(position)
        self._failed = self._over = False
        self._may_restart = None
        self._reported.clear()
