"""Score why-oom on faulty and healthy jobs that are drawn at random. Needs root and cgroups of version 1."""

import argparse
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.why_oom.draw import FRAMEWORKS, draw
from benchmarks.why_oom.score import score
from benchmarks.why_oom.trial import run_trial
from tests.support.frameworks import frameworks_python
from tests.support.pretend_gpu import MATRIX

LARGE_HEAP, EVERY = 2_000_000, 16


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.why_oom", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faulty", type=int, default=64)
    parser.add_argument("--healthy", type=int, default=32)
    parser.add_argument("--torch", nargs="+", default=list(MATRIX), help="releases for the pretend GPU")
    parser.add_argument("--at-once", type=int, default=4)
    parser.add_argument("--settle", type=float, default=0, help="more seconds before a look that forecasts")
    parser.add_argument("--keep", type=Path, help="a folder for the looks; those that it has are only scored")
    options = parser.parse_args()
    plans = draw(options.seed, options.faulty, options.healthy, options.torch)
    for plan in [plan for plan in plans if plan.has_holder][::EVERY]:
        plan.objects = LARGE_HEAP
    for plan in plans:
        plan.settle += options.settle if plan.lasts else 0
    python = frameworks_python() if any(plan.kind in FRAMEWORKS for plan in plans) else None
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(options.at_once) as pool:
        folder = (options.keep or Path(scratch)).absolute()
        folder.mkdir(exist_ok=True)
        stems = {folder / f"{number:03}": plan for number, plan in enumerate(plans)}
        todo = {stem: plan for stem, plan in stems.items() if not stem.with_suffix(".json").exists()}
        trials = {stem: pool.submit(run_trial, plan, stem, python) for stem, plan in todo.items()}
        for stem, trial in trials.items():
            if error := trial.exception():
                print(f"{stem.name} {stems[stem].kind} could not be run: {error}")
        score(folder)


if __name__ == "__main__":
    main()
