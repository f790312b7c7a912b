"""The node's side of a many-node command. It runs once, answers on stdout and leaves nothing behind."""

import contextlib
import os
import select
import socket
import sys
from collections.abc import Iterator

import psutil
from msgspec.structs import replace

from gpudoctor.diagnose.roles import slurm_job
from gpudoctor.injob.arming import SUPERVISOR
from gpudoctor.model.cluster import (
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
from gpudoctor.model.errors import UserError
from gpudoctor.model.evidence import VERSION
from gpudoctor.model.findings import Gap
from gpudoctor.model.process import Process
from gpudoctor.probes.procfs import ProcFs
from gpudoctor.readers.wire import Damaged, marked, reply_lines, unpack

_SECONDS_TO_END = 3.0
_COMMANDS: dict[type, str] = {Observe: "why-hang", FindHolders: "fds", PlanReaping: "reap", CarryOut: "reap"}


def serve(version: int, packed: str) -> Iterator[str]:
    """Yield the lines to print, each as soon as it is due."""
    node = os.environ.get("SLURMD_NODENAME") or "-"
    yield marked(node, "ready", _machine())
    if version != VERSION:
        return
    try:
        request = unpack(packed.encode(), Request)
    except Damaged as error:
        raise UserError(
            f"the request cannot be read ({error})", "run the same gpudoctor everywhere"
        ) from error
    # Advice that repeats our command line, as with sudo, must be something that a person can type.
    sys.argv[1:] = [_COMMANDS.get(type(request.task), "check")]
    with contextlib.suppress(OSError):
        select.select([0], [], [], request.hold)
    yield marked(node, "started")
    try:
        reply = Reply(_perform(request.task, request.host or node))
    except UserError as error:
        reply = Reply(refusal=Gap("", error.problem, error.fix))
    yield from reply_lines(node, reply)


def _perform(task: Task, host: str) -> object:
    """Each task imports only its own code: thousands of nodes may be reading it from one file server."""
    match task:
        case Observe():
            return _observe(task, host)
        case FindHolders(selection, user):
            from gpudoctor.collect.holders import find_holders
            from gpudoctor.collect.selection import uid_of

            return find_holders(replace(selection, uid=uid_of(user)))
        case PlanReaping(selection, user):
            from gpudoctor.act.reap import plan_reaping
            from gpudoctor.collect.selection import uid_of

            return plan_reaping(replace(selection, uid=uid_of(user)))
        case CarryOut(plan, grace):
            from gpudoctor.act.reap import carry_out

            return carry_out(plan, grace)
        case CheckNode(hang_after, watch):
            from gpudoctor.collect.checkup import check_node

            return check_node(hang_after, watch)
        case ReadGpus():
            from gpudoctor.collect.gpus import read_gpus

            return read_gpus()
        case Sweep():
            return _sweep(task)


def _observe(task: Observe, host: str) -> NodeView:
    from gpudoctor.collect.live import Look, observe_targets
    from gpudoctor.collect.targets import find_targets

    proc = ProcFs()
    targets = find_targets(proc, task.pid)
    wanted = (job for job in targets.jobs if any(_belongs(task, targets.table[pid]) for pid in job.places))
    targets = targets._replace(jobs=list(wanted))
    look = Look(window=task.window, stacks=task.stacks, native=task.native, ras=host in task.ras_hosts)
    view = NodeView(hostname=socket.gethostname(), addresses=_addresses(), gaps=targets.gaps)
    for job, evidence in zip(targets.jobs, observe_targets(proc, targets, look), strict=True):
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


def _sweep(task: Sweep) -> Swept:
    """Slurm ends a step's processes, but without cgroups it loses those whose parent has died."""
    from gpudoctor.act.reap import carry_out, plan_reaping
    from gpudoctor.act.signals import end_processes
    from gpudoctor.model.holders import Selection

    proc = ProcFs()
    processes = [one for one in proc.table().values() if not (one.kernel_thread or one.dead)]
    proc.describe(processes)
    ours = [one for one in processes if one.uid == os.getuid() and _belongs(task, one)]
    endings = end_processes(ours, _SECONDS_TO_END)
    # An orphan that has overwritten its environment can still be proven one.
    orphans = carry_out(plan_reaping(Selection(uid=os.getuid(), slurm_job=task.slurm_job)), _SECONDS_TO_END)
    left = {one.pid: not one.ended for one in endings} | {one.pid: one.left for one in orphans.targets}
    return Swept([pid for pid in left if not left[pid]], [pid for pid in left if left[pid]])


def _belongs(task: Observe | Sweep, process: Process) -> bool:
    # A rank that was started over ssh, as by DeepSpeed, has no Slurm variables but may have been adopted.
    in_job = task.slurm_job in (None, slurm_job(process)) or f"/job_{task.slurm_job}/" in (
        process.cgroup or ""
    )
    return in_job and task.supervisor in (None, (process.environment or {}).get(SUPERVISOR))


def _machine() -> str:
    """The same for all who see the same processes. Cloned hosts and containers may share a name."""
    proc = ProcFs()
    boot = (proc.read("sys", "kernel", "random", "boot_id") or b"").decode().strip()
    return boot and f"{boot}/{proc.link('self', 'ns', 'pid')}/{socket.gethostname().encode().hex()}"


def _addresses() -> list[str]:
    everywhere = (one for card in psutil.net_if_addrs().values() for one in card)
    return [one.address for one in everywhere if one.family in (socket.AF_INET, socket.AF_INET6)]
