"""Count the looks that call a healthy or idle job hung, and time how far a look outlasts its window. Needs root."""

import contextlib
import ctypes
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.healthy_jobs import JOBS, PRELUDE
from benchmarks.measure import GPUDOCTOR, run_once, show
from gpudoctor.collect.live.observe import DEFAULT_WINDOW, Look, observe
from gpudoctor.collect.saved import save_evidence
from gpudoctor.demo.launch import job, torchrun
from gpudoctor.diagnose.verdict.judge import judge, most_urgent

LOOKS = 500
JOBS_AT_ONCE = 5
LONGEST_REST_SECONDS = 1.5
TIMED_JOBS = ("multiprocessing.Pool", "a client of a busy server", "an idle notebook", "DDP with slow input")
TIMED_ROUNDS = 5
_CLONE_NEWNET = 0x40000000


def enter_own_network() -> None:
    if ctypes.CDLL(None).unshare(_CLONE_NEWNET):
        sys.exit("This benchmark needs root, to give each job a network of its own.")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def started(source: str, ranks: int, folder: Path) -> contextlib.AbstractContextManager[int]:
    folder.mkdir()
    (folder / "train.py").write_text(PRELUDE + source)
    launcher = torchrun(ranks) if ranks else [sys.executable]
    return job([*launcher, str(folder / "train.py")], folder, ranks or 1)


@contextlib.contextmanager
def running(name: str) -> Iterator[int]:
    program = JOBS[name]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        if program.beside:
            stack.enter_context(started(program.beside, 0, Path(folder, "beside")))
        yield stack.enter_context(started(program.source, program.ranks, Path(folder, "job")))


def verdicts_on(name: str) -> Counter[str]:
    """Look as `why-hang PID` does, at random moments. The evidence of the last false alarm is kept."""
    rests, verdicts = random.Random(name), Counter[str]()
    with running(name) as pid:
        for _ in range(LOOKS // len(JOBS)):
            time.sleep(rests.uniform(0, LONGEST_REST_SECONDS))
            jobs = observe(pid, Look())
            verdict = most_urgent([judge(one) for one in jobs]).verdict
            verdicts[verdict] += 1
            if verdict in ("hung", "failed"):
                save_evidence(Path(tempfile.gettempdir(), f"false alarm on {name}.json"), jobs)
    print(f"{name:36}{dict(verdicts)}", flush=True)
    return verdicts


def overruns_on(name: str) -> list[float]:
    """The seconds that the whole command takes beyond its window, start-up included."""
    with running(name) as pid:
        command = [GPUDOCTOR, "why-hang", str(pid), "--window", str(DEFAULT_WINDOW)]
        return [run_once(command).seconds - DEFAULT_WINDOW for _ in range(TIMED_ROUNDS)]


def main(names: list[str]) -> None:
    with ProcessPoolExecutor(JOBS_AT_ONCE, initializer=enter_own_network) as pool:
        verdicts = sum(pool.map(verdicts_on, names), Counter[str]())
        # One at a time, so that no other job competes for the CPU.
        timed = (pool.submit(overruns_on, name).result() for name in names if name in TIMED_JOBS)
        overruns = [seconds for one in timed for seconds in one]
    alarms = verdicts["hung"] + verdicts["failed"]
    detail = f"{verdicts.total()} looks: {dict(verdicts)}"
    show("why-hang: healthy jobs called hung or failed", alarms, "", at_most=0, detail=detail)
    if overruns:
        detail = f"median {statistics.median(overruns):.2f} s of {len(overruns)} looks"
        show("why-hang: longest time beyond its window", max(overruns), " s", at_most=1, detail=detail)
    sys.exit(bool(alarms))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as packages:
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--target", packages, "ipykernel"]
        subprocess.run(install, check=True)
        os.environ["PYTHONPATH"] = packages
        main(sys.argv[1:] or list(JOBS))
