"""Inject random faults into healthy torch jobs, and score gpudoctor's answers. Needs root."""

import argparse
import secrets
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.accuracy.plan import FAULTS, KINDS, draw
from benchmarks.accuracy.score import TARGET_SHARE, meets_target, tables
from benchmarks.accuracy.trials import run_series
from tests.support.pretend_gpu import Unavailable, pretend_torch
from tests.support.sandbox import can_sandbox


def main() -> None:
    options = _options()
    if not can_sandbox():
        sys.exit("accuracy needs root, to make namespaces and device nodes")
    kinds = [kind for kind in KINDS if not options.kind or kind.name in options.kind]
    try:
        for kind in kinds:
            if kind.release:
                pretend_torch(kind.release)  # A first use downloads, which the sandbox could not.
    except Unavailable as error:
        sys.exit(f"{error}; choose the gloo jobs with --kind")
    misses = options.misses.absolute() / str(options.seed)
    print(f"seed {options.seed}, {options.trials} trials; misses are kept in {misses}", flush=True)

    start = time.monotonic()
    plan = draw(options.seed, options.trials, kinds, options.fault or FAULTS)
    with ProcessPoolExecutor(options.at_once) as pool:
        runs = [pool.submit(run_series, series, misses) for series in plan]
    outcomes = [outcome for run in runs for outcome in run.result()]
    if outcomes:
        print(f"\n{tables(outcomes)}\n")
    if len(outcomes) < options.trials:
        sys.exit(f"only {len(outcomes)} of {options.trials} trials ran, because a job broke down")
    target = f"{TARGET_SHARE:.0%} right, no innocent rank blamed, no moving job called hung"
    result = "met" if meets_target(outcomes) else "MISSED"
    print(f"target ({target}): {result}; seed {options.seed}, {time.monotonic() - start:.0f} s")


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("--seed", type=int, default=secrets.randbits(32), help="default: a fresh one")
    parser.add_argument("--trials", type=_positive, default=300, help="default: %(default)s")
    parser.add_argument(
        "--kind", action="append", choices=[kind.name for kind in KINDS], help="run only these jobs"
    )
    parser.add_argument("--fault", action="append", choices=FAULTS, help="inject only these faults")
    parser.add_argument("--at-once", type=_positive, default=3, help="jobs at a time; default: %(default)s")
    parser.add_argument("--misses", type=Path, default=Path("build/accuracy"), help="default: %(default)s")
    return parser.parse_args()


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


if __name__ == "__main__":
    main()
