"""What a piece of evidence can show by what it lacks."""

from typing import NamedTuple

from gpudoctor.model.evidence import Evidence


class Coverage(NamedTuple):
    # Every rank was looked for, so one that is absent is out of our reach. From files it may just be left out.
    ranks_sought: bool
    # Every process was watched, so one that did not move stood still. A dump shows a single moment.
    motion_measured: bool


def coverage_of(evidence: Evidence) -> Coverage:
    live = bool(evidence.window)
    return Coverage(ranks_sought=live, motion_measured=live)
