"""`fds` and `check` on many nodes."""

from gpudoctor.collect.cluster.fleet import Fleet
from gpudoctor.diagnose.cluster.join_results import join_checkups, join_holders
from gpudoctor.model.checkup import Check, Checkup
from gpudoctor.model.cluster import CheckNode, FindHolders
from gpudoctor.model.holders import Holders, Selection
from gpudoctor.probes.gpu.nvml import extra_seconds

_SECONDS_FOR_HOLDERS = 15.0
_SECONDS_TO_CHECK = 25.0  # Beyond the time for watching a stall.


def find_fleet_holders(
    fleet: Fleet, selection: Selection, user: str | None
) -> tuple[Holders, dict[str, Holders]]:
    """All nodes' together, and each one's."""
    answers = fleet.ask(FindHolders(selection, user), Holders, _SECONDS_FOR_HOLDERS + extra_seconds())
    joined = join_holders(answers, fleet.by_hand)
    joined.gaps += fleet.gpu_gaps
    joined.blind |= bool(fleet.gpu_gaps)
    return joined, answers.by_host


def check_fleet(fleet: Fleet, hang_after: float, watch: float) -> Checkup:
    seconds = _SECONDS_TO_CHECK + extra_seconds() + min(hang_after, watch)
    answers = fleet.ask(CheckNode(hang_after, watch), Checkup, seconds)
    joined = join_checkups(answers, fleet.by_hand)
    if fleet.gpu_gaps:
        joined.checks.append(Check.of("driver", "", gaps=fleet.gpu_gaps))
        joined.gaps += fleet.gpu_gaps
    return joined
