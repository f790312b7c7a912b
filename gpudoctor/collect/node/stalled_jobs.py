"""Look for hung jobs, for `check`."""

import time

from gpudoctor.collect.live.observe import Look, observe_targets
from gpudoctor.collect.live.targets import Targets, find_targets
from gpudoctor.collect.live.watch import watch
from gpudoctor.diagnose.node.stalled_jobs import judge_jobs, worth_watching
from gpudoctor.diagnose.processes.tree import ProcessTree
from gpudoctor.model.checkup import Check
from gpudoctor.model.evidence import Evidence
from gpudoctor.probes.proc.procfs import ProcFs


def check_jobs(hang_after: float, seconds: float, own_pid: int) -> Check:
    """A job that stands still is watched until `hang_after`, if that takes no more than `seconds`."""
    proc, stop = ProcFs(), time.monotonic() + seconds
    targets = Targets([], {}, [])

    def look(_: object) -> list[Evidence]:
        nonlocal targets
        targets = _targets(proc, own_pid)
        return observe_targets(proc, targets, Look())

    for watched in watch(look):
        pids = [(job.ranks or list(job.places))[0] for job in targets.jobs]
        reports = {pid: one.report for pid, one in zip(pids, watched, strict=True)}
        if not worth_watching(reports.values(), hang_after, stop - time.monotonic()):
            break
    return judge_jobs(reports, targets.gaps, hang_after)


def _targets(proc: ProcFs, own_pid: int) -> Targets:
    """Without the Python in which the CUDA check is importing torch."""
    targets = find_targets(proc, None)
    ours = {process.pid for process in ProcessTree(targets.table).descendants(targets.table[own_pid])}
    return targets._replace(jobs=[job for job in targets.jobs if ours.isdisjoint(job.ranks)])
