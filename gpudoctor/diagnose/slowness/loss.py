"""One way in which a job loses time."""

from msgspec import Struct

from gpudoctor.causes.remedy import Circumstance
from gpudoctor.diagnose.slowness.estimates import Estimate
from gpudoctor.model.slowness import HotSpot

WORTH_REPORTING = 0.1  # The published studies of stragglers draw the line here too.


class Loss(Struct, kw_only=True):
    cause: str
    estimate: Estimate
    culprits: list[int] = []
    hot_spots: list[HotSpot] = []
    seen: list[str] = []
    inferred: list[str] = []
    doubt: str | None = None  # Why the time may not be lost after all.
    circumstances: set[Circumstance] = set()  # They choose the remedy.
    names: dict[str, str] = {}  # What the remedy's text may name.

    @property
    def share(self) -> float:
        return self.estimate.share
