"""What became of a process that we tried to end."""

from typing import Literal

from msgspec import Struct

# `gone`: it had ended before we signalled it. `denied`: we may not signal it.
Outcome = Literal["terminated", "killed", "gone", "denied", "survived"]


class Ending(Struct, kw_only=True):
    pid: int
    outcome: Outcome
    waits_on: str | None = None  # For a survivor: its state, and where in the kernel it is stuck.

    @property
    def ended(self) -> bool:
        return self.outcome not in ("denied", "survived")
