"""The processes of one job on one node."""

from typing import NamedTuple

from msgspec import Struct

from gpudoctor.model.process import Role


class Placement(NamedTuple):
    role: Role
    rank: int | None  # A worker or child carries its rank's number.


class Job(Struct, kw_only=True):
    places: dict[int, Placement]  # By pid: the ranks, all that they started, and their launcher.
    world_size: int | None = None
    key: str | None = None  # Equal on all nodes of the job.
    numbered_by_launcher: bool = True  # False where the ranks' numbers are only their order of birth.
    gone_ranks: list[int] = []

    @property
    def ranks(self) -> list[int]:
        """The pids of the ranks."""
        return [pid for pid, place in self.places.items() if place.role == "rank"]


class Overview(Struct, kw_only=True):
    """What tells a job from the others on its node."""

    pid: int  # Of its first rank, or failing that of another of its processes.
    program: str | None = None
    user: str | None
    age_seconds: float | None
    gpus: list[int]
