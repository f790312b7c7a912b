"""How long a job has stood still, across many looks."""

from typing import Literal

from msgspec import Struct

# `phase` is a checkpoint or a compile that still moves; `prompt` is a question on a terminal.
StallState = Literal["hung", "unclear", "suspended", "prompt", "phase"]


class Stall(Struct, frozen=True, kw_only=True):
    state: StallState | None = None  # None: the job is making progress.
    seconds: float = 0.0  # Since it last made progress.
    hung_seconds: float = 0.0  # For which every look said `hung`, with nothing changing in between.
    quiet_seconds: float = 0.0  # Since the last sign of work in any process, thread or output.
    last_work: str | None = None  # That sign, in words.
