"""Which Slurm job a process belongs to.

A job's cgroup is named `job_ID`. From Slurm 26.05 on it is named by the job's SLUID instead, unless the site
sets CgroupJobIdPaths. The job id cannot be computed from a SLUID, so it has to be looked up.
"""

import re
from collections.abc import Iterable, Mapping

from gpudoctor.diagnose.processes.roles import slurm_job
from gpudoctor.model.process import Process

_JOB_FOLDER = re.compile(r"/job_(\d+)\b")
_SLUID_FOLDER = re.compile(r"/(s[0-9A-HJKMNP-TV-Z]{13})/step_")
_STEP_DAEMON_TITLE = re.compile(r"slurmstepd: \[(\d+)\.")


def sluid_of(process: Process) -> str | None:
    """The SLUID that names its cgroup, if one does."""
    found = _SLUID_FOLDER.search(process.cgroup or "")
    return found[1] if found else None


def jobs_of_step_daemons(daemons: Iterable[Process]) -> dict[str, str]:
    """Job ids by SLUID. A step's daemon runs as root in the job's cgroup, with the job id in its title."""
    jobs = {}
    for daemon in daemons:
        title = _STEP_DAEMON_TITLE.match(" ".join(daemon.command))
        sluid = sluid_of(daemon)
        if title and sluid and daemon.uid == 0:
            jobs[sluid] = title[1]
    return jobs


def job_of(process: Process, jobs_by_sluid: Mapping[str, str]) -> str | None:
    """Its job's id. The cgroup counts first: a job can change its environment, but cannot leave its cgroup."""
    if found := _JOB_FOLDER.search(process.cgroup or ""):
        return found[1]
    return jobs_by_sluid.get(sluid_of(process) or "") or slurm_job(process)
