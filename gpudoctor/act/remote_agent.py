"""The node's side of a many-node command. It runs once, answers on stdout and leaves nothing behind."""

import contextlib
import os
import select
import socket
import sys
import time
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from gpudoctor.collect.node.slurm_jobs import find_jobs_by_sluid
from gpudoctor.diagnose.processes.roles import slurm_job
from gpudoctor.diagnose.processes.slurm_jobs import job_of
from gpudoctor.injob.arming import SUPERVISOR
from gpudoctor.model.cluster import (
    PID_IS_GONE,
    CarryOut,
    CheckNode,
    FindHolders,
    JobPart,
    NodeView,
    Observe,
    PlanReaping,
    ReadGpus,
    Reply,
    Request,
    Sweep,
    Swept,
    Task,
)
from gpudoctor.model.errors import Gone, UserError
from gpudoctor.model.findings import Gap
from gpudoctor.model.job import Job
from gpudoctor.model.preflight import AllReduce, Describe, Talk
from gpudoctor.model.process import Process
from gpudoctor.model.site_causes import SiteCause
from gpudoctor.model.wording import listing
from gpudoctor.probes.deadline import NoAnswer, in_child, on_progress
from gpudoctor.probes.proc.addresses import own_addresses, read_network
from gpudoctor.probes.proc.procfs import ProcFs
from gpudoctor.probes.remote.wire import Damaged, marked, own_version, reply_lines, unpack

_SECONDS_TO_END = 3.0
_SECONDS_FOR_NETWORK = 2.0
_SECONDS_BETWEEN_REPORTS = 3.0
_NO_REQUEST = Gap(
    "",
    "our request did not arrive",
    "have --exec and --remote-command pass their input on, as `kubectl exec -i` does",
)
_COMMANDS: dict[type, str] = {
    Observe: "why-hang",
    FindHolders: "fds",
    PlanReaping: "reap",
    CarryOut: "reap",
    Describe: "preflight",
}


def serve(version: int, packed: str) -> Iterator[str]:
    """Yield the lines to print, each as soon as it is due."""
    node = os.environ.get("SLURMD_NODENAME") or "-"
    yield marked(node, "ready", _machine())
    if version != own_version():
        return
    try:
        request = unpack(packed.encode(), Request)
        line = _line_of_input(request.hold)
        if request.task is None and line:
            request = unpack(line, Request)
        _add_causes(request.causes)
    except Damaged as error:
        raise UserError(
            f"the request cannot be read ({error})", "run the same gpudoctor everywhere"
        ) from error
    if request.task is None:
        yield from reply_lines(node, Reply(refusal=_NO_REQUEST))
        return
    # Advice that repeats our command line, as with sudo, must be something that a person can type.
    sys.argv[1:] = [_command_for(request.task)]
    yield marked(node, "started")
    _report_progress(node)
    try:
        reply = Reply(_perform(request.task, request.host or node))
    except UserError as error:
        kind = PID_IS_GONE if isinstance(error, Gone) else ""
        reply = Reply(refusal=Gap("", error.problem, error.fix, kind=kind))
    yield from reply_lines(node, reply)


def _command_for(task: Task) -> str:
    if isinstance(task, Observe) and task.glance:
        return "glance"
    if isinstance(task, Observe) and (task.profile or task.memory):
        return "why-slow" if task.profile else "why-oom"
    return _COMMANDS.get(type(task), "check")


def _line_of_input(seconds: float) -> bytes:
    """Wait for the line that starts all nodes together. It is empty if the way in passes no input on."""
    with contextlib.suppress(OSError):
        if select.select([sys.stdin], [], [], seconds)[0]:
            return sys.stdin.buffer.readline()
    return b""


def _add_causes(causes: Mapping[str, SiteCause]) -> None:
    if not causes:
        return
    from gpudoctor.causes.site import BadEntry, add_site_causes

    try:
        add_site_causes(causes)
    except BadEntry as error:
        raise Damaged(f"a site's cause does not fit this release: {error}") from error


