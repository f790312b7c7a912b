"""why-hang on every demo scenario that runs without a GPU."""

import subprocess

import msgspec

from benchmarks.measure import GPUDOCTOR, show
from gpudoctor.demo.launch import running
from gpudoctor.demo.scenarios import SCENARIOS
from gpudoctor.model.report import Report


def main() -> None:
    faulty, healthy = [], []
    for scenario in SCENARIOS.values():
        if not scenario.needs_gpu:
            with running(scenario) as pid:
                answer = subprocess.run([GPUDOCTOR, "why-hang", str(pid), "--json"], capture_output=True)
            (faulty if scenario.cause else healthy).append(
                (scenario, msgspec.json.decode(answer.stdout, type=Report))
            )
    for what, results in (
        ("culprit right", [tuple(report.culprit_ranks) == scenario.culprits for scenario, report in faulty]),
        ("cause right", [report.cause == scenario.cause for scenario, report in faulty]),
        ("false alarms", [report.verdict == "hung" for _, report in healthy]),
    ):
        show(
            f"demo scenarios: {what}",
            100 * sum(results) / len(results),
            "%",
            detail=f"{sum(results)} of {len(results)}",
        )


if __name__ == "__main__":
    main()
