"""Find out on a node which Slurm jobs its cgroups stand for, without asking the controller."""

import os
from collections.abc import Iterable

from gpudoctor.diagnose.processes.slurm_jobs import jobs_of_step_daemons, sluid_of
from gpudoctor.model.process import Process
from gpudoctor.probes.proc.procfs import ProcFs


def find_jobs_by_sluid(proc: ProcFs, processes: Iterable[Process]) -> dict[str, str]:
    """Job ids by SLUID. Nothing is read unless one of `processes` is in a cgroup named that way."""
    if not any(map(sluid_of, processes)):
        return {}
    daemons = [process for process in proc.table().values() if process.name == "slurmstepd"]
    proc.describe(daemons)
    return _own_job() | jobs_of_step_daemons(daemons)


def _own_job() -> dict[str, str]:
    """Slurm gives both ids to a step and to the epilog, by which time the job's daemons have gone."""
    sluid, job = os.environ.get("SLURM_JOB_SLUID"), os.environ.get("SLURM_JOB_ID")
    return {sluid: job} if sluid and job else {}
