"""Look at who holds a node's GPUs, and at what it takes to tell their orphans from their jobs."""

import contextlib
import os
import pwd
import time
from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from gpudoctor.collect.node.engines import find_abandoned_engines
from gpudoctor.collect.node.selection import named_devices
from gpudoctor.collect.node.slurm_jobs import find_jobs_by_sluid
from gpudoctor.diagnose.holders.describe import judge_holders
from gpudoctor.diagnose.holders.leaks import unlisted_memory
from gpudoctor.diagnose.holders.orphans import WORKERS, creator_fate, is_part, own_role
from gpudoctor.frameworks.registry.stacks import proven_role
from gpudoctor.model.findings import Gap
from gpudoctor.model.gpus import Driver
from gpudoctor.model.holders import Holders, Selection, Survey
from gpudoctor.model.process import Process, Role
from gpudoctor.model.wording import count, listing
from gpudoctor.probes.deadline import NotTried, Stalled, leftover_gaps, map_in_children, note_progress
from gpudoctor.probes.gpu.nvml import read_driver
from gpudoctor.probes.holders.descriptors import private_pipes, same_open_file
from gpudoctor.probes.holders.devices import FileId, GpuDevices
from gpudoctor.probes.holders.scan import Scan, scan
from gpudoctor.probes.proc.permissions import has_ptrace_capability, with_sudo
from gpudoctor.probes.proc.procfs import ProcFs
from gpudoctor.readers.proc.procfs import text

_FIRST_PID_NAMESPACE = "pid:[4026531836]"
_SECONDS_FOR_STACKS = 6.0
_STACK_READERS = 4  # We give up once as many reads have stalled, which can be all at the same time.
_SECONDS_FOR_USERS = 1.0
_SECONDS_TO_SETTLE = 0.3
_proc = ProcFs()


def find_holders(selection: Selection) -> Holders:
    """The result of `fds`."""
    devices = named_devices(selection.devices)
    others = {path: file for path, file in devices.items() if file and not path.startswith("/dev/nvidia")}
    survey, driver = survey_node(others)
    # A node of a GPU may go by any name.
    known = GpuDevices(_proc, others)
    names = tuple(known.match(path, file) or path for path, file in devices.items())
    result = judge_holders(survey, driver, replace(selection, devices=names))
    result.gaps += leftover_gaps()
    return result


def survey_node(others: dict[str, FileId] | None = None) -> tuple[Survey, Driver]:
    """The holders, and NVML's account of the memory."""
    survey = survey_holders(others)
    driver = read_driver()
    if _add_clients(survey, driver) or any(map(unlisted_memory, driver.gpus)):
        # A process that is just starting or ending must not pass for a leak.
        time.sleep(_SECONDS_TO_SETTLE)
        driver = read_driver()
        _add_clients(survey, driver)
    survey.users = user_names(process.uid for process in survey.table.values())
    return survey, driver


def survey_holders(others: dict[str, FileId] | None = None) -> Survey:
    """The holders of every GPU device, and of `others`. Does not call the driver."""
    wanted = GpuDevices(_proc, others or {})
    found = scan(_proc, wanted, threads=True)
    survey = Survey(
        devices=list(wanted.files),
        hidden=_proc.hides_processes(),
        contained=_proc.link("self", "ns", "pid") not in (_FIRST_PID_NAMESPACE, None),
    )
    _record(found, survey)
    add_with_relatives(survey, [found.processes[pid] for pid in survey.holds])
    _add_stuck_in_exit(survey, found.processes.keys() - found.holds.keys())
    _add_pipes(survey)
    _add_stack_roles(survey)
    _add_sharers(survey)
    survey.abandoned_engines = find_abandoned_engines(_proc, survey)
    return survey


def inspection_fix() -> str:
    """How to get to see every process's files."""
    if os.geteuid() != 0:
        return f"run `{with_sudo()}`"
    return "check the security policy" if has_ptrace_capability(_proc) else "give the container SYS_PTRACE"


def scan_gaps(found: Scan, hidden: bool) -> list[Gap]:
    fix = inspection_fix()
    gaps = []
    if found.denied:
        what = f"the open files of {count(len(found.denied), 'process', 'processes')}"
        gaps.append(Gap(what, "permission denied", fix, kind="open-files"))
    if hidden:
        gaps.append(Gap("other users' processes", "/proc is mounted with hidepid", fix))
    gaps += _unread_gaps("the open files", "open-files", found.unread)
    return gaps + _unread_gaps("the mappings", "mappings", found.unread_mappings)


def _unread_gaps(what: str, kind: str, errors: dict[int, Exception]) -> list[Gap]:
    pids: dict[tuple[str, str], list[int]] = defaultdict(list)
    for pid in sorted(errors):
        pids[_why_unread(errors[pid])].append(pid)
    return [Gap(f"{what} of pid {listing(alike)}", why, fix, kind) for (why, fix), alike in pids.items()]


def _why_unread(error: Exception) -> tuple[str, str]:
    """The reason and the fix."""
    if isinstance(error, Stalled):
        return f"reading them blocks ({error})", "see what it waits for in /proc/PID/stack, often a mount"
    if isinstance(error, NotTried):
        return "we gave up after many other processes had blocked", "try again once those answer"
    return f"reading them failed ({error})", "try again"


def _record(found: Scan, survey: Survey) -> None:
    """Put what a scan found, and what it missed, into the survey."""
    survey.holds |= dict(sorted(found.holds.items()))
    survey.uninspected |= found.denied | found.unfinished
    survey.unfinished |= found.unfinished
    survey.gaps += [gap for gap in scan_gaps(found, survey.hidden) if gap not in survey.gaps]


