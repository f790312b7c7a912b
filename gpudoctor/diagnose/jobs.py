"""Sort a node's processes into jobs and ranks."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from msgspec import Struct

from gpudoctor.diagnose.family import Family
from gpudoctor.diagnose.roles import (
    FORK_MONITOR,
    identity,
    made_by_multiprocessing,
    number,
    role_of,
    slurm_job,
    title_position,
)
from gpudoctor.model.process import Process, Role

# Together these tell one launch from another, and agree on all of its nodes.
_LAUNCH_VARIABLES = (
    "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "PMIX_NAMESPACE",
    "OMPI_MCA_ess_base_jobid", "HOROVOD_GLOO_RENDEZVOUS_ADDR", "HOROVOD_GLOO_RENDEZVOUS_PORT", "RAY_JOB_ID",
)  # fmt: skip


class Placement(NamedTuple):
    role: Role
    rank: int | None  # A worker or child carries its rank's number.


class Job(Struct, kw_only=True):
    places: dict[int, Placement]  # By pid: the ranks, all that they started, and their launcher.
    world_size: int | None = None
    key: str | None = None  # Equal on all nodes of the job.
    numbered_by_launcher: bool = True  # False where the ranks' numbers are only their order of birth.
    gone_ranks: list[int] = []

    @property
    def ranks(self) -> list[int]:
        """The pids of the ranks."""
        return [pid for pid, place in self.places.items() if place.role == "rank"]


def placements(table: Mapping[int, Process]) -> dict[int, Placement]:
    places = {pid: Placement(role_of(process), None) for pid, process in table.items()}
    for job in find_jobs(table):
        places.update(job.places)
    return places


def find_jobs(table: Mapping[int, Process]) -> list[Job]:
    """Every training job in a described table."""
    family = Family({pid: process for pid, process in table.items() if not process.dead})
    jobs = [_launched_job(ranks, family) for ranks in _group_by_launch(_launched_ranks(family), family)]
    taken = {pid for job in jobs for pid in job.places}
    roots = [
        process
        for process in family.table.values()
        if process.pid not in taken and process.has_framework and _is_program(process, family)
    ]
    # A script that only starts a launcher, or a Ray cluster, is no job of its own.
    above = {one.pid for job in jobs for pid in job.ranks for one in family.ancestors(family.table[pid])}
    roots = [root for root in roots if root.communicates or root.pid not in above]
    jobs += (_unlaunched_job(siblings, family) for siblings in _group_orphans(roots))
    _gather_relatives(jobs, family)
    return jobs


def jobs_of(process: Process, table: Mapping[int, Process]) -> list[Job]:
    """The job that a process belongs to; failing that, the jobs that it started."""
    family = Family(table)
    jobs = find_jobs(table)
    below = {child.pid for child in family.descendants(process)}
    found = [job for job in jobs if process.pid in job.places]
    found = found or [job for job in jobs if below.intersection(job.ranks)]
    if not found and (slurm := slurm_job(process)):
        # The tasks of srun are children of slurmstepd.
        if any(relative.name == "srun" for relative in (process, *family.descendants(process))):
            found = [job for job in jobs if slurm_job(table[job.ranks[0]]) == slurm]
    return found or _plain_python_jobs(process, family)


def _can_be_rank(process: Process) -> bool:
    return process.python and role_of(process) == "other"


def _launched_ranks(family: Family) -> dict[int, Process]:
    """Of each line of processes that inherited one identity, the one that does the training."""
    ranks: dict[int, Process] = {}
    for process in family.table.values():
        if not (_can_be_rank(process) and (mine := identity(process))):
            continue
        if any(_can_be_rank(above) and identity(above) == mine for above in family.ancestors(process)):
            continue
        below = [child for child in family.descendants(process) if child.communicates]
        if not process.communicates and below:
            # A wrapper with one heir, or a parent that inherited a node's identity and spawned many.
            heirs = [child for child in below if identity(child) == mine]
            if len(heirs) == 1:
                ranks[heirs[0].pid] = heirs[0]
        else:
            ranks[process.pid] = process
    return ranks


def _launch(process: Process) -> tuple[str, ...]:
    variables = process.environment or {}
    # Agents may be started by separate steps, but the tasks of two steps are two jobs.
    step = "" if "MASTER_PORT" in variables else variables.get("SLURM_STEP_ID", "")
    return (*(variables.get(name, "") for name in _LAUNCH_VARIABLES), step)


def _origin(process: Process, family: Family) -> Hashable:
    """What started it on this node. The folder of torchrun's error files outlives torchrun."""
    if folder := (process.environment or {}).get("TORCHELASTIC_ERROR_FILE", "").rpartition("/attempt_")[0]:
        return folder
    launchers = (above.pid for above in family.ancestors(process) if role_of(above) == "launcher")
    return next(launchers, process.parent)


