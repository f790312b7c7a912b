"""What `reap` plans, and what came of it."""

from typing import Literal

from msgspec import Struct

from gpudoctor.model.endings import Outcome
from gpudoctor.model.findings import Exit, Result
from gpudoctor.model.process import Role


class Target(Struct, kw_only=True):
    pid: int
    start_ticks: int  # With the pid, this tells it from a later process.
    name: str
    role: Role
    user: str | None
    reason: str
    named: bool = False  # The user gave its pid, so it need not be a proven orphan.
    outcome: Outcome | Literal["planned"] = "planned"
    waits_on: str | None = None
    host: str | None = None

    @property
    def left(self) -> bool:
        return self.outcome in ("planned", "denied", "survived")


class Spared(Struct, kw_only=True):
    pid: int
    name: str | None = None
    reason: str
    command: str | None = None  # For a doubtful holder: what would end it.
    host: str | None = None


class Reaping(Result, kw_only=True):
    targets: list[Target] = []
    spared: list[Spared] = []
    expected_memory: int | None = None
    freed_memory: int | None = None
    blind: bool = False  # An orphan may be among the processes that we could not inspect.
    no_gpu: bool = False
    silent_hosts: list[str] = []  # Nodes that were asked and gave no answer.

    @property
    def exit_status(self) -> Exit:
        if any(target.left for target in self.targets):
            return Exit.PROBLEM
        return Exit.UNCLEAR if self.silent_hosts or (self.blind and not self.targets) else Exit.OK
