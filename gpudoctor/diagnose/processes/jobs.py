"""Sort a node's processes into jobs and ranks.

Each step takes what the ones before it left: ranks that a launcher numbered (`launches`), processes that share a
coordinator (`coordinated`), and any other program (`unlaunched`). Then actors join their driver (`actors`), and
every remaining process joins the job of its nearest relative.
"""

from collections.abc import Hashable, Iterable, Mapping

from gpudoctor.diagnose.processes.actors import join_actors
from gpudoctor.diagnose.processes.coordinated import coordinated_jobs
from gpudoctor.diagnose.processes.launches import launched_jobs, torchrun_folder
from gpudoctor.diagnose.processes.rankless import rankless_jobs
from gpudoctor.diagnose.processes.roles import (
    FORK_MONITOR,
    identity,
    role_of,
    slurm_job,
)
from gpudoctor.diagnose.processes.tree import ProcessTree
from gpudoctor.diagnose.processes.unlaunched import is_split_off, unlaunched_jobs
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
    jobs += coordinated_jobs(tree, taken={pid for job in jobs for pid in job.places})
    jobs += unlaunched_jobs(jobs, tree)
    jobs = join_actors(jobs, tree)
    _gather_relatives(jobs, tree)
    return jobs


def jobs_of(process: Process, table: Mapping[int, Process]) -> list[Job]:
    """The job that a process belongs to; failing that, the jobs that it started."""
    tree = ProcessTree(table)
    jobs = find_jobs(table)
    if own := [job for job in jobs if process.pid in job.places]:
        return own
    if rankless := [job for job in rankless_jobs(table, jobs) if process.pid in job.places]:
        return rankless
    below = {child.pid for child in tree.descendants(process)}
    if started := [job for job in jobs if below.intersection(job.ranks)]:
        return started
    return _jobs_of_srun(process, jobs, tree) or join_actors(_plain_python_jobs(process, tree), tree)


def _jobs_of_srun(process: Process, jobs: list[Job], tree: ProcessTree) -> list[Job]:
    """The jobs in its Slurm job, if it is srun or runs srun. Their ranks are slurmstepd's children, not its own."""
    job_id = slurm_job(process)
    if not job_id or not any(one.name == slurm.CLIENT for one in (process, *tree.descendants(process))):
        return []
    return [job for job in jobs if slurm_job(tree.table[job.ranks[0]]) == job_id]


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
        if not is_split_off(program, above):
            break
        program = above
    role = role_of(program)
    top = Placement("rank", 0) if role == "other" else Placement(role, None)
    roles = {below.pid: role_of(below) for below in tree.descendants(program)}
    places = {pid: Placement(one, top.rank) for pid, one in roles.items() if one != "monitor"}
    size = 1 if role == "other" else None
    return Job(places={program.pid: top, **places}, world_size=size, numbered_by_launcher=False)