def _group_by_launch(ranks: dict[int, Process], family: Family) -> list[list[Process]]:
    by_origin: dict[Hashable, list[Process]] = defaultdict(list)
    for process in ranks.values():
        leader = _lightning_parent(process, family)
        if leader is None and any(_lightning_parent(child, family) for child in family.children(process)):
            continue  # Its children bring it along.
        group = by_origin[process.uid, process.pid_namespace, _launch(process), _origin(process, family)]
        group += [leader, process] if leader and not group else [process]
    launches: list[list[Process]] = []
    for group in by_origin.values():
        if other := next((other for other in launches if _one_launch(group, other)), None):
            other += group
        else:
            launches.append(group)
    return launches


def _one_launch(first: list[Process], second: list[Process]) -> bool:
    """Whether ranks with different parents are one job, as with two agents on one node."""
    one, other = first[-1], second[-1]
    launch = _launch(one)
    if not any(launch) or launch != _launch(other) or one.uid != other.uid:
        return False
    if one.pid_namespace != other.pid_namespace and launch[0] in ("", "localhost", "127.0.0.1", "::1"):
        return False
    ours, theirs = ([who for process in group if (who := identity(process))] for group in (first, second))
    whole = any(who.local_size and who.local_size == who.world_size for who in ours + theirs)
    if whole and "TORCHELASTIC_ERROR_FILE" in (one.environment or {}):
        return False
    same_size = ours[-1].world_size == theirs[-1].world_size
    return same_size and {who.rank for who in ours}.isdisjoint(who.rank for who in theirs)


def _lightning_parent(process: Process, family: Family) -> Process | None:
    """Under Lightning, local rank 0 is the user's own process and runs the others as its children."""
    parent, mine = family.table.get(process.parent), identity(process)
    if not (parent and mine and mine.local_rank and _can_be_rank(parent) and _can_be_rank(process)):
        return None
    theirs = identity(parent)
    if (theirs and theirs.local_rank) or made_by_multiprocessing(process) or not parent.has_framework:
        return None
    return parent if parent.communicates or mine.rank is None else None


def _launched_job(ranks: list[Process], family: Family) -> Job:
    known = [who for process in ranks if (who := identity(process))]
    world_size = max((who.world_size or 0 for who in known), default=0) or None
    per_node = 1 + max(who.local_rank or 0 for who in known)
    node = number(ranks[-1].environment or {}, "NODE_RANK") or 0
    by_local_rank = any(who.rank is None for who in known) or (
        len(known) < len(ranks) or (per_node > 1 and len({who.rank for who in known}) == 1)
    )
    places: dict[int, Placement] = {}
    numbers: set[int] = set()
    # Where a stray descendant claims a rank's number, the likelier claimant comes first.
    for process in sorted(ranks, key=lambda one: (not one.communicates, one.forked, one.start_ticks)):
        who = identity(process)
        rank = (
            node * per_node + ((who and who.local_rank) or 0) if by_local_rank else ((who and who.rank) or 0)
        )
        places[process.pid] = Placement("other" if rank in numbers else "rank", rank)
        numbers.add(rank)
    key = "|".join(_launch(ranks[-1]))
    job = Job(places=places, world_size=world_size, key=key if key.strip("|") else None)
    for who in known:
        if who.rank is not None and who.local_rank is not None and who.local_size:
            first = who.rank - who.local_rank
            job.gone_ranks = sorted(set(range(max(first, 0), first + who.local_size)) - numbers)
            break
    _add_launchers(job, family)
    return job


