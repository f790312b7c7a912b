"""Ask Slurm about a job."""

import os
import re

from gpudoctor.model.cluster import SlurmJob
from gpudoctor.model.errors import UserError
from gpudoctor.model.wording import listing
from gpudoctor.probes.programs import run_program
from gpudoctor.readers.hostlist import expand_hosts
from gpudoctor.readers.procfs import text

_SECONDS = 15.0
_JOB_ID = re.compile(r"[0-9]{1,12}(?:[_+][0-9]{1,9})?")
_ON_NODES = ("RUNNING", "SUSPENDED", "COMPLETING", "STOPPED", "SIGNALING")
_STILL_NEEDED = ("SLURM_CONF", "SLURM_JWT", "SLURM_CLUSTERS")


class JobOver(UserError):
    """The job holds no nodes."""


class NoSlurm(UserError):
    """A Slurm command is missing, fails or does not answer."""


def clean_environment() -> dict[str, str]:
    """Ours, without the variables that Slurm's commands read as options."""
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_STILL_NEEDED) or not name.startswith(("SLURM_", "SRUN_", "SQUEUE_", "SACCT_"))
    }


def check_job_id(job: str) -> None:
    if not _JOB_ID.fullmatch(job):
        raise UserError(
            f"'{job}' is not a Slurm job id", "give one as squeue shows it, such as 4242 or 4242_7"
        )


def ask_slurm(*argv: str) -> str:
    """The command's output, which is empty for a job that Slurm has forgotten."""
    try:
        status, stdout, stderr = run_program(argv, _SECONDS, clean_environment())
    except OSError as error:
        raise NoSlurm(
            f"cannot run {argv[0]} ({error.strerror})", "run this where Slurm is, or give --hosts"
        ) from error
    if status == 0 or b"Invalid job id" in stderr:
        return text(stdout)
    said = " ".join(text(stderr).strip().splitlines()[-1:])
    why = f"gave no answer within {_SECONDS:g} s" if status is None else f"failed ({said})"
    raise NoSlurm(f"{argv[0]} {why}", "check the controller with `scontrol ping`, or give --hosts")


def running_job(job: str) -> SlurmJob:
    check_job_id(job)
    output = ask_slurm("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%i|%A|%T|%U|%N")
    rows = [row for line in output.splitlines() if len(row := line.strip().split("|")) == 5]
    live = [row for row in rows if row[2] in _ON_NODES and row[4]]
    if len(live) > 1:
        live = [row for row in live if row[0] == job] or live
    if len(live) > 1:
        raise UserError(
            f"Slurm job {job} has several parts", f"name one of {listing(row[0] for row in live)}"
        )
    if live:
        _, number, state, uid, hosts = live[0]
        return SlurmJob(
            number, int(uid) if uid.isdecimal() else None, expand_hosts(hosts), state == "COMPLETING"
        )
    if rows and rows[0][2] in ("PENDING", "CONFIGURING"):
        raise JobOver(f"Slurm job {job} has not started", "wait until it runs")
    state = f"has ended ({rows[0][2]})" if rows else "is not in the queue"
    raise JobOver(
        f"Slurm job {job} {state}", f"for a job that has died, run `gpudoctor explain --slurm-job {job}`"
    )


def has_ended(job: str) -> bool:
    try:
        return running_job(job).ending
    except UserError as error:
        return isinstance(error, JobOver)