def _perform(task: Task, host: str) -> object:
    """Each task imports only its own code: thousands of nodes may be reading it from one file server."""
    match task:
        case Observe():
            return _observe(task, host)
        case FindHolders(selection, user):
            from gpudoctor.collect.node.holders import find_holders
            from gpudoctor.collect.node.selection import uid_of

            return find_holders(replace(selection, uid=uid_of(user)))
        case PlanReaping(selection, user):
            from gpudoctor.act.reap.on_node import plan_reaping
            from gpudoctor.collect.node.selection import uid_of

            return plan_reaping(replace(selection, uid=uid_of(user)))
        case CarryOut(plan, grace):
            from gpudoctor.act.reap.on_node import carry_out

            return carry_out(plan, grace)
        case CheckNode(hang_after, watch):
            from gpudoctor.collect.node.checkup import check_node

            return check_node(hang_after, watch)
        case ReadGpus():
            from gpudoctor.collect.node.gpus import read_gpus

            return read_gpus()
        case Sweep():
            return _sweep(task)
        case Describe() | Talk() | AllReduce():
            from gpudoctor.act.preflight.on_node import take_part

            return take_part(task)


def _observe(task: Observe, host: str) -> NodeView:
    from gpudoctor.collect.live.observe import Look, observe_targets
    from gpudoctor.collect.live.targets import find_targets
    from gpudoctor.diagnose.processes.rankless import joining_launchers
    from gpudoctor.diagnose.starts.arrival import has_finished

    proc = ProcFs()
    targets = find_targets(proc, task.pid)
    if task.launchers and task.pid is None:
        targets.jobs.extend(joining_launchers(targets.table, targets.jobs))
    jobs_by_sluid = find_jobs_by_sluid(proc, targets.table.values())
    members = [[targets.table[pid] for pid in job.places] for job in targets.jobs]
    wanted = [
        job
        for job, processes in zip(targets.jobs, members, strict=True)
        if any(_belongs(task, process, jobs_by_sluid) for process in processes)
    ]
    doubts = [] if wanted else _unplaced_gaps(task, members, jobs_by_sluid)
    targets = targets._replace(jobs=wanted, gaps=targets.gaps + doubts)
    if task.supervisor:
        supervised = [one for one in targets.table.values() if _belongs(task, one, jobs_by_sluid)]
        targets = targets._replace(jobs=_with_relatives(wanted, supervised))
    look = Look(
        window=task.window,
        stacks=task.stacks,
        native=task.native,
        ras=host in task.ask_ras_on,
        profile=task.profile,
        memory=task.memory,
    )
    view = NodeView(hostname=socket.gethostname(), addresses=own_addresses(), gaps=targets.gaps)
    with contextlib.suppress(NoAnswer):
        view.network = in_child(lambda: read_network(proc), _SECONDS_FOR_NETWORK)
    if task.glance:
        from gpudoctor.collect.glance import glance_at

        seen, view.checkup, _ = glance_at(proc, targets, whole_node=task.pid is None)
    else:
        seen = observe_targets(proc, targets, look)
    for job, evidence in zip(targets.jobs, seen, strict=True):
        if has_finished(evidence.members) and not (job.ranks or task.pid or task.supervisor):
            continue  # It waits for the other nodes' ranks, which speak for themselves.
        evidence.slurm_job = task.slurm_job or evidence.slurm_job
        variables = targets.table[(job.ranks or list(job.places))[0]].environment or {}
        view.parts.append(
            JobPart(
                evidence=evidence,
                numbered=job.numbered_by_launcher,
                master_address=variables.get("MASTER_ADDR"),
                master_port=variables.get("MASTER_PORT"),
            )
        )
    return view