def add_with_relatives(survey: Survey, processes: list[Process]) -> None:
    new = {process.pid: process for process in processes}
    queue = list(processes)
    for process in queue:
        for pid in {process.parent, process.session} - {0}:
            if pid not in new and pid not in survey.table and (relative := _find(pid, survey)):
                new[pid] = relative
                queue.append(relative)
    for process in queue:
        if process.state == "Z" and (thread := _proc.process(_proc.live_task(process))):
            process.stack_start = thread.stack_start
    survey.gaps += _proc.describe(queue)
    survey.table |= new
    survey.slurm_jobs |= find_jobs_by_sluid(_proc, queue)


def _find(pid: int, survey: Survey) -> Process | None:
    process = _proc.process(pid)
    if process is None:
        with contextlib.suppress(OSError):
            os.getsid(pid)  # Answers even for a process that hidepid hides.
            survey.hidden_pids.add(pid)
    return process


def _add_clients(survey: Survey, driver: Driver) -> bool:
    """Bring NVML's processes into the table. True if it lists one that is not alive."""
    pids = {client.pid for gpu in driver.gpus for client in gpu.clients or ()}
    new = [process for pid in pids - survey.table.keys() if (process := _find(pid, survey))]
    add_with_relatives(survey, new)
    if unseen := [process.pid for process in new if process.pid not in survey.uninspected]:
        # They may have started since the scan.
        _record(scan(_proc, GpuDevices(_proc, {}), threads=True, only=unseen), survey)
    return not all(map(survey.alive, pids))


def _add_stuck_in_exit(survey: Survey, pids: Iterable[int]) -> None:
    """Of those that were exiting during the scan, the ones that still are, and are not getting on with it."""
    for pid in sorted(pids):
        process = _proc.process(pid)
        task = process and _proc.process(_proc.live_task(process))
        if process and task and task.exiting and task.state in "DS" and not process.kernel_thread:
            wchan = text(_proc.read(task.pid, "wchan") or b"0")
            # The first process of a namespace waits here for the others, long after closing its files.
            if wchan != "zap_pid_ns_processes":
                survey.table.setdefault(pid, process)
                survey.stuck_in_exit[pid] = None if wchan == "0" else wchan


def _add_pipes(survey: Survey) -> None:
    for process in filter(is_part, survey.table.values()):
        parent = survey.table.get(process.parent)
        for one in (process, parent) if parent else ():
            if (
                one.pid not in survey.pipes
                and (pipes := private_pipes(_proc, _proc.live_task(one))) is not None
            ):
                survey.pipes[one.pid] = pipes


def _add_stack_roles(survey: Survey) -> None:
    unnamed = [
        process
        for process in map(survey.table.__getitem__, survey.holds)
        if process.python and is_part(process) and own_role(process, survey) == "other"
        if not process.communicates and (process.has_framework or creator_fate(process, survey).gone)
    ]
    if not unnamed:
        return
    from gpudoctor.probes.job.pyspy import dump_stacks

    def read_role(process: Process) -> Role:
        note_progress()  # So that `check`, or whoever asked this node, keeps waiting too.
        return proven_role(dump_stacks(_proc.live_task(process)))

    # If we have to give up, let it be on those whose creator lives.
    unnamed.sort(key=lambda process: not creator_fate(process, survey).gone)
    roles = map_in_children(
        read_role,
        unnamed,
        _SECONDS_FOR_STACKS,
        width=_STACK_READERS,
        most_stalls=_STACK_READERS,
    )
    unread: dict[str, list[int]] = defaultdict(list)
    out_of_time = {str(role) for role in roles if isinstance(role, (NotTried, Stalled))}
    for process, role in zip(unnamed, roles, strict=True):
        if isinstance(role, Exception):
            unread[str(role)].append(process.pid)
        else:
            survey.stack_roles[process.pid] = role
    for why, pids in unread.items():
        fix = "try again when the node is less busy" if why in out_of_time else inspection_fix()
        survey.gaps.append(
            Gap(f"whether pid {listing(pids)} is a DataLoader worker", why, fix, kind="worker-role")
        )


def _add_sharers(survey: Survey) -> None:
    """A last safeguard: a worker is no orphan while a program that could have forked it has all its files."""
    holders = [survey.table[pid] for pid in survey.holds]
    programs = [process for process in holders if own_role(process, survey) not in WORKERS]
    # One whose descriptors could not be listed may be such a program too.
    programs += filter(None, map(_proc.process, survey.unfinished - survey.holds.keys()))
    for worker in holders:
        if own_role(worker, survey) in WORKERS and creator_fate(worker, survey).gone is not False:
            for program in programs:
                elder = program.pid == worker.parent or not program.forked
                if (
                    elder
                    and program.start_ticks <= worker.start_ticks
                    and _shares_all(worker, program, survey)
                ):
                    survey.shares_with[worker.pid] = program.pid


def _shares_all(worker: Process, program: Process, survey: Survey) -> bool:
    # A fork keeps its descriptors' numbers.
    fds = [fd for hold in survey.holds[worker.pid] for fd in hold.fds]
    ours, theirs = _proc.live_task(worker), _proc.live_task(program)
    return bool(fds) and all(same_open_file(ours, theirs, fd) for fd in fds)


def user_names(uids: Iterable[int | None]) -> dict[int, str]:
    """The names that can be had at once: the directory service may be as sick as the node."""
    known = [uid for uid in set(uids) if uid is not None]
    names = map_in_children(
        lambda uid: pwd.getpwuid(uid).pw_name, known, _SECONDS_FOR_USERS, stop_at_stall=True
    )
    return {uid: name for uid, name in zip(known, names, strict=True) if isinstance(name, str)}
