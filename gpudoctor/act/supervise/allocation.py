"""A Slurm allocation as the site of a supervised job, whose ranks may run on any of its nodes."""

import contextlib
from collections.abc import Iterator

import psutil
from msgspec.structs import replace

from gpudoctor.act.supervise.job_environment import supervisor_mark
from gpudoctor.act.supervise.this_node import ThisNode
from gpudoctor.collect.cluster.fleet import fleet_of
from gpudoctor.collect.cluster.observe import observe_fleet
from gpudoctor.collect.live.observe import Look
from gpudoctor.diagnose.cluster.join_results import fold_gaps
from gpudoctor.diagnose.verdict.judge import judge
from gpudoctor.frameworks import slurm
from gpudoctor.injob.children import Children
from gpudoctor.injob.signals import Signals
from gpudoctor.model.cluster import Answers, ReadGpus, Sweep, Swept
from gpudoctor.model.errors import UserError
from gpudoctor.model.evidence import Evidence
from gpudoctor.model.gpus import Gpu
from gpudoctor.model.hosts import host_list
from gpudoctor.model.supervision import Notice
from gpudoctor.model.wording import count, listing
from gpudoctor.probes.deadline import NoAnswer, in_child
from gpudoctor.probes.gpu.nvml import extra_seconds
from gpudoctor.probes.remote.slurm import allocated_job

_SECONDS_FOR_GPUS = 5.0
_SECONDS_TO_SWEEP = 45.0
_SECONDS_WHEN_STOPPING = 8.0


class Allocation(ThisNode):
    def __init__(self, children: Children, signals: Signals) -> None:
        job = allocated_job()
        self._fleet = fleet_of(job)
        self._sweep = Sweep(job.id, supervisor_mark(), self._fleet.slurm_components)
        self._swept: Answers[Swept] = Answers()
        super().__init__(children, signals)

    def look(self, job: int, how: Look) -> list[Evidence]:
        """Look at this node, and at the others only if it cannot vouch for the job.

        Each look at the others costs a step, and Slurm allows a job only so many.
        """
        here: list[Evidence] = []
        with contextlib.suppress(UserError):  # No rank runs here.
            here = super().look(job, how)
        if _vouches(here, job):
            return here
        jobs, gaps = observe_fleet(self._fleet, None, how, self._sweep.supervisor)
        if not any(job.joiners or any(one.role == "rank" for one in job.members) for job in jobs):
            why = f"{gaps[0].what}: {gaps[0].why}" if gaps else "no training process of it runs on any node"
            raise UserError(why, "see what `gpudoctor why-hang --slurm-job` says")
        return jobs

    def _end_processes(self) -> str | None:
        obstacle = super()._end_processes()
        if self._signals.stop:
            with contextlib.suppress(NoAnswer):
                in_child(self._sweep_nodes, _SECONDS_WHEN_STOPPING)
            return obstacle
        self._swept = self._sweep_nodes()
        for host, swept in self._swept.by_host.items():
            if swept.survivors:
                return f"pid {listing(swept.survivors)} on {host} survived SIGKILL and may still hold a GPU"
        # One that has never answered may merely lack gpudoctor.
        lost = fold_gaps((host, gap) for host, gap in self._swept.silent.items() if host in self._at_start)
        return obstacle or next((f"{gap.what} no longer answers ({gap.why})" for gap in lost), None)

    def end_orphans(self) -> Iterator[Notice]:
        yield from super().end_orphans()
        self._swept = self._fleet.ask(replace(self._sweep, only_orphans=True), Swept, _SECONDS_TO_SWEEP)

    def ended_elsewhere(self) -> Iterator[Notice]:
        if ended := {host: swept.ended for host, swept in self._swept.by_host.items() if swept.ended}:
            total = count(sum(map(len, ended.values())), "process", "processes")
            yield Notice(f"ended {total} that the attempt had left on {host_list(ended)}")
        if spared := [host for host, swept in self._swept.by_host.items() if swept.spared]:
            yield Notice(f"processes of the job still run on {host_list(spared)}")
        for gap in fold_gaps(self._swept.silent.items()):
            yield Notice(f"could not clear up on {gap.what} ({gap.why}); {gap.fix}")

    def await_gpus(self) -> Iterator[Notice]:
        for gap in self._fleet.gpu_gaps:
            yield Notice(f"could not tell {gap.what} ({gap.why})")
        yield from super().await_gpus()

    def _read_gpus(self) -> dict[str, list[Gpu]]:
        hosts = [host for host in self._fleet.hosts if host not in self._swept.silent]
        seconds = _SECONDS_FOR_GPUS + extra_seconds()
        return self._fleet.ask(ReadGpus(), list[Gpu], seconds, hosts=hosts).by_host

    def _sweep_nodes(self) -> Answers[Swept]:
        return self._fleet.ask(self._sweep, Swept, _SECONDS_TO_SWEEP)


def _vouches(here: list[Evidence], job: int) -> bool:
    """Whether what this node shows is enough: the job is moving, or all of it is here."""
    reports = [judge(evidence) for evidence in here]
    if not reports:
        return False
    if all(report.verdict == "progressing" for report in reports):
        return True
    return all(report.ranks_seen == report.world_size for report in reports) and not _runs_srun(job)


def _runs_srun(job: int) -> bool:
    """Whether it is srun or has started one. If that cannot be told, it may have."""
    with contextlib.suppress(psutil.Error):
        top = psutil.Process(job)
        return any(process.name() == slurm.CLIENT for process in (top, *top.children(recursive=True)))
    return True
