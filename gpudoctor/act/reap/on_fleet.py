"""Reap on many nodes. We only gather the plan: each node proves its own part again before it signals."""

from msgspec.structs import replace

from gpudoctor.collect.cluster.fleet import Fleet
from gpudoctor.diagnose.cluster.join_results import join_reapings
from gpudoctor.model.cluster import Answers, CarryOut, PlanReaping
from gpudoctor.model.holders import Selection
from gpudoctor.model.reaping import Reaping

_SECONDS_TO_PLAN = 20.0
_SECONDS_TO_REAP = 30.0  # Beyond the grace.


class FleetReaping:
    def __init__(self, fleet: Fleet, selection: Selection, user: str | None) -> None:
        fleet.check_one_node_for(selection.pids)
        self._fleet = fleet
        self._plans = fleet.ask(PlanReaping(selection, user), Reaping, _SECONDS_TO_PLAN).each_node_once()
        self.plan = join_reapings(self._plans, fleet.by_hand)

    def carry_out(self, grace: float) -> Reaping:
        """The targets on a node that falls silent stay `planned`: we cannot know what became of them."""
        plans = {host: plan for host, plan in self._plans.by_host.items() if plan.targets}

        def share(host: str) -> CarryOut:
            return CarryOut(
                Reaping(targets=plans[host].targets, expected_memory=plans[host].expected_memory), grace
            )

        done = self._fleet.ask(share, Reaping, grace + _SECONDS_TO_REAP, hosts=plans)
        results = {host: _after(plan, done.by_host.get(host)) for host, plan in self._plans.by_host.items()}
        return join_reapings(Answers(results, self._plans.silent | done.silent), self._fleet.by_hand)


def _after(plan: Reaping, result: Reaping | None) -> Reaping:
    if result is None:
        return plan
    return replace(result, spared=plan.spared + result.spared, gaps=plan.gaps + result.gaps, blind=plan.blind)
