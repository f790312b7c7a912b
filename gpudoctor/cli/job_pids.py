"""The hidden command that shell completion calls."""

import contextlib

from gpudoctor.collect.live.targets import find_targets
from gpudoctor.probes.deadline import NoAnswer, in_child
from gpudoctor.probes.proc.procfs import ProcFs

EXAMPLES: list[str] = []

_SECONDS = 2.5  # Somebody has pressed Tab, and would rather type the pid than wait longer.


def command() -> None:
    """Print `PID<tab>WHAT` for each training job's launcher and ranks."""
    with contextlib.suppress(NoAnswer, OSError):
        print(in_child(_describe_jobs, _SECONDS), end="")


def _describe_jobs() -> str:
    # No name or command line: a job chooses those, and this text goes to a shell.
    return "".join(
        f"{pid}\t{place.role}{'' if place.rank is None else f' {place.rank}'} of job {number}\n"
        for number, job in enumerate(find_targets(ProcFs(), None).jobs, start=1)
        for pid, place in sorted(job.places.items())
        if place.role in ("launcher", "rank")
    )
