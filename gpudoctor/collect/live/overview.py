"""Whose each job is, how old it is and which GPUs it has, for the table of a node's jobs."""

import re
from collections.abc import Sequence

from gpudoctor.collect.live.targets import Targets
from gpudoctor.collect.node.holders import user_names
from gpudoctor.model.evidence import Evidence
from gpudoctor.model.gpus import Driver
from gpudoctor.model.job import Job, Overview
from gpudoctor.probes.gpu.nvml import SECONDS, read_driver
from gpudoctor.probes.proc.procfs import ProcFs

_GPU_NODE = re.compile(r"/dev/nvidia(\d+)")


def add_overviews(proc: ProcFs, targets: Targets, jobs: Sequence[Evidence]) -> None:
    """`jobs` has the evidence of each of the targets, in their order."""
    firsts = [targets.table[(job.ranks or list(job.places))[0]] for job in targets.jobs]
    names = user_names(first.uid for first in firsts)
    driver = read_driver(SECONDS)
    for evidence, job, first in zip(jobs, targets.jobs, firsts, strict=True):
        evidence.overview = Overview(
            pid=first.pid,
            program=evidence.program,
            user=None if first.uid is None else names.get(first.uid, str(first.uid)),
            age_seconds=first.age and round(first.age, 1),
            gpus=_gpus_with_a_context(job, driver) or _gpus_held_open(proc, job, driver),
        )


def _gpus_with_a_context(job: Job, driver: Driver) -> list[int]:
    return [gpu.index for gpu in driver.gpus if any(client.pid in job.places for client in gpu.clients or ())]


def _gpus_held_open(proc: ProcFs, job: Job, driver: Driver) -> list[int]:
    """For when NVML lists none of the job's pids. CUDA may open more GPUs than it uses."""
    links = (proc.link(pid, "fd", fd) or "" for pid in job.places for fd in proc.numbers(pid, "fd"))
    minors = {int(found[1]) for found in map(_GPU_NODE.match, links) if found}
    indices = {gpu.minor: gpu.index for gpu in driver.gpus}
    return sorted({indices.get(minor, minor) for minor in minors})