def _add_launchers(job: Job, family: Family) -> None:
    for pid in job.ranks:
        rank = family.table[pid]
        if made_by_multiprocessing(rank) and (parent := family.table.get(rank.parent)):
            if _can_be_rank(parent) and parent.pid not in job.places:
                job.places[parent.pid] = Placement("launcher", None)
        for above in family.ancestors(rank):
            if role_of(above) == "launcher" and above.python:
                job.places.setdefault(above.pid, Placement("launcher", None))
                break


def _is_program(process: Process, family: Family) -> bool:
    """Whether it is the top of a program, as opposed to a part that a program split off."""
    if not _can_be_rank(process) or process.command[:1] == ["ray::IDLE"]:
        return False
    parent = family.table.get(process.parent)
    return not (parent and made_by_multiprocessing(process) and _can_be_rank(parent))


def _group_orphans(roots: Iterable[Process]) -> list[list[Process]]:
    """Parts whose parent is gone, or is Ray's, still share its process group."""
    groups: dict[Hashable, list[Process]] = defaultdict(list)
    for process in roots:
        part = process.communicates and made_by_multiprocessing(process)
        kin = process.parent if process.group == process.pid else process.group
        groups[(process.uid, kin, _launch(process)) if part else process.pid].append(process)
    return list(groups.values())


def _unlaunched_job(roots: list[Process], family: Family) -> Job:
    """A single process, or a program that starts its own ranks and tells them their numbers in code."""
    parts = list(roots)
    for part in parts:
        parts += (
            child for child in family.children(part) if _can_be_rank(child) and made_by_multiprocessing(child)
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


def _gather_relatives(jobs: list[Job], family: Family) -> None:
    """Give each remaining process to the job of its nearest placed ancestor, or of its lost one."""
    owners = {pid: job for job in jobs for pid in job.places}
    kin: dict[Hashable, tuple[Job, int | None]] = {}
    for job in jobs:
        for pid, place in job.places.items():
            for mark in _marks_of_kin(family.table[pid], leader=True):
                kin.setdefault(mark, (job, place.rank))
    for process in family.table.values():
        role = role_of(process)
        if process.pid in owners or role in ("monitor", "system-daemon"):
            continue
        above = next((above for above in family.ancestors(process) if above.pid in owners), None)
        if above:
            job = owners[above.pid]
            job.places[process.pid] = Placement(role, job.places[above.pid].rank)
        elif found := next((kin[mark] for mark in _marks_of_kin(process) if mark in kin), None):
            job, rank = found
            who = identity(process)
            job.places[process.pid] = Placement(role, who.rank if who and who.rank is not None else rank)


def _marks_of_kin(process: Process, leader: bool = False) -> Iterable[Hashable]:
    """What a descendant keeps when it is orphaned."""
    if folder := (process.environment or {}).get("TORCHELASTIC_ERROR_FILE", "").rpartition("/attempt_")[0]:
        yield process.uid, process.pid_namespace, folder
    if not leader or process.group == process.pid:
        yield process.group


def _plain_python_jobs(process: Process, family: Family) -> list[Job]:
    """Python that has loaded no framework, or a launcher without ranks: worth a look when pointed at."""
    programs = [
        other
        for other in (process, *family.descendants(process))
        if other.python and not other.dead and role_of(other) != "monitor" and other.name != FORK_MONITOR
    ]
    pids = {program.pid for program in programs}
    tops = [one for one in programs if not any(above.pid in pids for above in family.ancestors(one))]
    return [_plain_python_job(top, family) for top in tops]


def _plain_python_job(program: Process, family: Family) -> Job:
    for above in family.ancestors(program):
        if not (made_by_multiprocessing(program) and _can_be_rank(above)):
            break
        program = above
    role = role_of(program)
    top = Placement("rank", 0) if role == "other" else Placement(role, None)
    places = {below.pid: Placement(role_of(below), top.rank) for below in family.descendants(program)}
    size = 1 if role == "other" else None
    return Job(places={program.pid: top, **places}, world_size=size, numbered_by_launcher=False)