def _with_relatives(jobs: list[Job], supervised: list[Process]) -> list[Job]:
    """The jobs, with every supervised process in one of them. An attempt with no rank here may still be at work."""
    from gpudoctor.collect.live.targets import add_relatives

    if supervised and not jobs:
        jobs = [Job(places={}, numbered_by_launcher=False)]
    add_relatives(jobs, supervised)
    return [job for job in jobs if job.places]


def _sweep(task: Sweep) -> Swept:
    """End what an attempt has left on this node.

    Slurm ends a step's processes, but without cgroups it loses those whose parent has died.
    """
    from gpudoctor.act.reap.on_node import carry_out, plan_reaping
    from gpudoctor.act.reap.safe_kill import end_processes
    from gpudoctor.model.holders import Selection

    proc = ProcFs()
    processes = [one for one in proc.table().values() if not (one.kernel_thread or one.dead)]
    proc.describe(processes)
    jobs_by_sluid = find_jobs_by_sluid(proc, processes)
    ours = [one for one in processes if one.uid == os.getuid() and _belongs(task, one, jobs_by_sluid)]
    endings = end_processes([] if task.only_orphans else ours, _SECONDS_TO_END)
    # An orphan that has overwritten its environment can still be proven one.
    left = {one.pid: not one.ended for one in endings}
    ids_here = {job_of(one, jobs_by_sluid) for one in processes}
    for job in {task.slurm_job, *ids_here.intersection(task.slurm_components)}:
        orphans = carry_out(plan_reaping(Selection(uid=os.getuid(), slurm_job=job)), _SECONDS_TO_END)
        left |= {one.pid: one.left for one in orphans.targets}
    return Swept(
        ended=[pid for pid in left if not left[pid]],
        survivors=[pid for pid in left if left[pid]],
        spared=[one.pid for one in ours if one.pid not in left],
    )


def _belongs(task: Observe | Sweep, process: Process, jobs_by_sluid: Mapping[str, str]) -> bool:
    if task.supervisor not in (None, (process.environment or {}).get(SUPERVISOR)):
        return False
    if task.slurm_job is None:
        return True
    # A rank that was started over ssh, as by DeepSpeed, has no Slurm variables but may have been adopted.
    own_ids = {slurm_job(process), job_of(process, jobs_by_sluid)}
    if task.supervisor and own_ids == {None}:
        return True  # Nothing adopted it, and our mark says whose it is.
    return not own_ids.isdisjoint({task.slurm_job, *task.slurm_components})


def _unplaced_gaps(task: Observe, jobs: list[list[Process]], jobs_by_sluid: Mapping[str, str]) -> list[Gap]:
    """Own up to the training jobs of which nothing says what Slurm job they are in."""
    unplaced = [job[0].pid for job in jobs if not any(job_of(process, jobs_by_sluid) for process in job)]
    if task.slurm_job is None or task.supervisor or not unplaced:
        return []
    what = f"whether the training job of pid {listing(unplaced)} is part of Slurm job {task.slurm_job}"
    why = "neither its environment nor its cgroup names a job"
    return [
        Gap(what, why, "name the nodes with --hosts alone, to look at every job on them", kind="unplaced-job")
    ]


def _report_progress(node: str) -> None:
    """Keep the asking side waiting while a scan advances. Only a failed reply is worth an error."""
    due = time.monotonic() + _SECONDS_BETWEEN_REPORTS

    def report() -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + _SECONDS_BETWEEN_REPORTS
            with contextlib.suppress(OSError):
                os.write(sys.stdout.fileno(), marked(node, "working").encode())

    on_progress(report)


def _machine() -> str:
    """The same for all who see the same processes. Cloned hosts and containers may share a name."""
    proc = ProcFs()
    boot = (proc.read("sys", "kernel", "random", "boot_id") or b"").decode().strip()
    return boot and f"{boot}/{proc.link('self', 'ns', 'pid')}/{socket.gethostname().encode().hex()}"
