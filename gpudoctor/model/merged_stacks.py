"""A job's stacks, with the threads that stand in the same place counted once."""

from msgspec import Struct

from gpudoctor.model.findings import Result
from gpudoctor.model.process import Role
from gpudoctor.model.stacks import Frame


class StackGroup(Struct, kw_only=True):
    role: Role
    thread: str  # "main", or the threads' name.
    ranks: list[int]
    pids: list[int]
    hosts: list[str]
    thread_count: int
    code: str | None
    idle: bool  # A background thread of a library, or a worker that waits for work.
    frames: list[Frame]  # Innermost first.


class MergedStacks(Result, kw_only=True):
    ranks_seen: int = 0
    world_size: int | None = None
    groups: list[StackGroup] = []  # The odd ones first.
