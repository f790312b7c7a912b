"""Jobs whose launcher told each rank its number, in its environment."""

from collections import defaultdict
from collections.abc import Hashable

from gpudoctor.diagnose.processes.roles import (
    can_be_rank,
    identity,
    made_by_multiprocessing,
    number,
    role_of,
)
from gpudoctor.diagnose.processes.tree import ProcessTree
from gpudoctor.model.job import Job, Placement
from gpudoctor.model.process import Process

# Together these tell one launch from another, and agree on all of its nodes.
_LAUNCH_VARIABLES = (
    "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "PMIX_NAMESPACE",
    "OMPI_MCA_ess_base_jobid", "HOROVOD_GLOO_RENDEZVOUS_ADDR", "HOROVOD_GLOO_RENDEZVOUS_PORT",
)  # fmt: skip
# These count only where no port says more: a job's agents may be started by separate steps, and a worker
# that Ray started ahead of time carries no job's id.
_WEAKER_VARIABLES = ("SLURM_STEP_ID", "RAY_JOB_ID")


def launched_jobs(tree: ProcessTree) -> list[Job]:
    return [_launched_job(ranks, tree) for ranks in _group_by_launch(_launched_ranks(tree), tree)]


def torchrun_folder(process: Process) -> str:
    """Where one torchrun keeps its ranks' error files. The variable outlives torchrun, in every descendant."""
    return (process.environment or {}).get("TORCHELASTIC_ERROR_FILE", "").rpartition("/attempt_")[0]


def _launched_ranks(tree: ProcessTree) -> dict[int, Process]:
    """Of each line of processes that inherited one identity, the one that does the training."""
    ranks: dict[int, Process] = {}
    for process in tree.table.values():
        if not (can_be_rank(process) and (mine := identity(process))):
            continue
        if any(can_be_rank(above) and identity(above) == mine for above in tree.ancestors(process)):
            continue
        below = [child for child in tree.descendants(process) if child.communicates]
        if not process.communicates and below:
            # A wrapper with one heir, or a parent that inherited a node's identity and spawned many.
            heirs = [child for child in below if identity(child) == mine]
            if len(heirs) == 1:
                ranks[heirs[0].pid] = heirs[0]
        else:
            ranks[process.pid] = process
    return ranks


def launch_of(process: Process) -> tuple[str, ...]:
    variables = process.environment or {}
    weaker = () if "MASTER_PORT" in variables else _WEAKER_VARIABLES
    return tuple(variables.get(name, "") for name in (*_LAUNCH_VARIABLES, *weaker))


def _origin(process: Process, tree: ProcessTree) -> Hashable:
    """What started it on this node."""
    if folder := torchrun_folder(process):
        return folder
    launchers = (above.pid for above in tree.ancestors(process) if role_of(above) == "launcher")
    return next(launchers, process.parent)


def _group_by_launch(ranks: dict[int, Process], tree: ProcessTree) -> list[list[Process]]:
    by_origin: dict[Hashable, list[Process]] = defaultdict(list)
    for process in ranks.values():
        leader = _lightning_parent(process, tree)
        if leader is None and any(_lightning_parent(child, tree) for child in tree.children(process)):
            continue  # Its children bring it along.
        group = by_origin[process.uid, process.pid_namespace, launch_of(process), _origin(process, tree)]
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
    launch = launch_of(one)
    if not any(launch) or launch != launch_of(other) or one.uid != other.uid:
        return False
    if one.pid_namespace != other.pid_namespace and launch[0] in ("", "localhost", "127.0.0.1", "::1"):
        return False
    ours, theirs = ([who for process in group if (who := identity(process))] for group in (first, second))
    whole = any(who.local_size and who.local_size == who.world_size for who in ours + theirs)
    if whole and "TORCHELASTIC_ERROR_FILE" in (one.environment or {}):
        return False
    same_size = ours[-1].world_size == theirs[-1].world_size
    return same_size and {who.rank for who in ours}.isdisjoint(who.rank for who in theirs)


def _lightning_parent(process: Process, tree: ProcessTree) -> Process | None:
    """Under Lightning, local rank 0 is the user's own process and runs the others as its children."""
    parent, mine = tree.table.get(process.parent), identity(process)
    if not (parent and mine and mine.local_rank and can_be_rank(parent) and can_be_rank(process)):
        return None
    theirs = identity(parent)
    if (theirs and theirs.local_rank) or made_by_multiprocessing(process) or not parent.has_framework:
        return None
    return parent if parent.communicates or mine.rank is None else None


def _launched_job(ranks: list[Process], tree: ProcessTree) -> Job:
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
    key = "|".join(launch_of(ranks[-1]))
    job = Job(places=places, world_size=world_size, key=key if key.strip("|") else None)
    for who in known:
        if who.rank is not None and who.local_rank is not None and who.local_size:
            first = who.rank - who.local_rank
            job.gone_ranks = sorted(set(range(max(first, 0), first + who.local_size)) - numbers)
            break
    _add_launchers(job, tree)
    return job


def _add_launchers(job: Job, tree: ProcessTree) -> None:
    for pid in job.ranks:
        rank = tree.table[pid]
        if made_by_multiprocessing(rank) and (parent := tree.table.get(rank.parent)):
            if can_be_rank(parent) and parent.pid not in job.places:
                job.places[parent.pid] = Placement("launcher", None)
        for above in tree.ancestors(rank):
            if role_of(above) == "launcher" and above.python:
                job.places.setdefault(above.pid, Placement("launcher", None))
                break
