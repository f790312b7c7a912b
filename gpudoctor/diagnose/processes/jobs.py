"""Sort a node's processes into jobs and ranks."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping

from gpudoctor.diagnose.processes.launches import launch_of, launched_jobs, torchrun_folder
from gpudoctor.diagnose.processes.roles import (
    FORK_MONITOR,
    can_be_rank,
    identity,
    made_by_multiprocessing,
    role_of,
    slurm_job,
    title_position,
)
from gpudoctor.diagnose.processes.tree import ProcessTree
from gpudoctor.model.job import Job, Placement
from gpudoctor.model.process import Process


def placements(table: Mapping[int, Process]) -> dict[int, Placement]:
    places = {pid: Placement(role_of(process), None) for pid, process in table.items()}
    for job in find_jobs(table):
        places.update(job.places)
    return places


def find_jobs(table: Mapping[int, Process]) -> list[Job]:
    """Every training job in a described table."""
    tree = ProcessTree({pid: process for pid, process in table.items() if not process.dead})
    jobs = launched_jobs(tree)
    taken = {pid for job in jobs for pid in job.places}
    roots = [
        process
        for process in tree.table.values()
        if process.pid not in taken and process.has_framework and _is_program(process, tree)
    ]
    # A script that only starts a launcher, or a Ray cluster, is no job of its own.
    above = {one.pid for job in jobs for pid in job.ranks for one in tree.ancestors(tree.table[pid])}
    roots = [root for root in roots if root.communicates or root.pid not in above]
    jobs += (_unlaunched_job(siblings, tree) for siblings in _group_orphans(roots))
    _gather_relatives(jobs, tree)
    return jobs


def jobs_of(process: Process, table: Mapping[int, Process]) -> list[Job]:
    """The job that a process belongs to; failing that, the jobs that it started."""
    tree = ProcessTree(table)
    jobs = find_jobs(table)
    below = {child.pid for child in tree.descendants(process)}
    found = [job for job in jobs if process.pid in job.places]
    found = found or [job for job in jobs if below.intersection(job.ranks)]
    if not found and (slurm := slurm_job(process)):
        # The tasks of srun are children of slurmstepd.
        if any(relative.name == "srun" for relative in (process, *tree.descendants(process))):
            found = [job for job in jobs if slurm_job(table[job.ranks[0]]) == slurm]
    return found or _plain_python_jobs(process, tree)


def _is_program(process: Process, tree: ProcessTree) -> bool:
    """Whether it is the top of a program, as opposed to a part that a program split off."""
    if not can_be_rank(process) or process.command[:1] == ["ray::IDLE"]:
        return False
    parent = tree.table.get(process.parent)
    return not (parent and made_by_multiprocessing(process) and can_be_rank(parent))


def _group_orphans(roots: Iterable[Process]) -> list[list[Process]]:
    """Parts whose parent is gone, or is Ray's, still share its process group."""
    groups: dict[Hashable, list[Process]] = defaultdict(list)
    for process in roots:
        part = process.communicates and made_by_multiprocessing(process)
        kin = process.parent if process.group == process.pid else process.group
        groups[(process.uid, kin, launch_of(process)) if part else process.pid].append(process)
    return list(groups.values())


def _unlaunched_job(roots: list[Process], tree: ProcessTree) -> Job:
    """A single process, or a program that starts its own ranks and tells them their numbers in code."""
    parts = list(roots)
    for part in parts:
        parts += (
            child for child in tree.children(part) if can_be_rank(child) and made_by_multiprocessing(child)
        )
    titles = {
        part.pid: place for part in parts if (place := title_position(" ".join(part.command))) is not None
    }
    ranks = (
        [part for part in parts if part.pid in titles]
        or [part for part in parts if part.communicates]
        or roots
    )
    ranks.sort(key=lambda part: (titles.get(part.pid, ()), part.start_ticks, part.pid))
    places = {root.pid: Placement("launcher", None) for root in roots}
    places.update((rank.pid, Placement("rank", position)) for position, rank in enumerate(ranks))
    return Job(places=places, world_size=len(ranks), numbered_by_launcher=bool(titles))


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
            job, rank = found
            who = identity(process)
            job.places[process.pid] = Placement(role, who.rank if who and who.rank is not None else rank)


def _marks_of_kin(process: Process, leader: bool = False) -> Iterable[Hashable]:
    """What a descendant keeps when it is orphaned."""
    if folder := torchrun_folder(process):
        yield process.uid, process.pid_namespace, folder
    if not leader or process.group == process.pid:
        yield process.group


def _plain_python_jobs(process: Process, tree: ProcessTree) -> list[Job]:
    """Python that has loaded no framework, or a launcher without ranks: worth a look when pointed at."""
    programs = [
        other
        for other in (process, *tree.descendants(process))
        if other.python and not other.dead and role_of(other) != "monitor" and other.name != FORK_MONITOR
    ]
    pids = {program.pid for program in programs}
    tops = [one for one in programs if not any(above.pid in pids for above in tree.ancestors(one))]
    return [_plain_python_job(top, tree) for top in tops]


def _plain_python_job(program: Process, tree: ProcessTree) -> Job:
    for above in tree.ancestors(program):
        if not (made_by_multiprocessing(program) and can_be_rank(above)):
            break
        program = above
    role = role_of(program)
    top = Placement("rank", 0) if role == "other" else Placement(role, None)
    places = {below.pid: Placement(role_of(below), top.rank) for below in tree.descendants(program)}
    size = 1 if role == "other" else None
    return Job(places={program.pid: top, **places}, world_size=size, numbered_by_launcher=False)
