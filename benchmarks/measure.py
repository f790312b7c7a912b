"""Time commands side by side, and print ratios."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

GPUDOCTOR = str(Path(sys.executable).with_name("gpudoctor"))


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # Peak resident memory of the largest process.


def run_once(command: list[str]) -> Cost:
    start = time.perf_counter()
    child = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    with child.stdout as output:  # grep stops at its first match when it writes to /dev/null.
        while output.read(1 << 16):
            pass
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    return Cost(time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6)


def compare(commands: dict[str, list[str]], rounds: int = 5) -> dict[str, Cost]:
    """Median time and peak memory of each command. They take turns, so that all meet the same noise."""
    costs: dict[str, list[Cost]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            costs[name].append(run_once(command))
    return {
        name: Cost(statistics.median(cost.seconds for cost in runs), max(cost.megabytes for cost in runs))
        for name, runs in costs.items()
    }


def show(what: str, value: float, unit: str = "x", *, at_most: float | None = None, detail: str = "") -> None:
    """Print one figure, with its target if it has one."""
    target = (
        "" if at_most is None else f"  target {at_most:g}{unit}: {'met' if value <= at_most else 'MISSED'}"
    )
    print(f"{what:62}{value:8.2f}{unit}{target}{f'  ({detail})' if detail else ''}", flush=True)
