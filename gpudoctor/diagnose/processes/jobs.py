"""Sort a node's processes into jobs and ranks."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping

from gpudoctor.diagnose.processes.launches import launch_key, launched_jobs, torchrun_folder
from gpudoctor.diagnose.processes.roles import (
    FORK_MONITOR,
    can_be_rank,
    identity,
    is_spare,
    made_by_multiprocessing,
    role_of,
    slurm_job,
)
from gpudoctor.diagnose.processes.titles import rank_by_titles
from gpudoctor.diagnose.processes.tree import ProcessTree
from gpudoctor.frameworks import slurm
from gpudoctor.model.job import Job, Placement
from gpudoctor.model.process import Process


def placements(table: Mapping[int, Process]) -> dict[int, Placement]:
    """The role and rank of every process."""
    places = {pid: Placement(role_of(process), None) for pid, process in table.items()}
    for job in find_jobs(table):
        places.update(job.places)
    return places


def find_jobs(table: Mapping[int, Process]) -> list[Job]:
    """Every training job in a described table."""
    tree = ProcessTree({pid: process for pid, process in table.items() if not process.dead})
    jobs = launched_jobs(tree)
    roots = _unlaunched_programs(jobs, tree)
    jobs += (_unlaunched_job(siblings, tree) for siblings in _group_orphans(roots))
    _gather_relatives(jobs, tree)
    return jobs


def jobs_of(process: Process, table: Mapping[int, Process]) -> list[Job]:
    """The job that a process belongs to; failing that, the jobs that it started."""
    tree = ProcessTree(table)
    jobs = find_jobs(table)
    if own := [job for job in jobs if process.pid in job.places]:
        return own
    below = {child.pid for child in tree.descendants(process)}
    if started := [job for job in jobs if below.intersection(job.ranks)]:
        return started
    return _jobs_of_srun(process, jobs, tree) or _plain_python_jobs(process, tree)


def _jobs_of_srun(process: Process, jobs: list[Job], tree: ProcessTree) -> list[Job]:
    """The jobs in its Slurm job, if it is srun or runs srun. Their ranks are slurmstepd's children, not its own."""
    job_id = slurm_job(process)
    if not job_id or not any(one.name == slurm.CLIENT for one in (process, *tree.descendants(process))):
        return []
    return [job for job in jobs if slurm_job(tree.table[job.ranks[0]]) == job_id]


def _unlaunched_programs(launched: list[Job], tree: ProcessTree) -> list[Process]:
    """The tops of the programs that have loaded a framework, and that no launcher numbered."""
    taken = {pid for job in launched for pid in job.places}
    ranks = [tree.table[pid] for job in launched for pid in job.ranks]
    above_ranks = {above.pid for rank in ranks for above in tree.ancestors(rank)}
    programs = []
    for process in tree.table.values():
        if process.pid in taken or not process.has_framework:
            continue
        if process.pid in above_ranks and not process.communicates:
            continue  # It only starts a launcher, or a Ray cluster.
        if _is_program(process, tree):
            programs.append(process)
    return programs


def _is_program(process: Process, tree: ProcessTree) -> bool:
    """Whether it is the top of a program, as opposed to a part that a program split off."""
    if not can_be_rank(process) or is_spare(process):
        return False
    parent = tree.table.get(process.parent)
    return parent is None or not _split_off(process, parent)


def _split_off(child: Process, parent: Process) -> bool:
    """Whether the child runs a part of its parent's program."""
    return made_by_multiprocessing(child) and can_be_rank(parent)


def _group_orphans(roots: Iterable[Process]) -> list[list[Process]]:
    """Group the roots by program. Parts whose parent is gone, or is Ray's, still share its process group."""
    groups: dict[Hashable, list[Process]] = defaultdict(list)
    for process in roots:
        groups[_program_key(process)].append(process)
    return list(groups.values())


def _program_key(root: Process) -> Hashable:
    if not (root.communicates and made_by_multiprocessing(root)):
        return root.pid
    kin = root.parent if root.group == root.pid else root.group
    return root.uid, kin, launch_key(root)


def _unlaunched_job(roots: list[Process], tree: ProcessTree) -> Job:
    """A single process, or a program that starts its own ranks and tells them their numbers in code."""
    parts = list(roots)
    for part in parts:
        parts += (
            child for child in tree.children(part) if can_be_rank(child) and made_by_multiprocessing(child)
        )
    places = {root.pid: Placement("launcher", None) for root in roots}
    if titled := rank_by_titles(parts):
        places.update((pid, Placement("rank", rank)) for pid, rank in titled.numbers.items())
        return Job(places=places, world_size=titled.world_size)
    ranks = [part for part in parts if part.communicates] or roots
    ranks.sort(key=lambda part: (part.start_ticks, part.pid))
    places.update((rank.pid, Placement("rank", position)) for position, rank in enumerate(ranks))
    return Job(places=places, world_size=len(ranks), numbered_by_launcher=False)


def _gather_relatives(jobs: list[Job], tree: ProcessTree) -> None:
    """Give each remaining process to the job of its nearest placed ancestor, or of its lost one."""
    owners = {pid: job for job in jobs for pid in job.places}
    kin: dict[Hashable, tuple[Job, int | None]] = {}
    for job in jobs:
        for pid, place in job.places.items():
            for mark in _marks_of_kin(tree.table[pid], leader=True):
                kin.setdefault(mark, (job, place.rank))
    for process in tree.table.values():
        role = role_of(process)
        if process.pid in owners or role in ("monitor", "system-daemon"):
            continue
        above = next((above for above in tree.ancestors(process) if above.pid in owners), None)
        if above:
            job = owners[above.pid]
            job.places[process.pid] = Placement(role, job.places[above.pid].rank)
        elif found := next((kin[mark] for mark in _marks_of_kin(process) if mark in kin), None):
            job, rank_of_kin = found
            job.places[process.pid] = Placement(role, _told_rank(process, default=rank_of_kin))


def _told_rank(process: Process, default: int | None) -> int | None:
    who = identity(process)
    return default if who is None or who.rank is None else who.rank


def _marks_of_kin(process: Process, leader: bool = False) -> Iterable[Hashable]:
    """What a descendant keeps when it is orphaned. With `leader`, a process group counts only if it leads it."""
    if folder := torchrun_folder(process):
        yield process.uid, process.pid_namespace, folder
    if not leader or process.group == process.pid:
        yield process.group


def _plain_python_jobs(process: Process, tree: ProcessTree) -> list[Job]:
    """Python that has loaded no framework, or a launcher without ranks: worth a look when pointed at."""
    programs = [one for one in (process, *tree.descendants(process)) if _is_worth_a_look(one)]
    pids = {program.pid for program in programs}
    tops = [one for one in programs if not any(above.pid in pids for above in tree.ancestors(one))]
    return [_plain_python_job(top, tree) for top in tops]


def _is_worth_a_look(process: Process) -> bool:
    """Whether it is a live Python, and not one that only watches others."""
    if not process.python or process.dead:
        return False
    return role_of(process) != "monitor" and process.name != FORK_MONITOR


def _plain_python_job(program: Process, tree: ProcessTree) -> Job:
    """The whole program that a process is a part of, as a job of one rank."""
    for above in tree.ancestors(program):
        if not _split_off(program, above):
            break
        program = above
    role = role_of(program)
    top = Placement("rank", 0) if role == "other" else Placement(role, None)
    places = {below.pid: Placement(role_of(below), top.rank) for below in tree.descendants(program)}
    size = 1 if role == "other" else None
    return Job(places={program.pid: top, **places}, world_size=size, numbered_by_launcher=False)
