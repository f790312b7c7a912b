"""Stopped processes in the output of `ps` or `top`, which people paste beside their dumps."""

_STATE_COLUMNS = ("STAT", "S", "STATE")


class ProcessTable:
    def __init__(self) -> None:
        self.stopped: set[int] = set()
        self._columns: tuple[int, int] | None = None  # Of the pid and the state, while a table lasts.

    def feed(self, text: str) -> None:
        if "PID " in text and "PID" in (names := text.split()):
            state = next((names.index(name) for name in _STATE_COLUMNS if name in names), None)
            self._columns = None if state is None else (names.index("PID"), state)
        elif self._columns:
            cells = text.split()
            pid, state = self._columns
            if len(cells) <= max(pid, state) or not cells[pid].isdecimal() or len(cells[pid]) > 7:
                self._columns = None
            elif cells[state].startswith("T"):
                self.stopped.add(int(cells[pid]))
