"""Find CUDA contexts on GPUs that their processes were not meant to use.

The evidence is NVML's compute list. Descriptors prove nothing: CUDA opens every GPU that it can see.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from gpudoctor.causes.node import CAUSES
from gpudoctor.diagnose.holders.leaks import owner_of
from gpudoctor.diagnose.holders.orphans import WORKERS
from gpudoctor.diagnose.holders.visible_devices import visible_gpus
from gpudoctor.diagnose.processes.jobs import find_jobs, jobs_of
from gpudoctor.diagnose.processes.roles import identity
from gpudoctor.diagnose.processes.tree import ProcessTree
from gpudoctor.model.contexts import Cell, Contexts, Row
from gpudoctor.model.findings import Finding, Gap
from gpudoctor.model.gpus import NO_NVML, Driver
from gpudoctor.model.holders import Holder, Survey
from gpudoctor.model.wording import count, listing, rank_list, size

# A context that holds no tensors takes 0.3 to 1 GB, depending on the GPU and on the libraries loaded.
_LARGEST_BARE_CONTEXT = 1100 << 20
# Some drivers list a rank on each peer GPU that it can reach, with little or no memory and no context.
_SMALLEST_CONTEXT = 16 << 20
_REMEDIES = {cause.code: " ".join(cause.remedies) for cause in CAUSES}


def judge_contexts(
    holders: Mapping[int, Holder], survey: Survey, driver: Driver, pid: int | None
) -> Contexts:
    """The result of `contexts`, for the job of `pid` or for all."""
    rows = place_contexts(holders, survey, driver)
    gaps = _gaps(survey, driver)
    if pid is not None:
        process, tree = survey.table[pid], ProcessTree(survey.table)
        kin = {member for job in jobs_of(process, survey.table) for member in job.places}
        kin |= {pid, *(child.pid for child in tree.descendants(process))}
        jobs = {row.job for row in rows if row.pid in kin}
        rows = [row for row in rows if row.job in jobs]
    return Contexts(
        gpus=[gpu.index for gpu in driver.gpus],
        processes=rows,
        wasted_memory=wasted_memory(rows) if driver.gpus else None,
        complete=not gaps,
        findings=context_findings(rows, driver),
        gaps=gaps,
    )


def place_contexts(holders: Mapping[int, Holder], survey: Survey, driver: Driver) -> list[Row]:
    """A row for each process that has a compute context, with its stray ones marked."""
    users = [h for h in holders.values() if any(context.kind != "graphics" for context in h.contexts)]
    if not users:
        return []
    job_of = {pid: min(job.ranks or job.places) for job in find_jobs(survey.table) for pid in job.places}
    rows, defaults = {}, {}
    for holder in users:
        process = survey.table[holder.pid]
        visible = visible_gpus((process.environment or {}).get("CUDA_VISIBLE_DEVICES"), driver.gpus)
        cells = _cells(holder)
        if not all(cell.gpu in visible for cell in cells):
            visible = []  # The script changed the variable after it started, or CUDA orders GPUs otherwise.
        who = identity(process)
        local_rank = who and who.local_rank
        assigned = _assigned(local_rank, visible)
        defaults[holder.pid] = visible[0] if visible else min(cell.gpu for cell in cells)
        rows[holder.pid] = Row(
            pid=holder.pid,
            name=holder.name,
            role="rank" if who and holder.role == "other" and holder.pid not in job_of else holder.role,
            rank=who.rank if who and holder.rank is None else holder.rank,
            local_rank=local_rank,
            job=job_of.get(holder.pid, holder.parent if who else holder.pid),
            own_gpu=_own_gpu(cells, assigned),
            assigned_gpu=assigned,
            contexts=cells,
        )
    for row in rows.values():
        if row.role in WORKERS and (rank := rows.get(holders[row.pid].parent)):
            row.own_gpu = rank.own_gpu
    for job in _by_job(rows.values()):
        _mark_strays(job, defaults)
    return sorted(rows.values(), key=lambda row: (row.job, row.rank is None, row.rank, row.pid))


def context_findings(rows: Sequence[Row], driver: Driver) -> list[Finding]:
    exclusive = [gpu.index for gpu in driver.gpus if gpu.exclusive]
    findings = []
    for job in _by_job(rows):
        findings += [_strays(job, exclusive), _pile(job, driver, exclusive)]
    return [finding for finding in findings if finding]


def wasted_memory(rows: Iterable[Row]) -> int | None:
    sizes = [cell.memory for row in rows for cell in row.contexts if cell.stray]
    return None if None in sizes else sum(filter(None, sizes))


def _cells(holder: Holder) -> list[Cell]:
    """Its compute contexts. Entries too small to be one are left out, unless it has no others."""
    listed = [
        Cell(gpu=context.gpu, memory=context.memory, instance=context.instance)
        for context in holder.contexts
        if context.kind != "graphics"
    ]
    return [cell for cell in listed if not _is_empty(cell)] or listed


def _is_empty(cell: Cell) -> bool:
    return cell.memory is not None and cell.memory < _SMALLEST_CONTEXT


def _gaps(survey: Survey, driver: Driver) -> list[Gap]:
    if not driver.gpus and not any(device.startswith("/dev/nvidia") for device in survey.devices):
        return [] if driver.state in ("absent", "not-loaded") else driver.gaps
    gaps = [NO_NVML] if driver.state == "absent" else list(driver.gaps)
    if unlisted := [gpu.index for gpu in driver.gpus if gpu.clients is None and not gpu.fault]:
        gaps.append(Gap(f"the contexts on GPU {listing(unlisted)}", "NVML does not list them", "run as root"))
    clients = [client for gpu in driver.gpus for client in gpu.clients or ()]
    unknown = {client.pid for client in clients if owner_of(client, survey, driver) is None}
    unknown -= {survey.table[pid].session for pid in survey.holds}  # Dead ranks, which `fds` reports.
    if unknown and (survey.contained or survey.hidden):
        why = "NVML lists it, but no such holder can be seen from here"
        gaps.append(Gap(f"pid {listing(sorted(unknown))}", why, "run as root on the host"))
    return gaps


def _by_job(rows: Iterable[Row]) -> list[list[Row]]:
    jobs: dict[int, list[Row]] = defaultdict(list)
    for row in rows:
        jobs[row.job].append(row)
    return list(jobs.values())


def _assigned(local_rank: int | None, visible: list[int]) -> int | None:
    if len(visible) == 1:
        return visible[0]
    return visible[local_rank] if local_rank is not None and local_rank < len(visible) else None


def _is_bare(cell: Cell) -> bool:
    return cell.memory is not None and cell.memory <= _LARGEST_BARE_CONTEXT


def _own_gpu(cells: list[Cell], assigned: int | None) -> int:
    """The assigned GPU, unless the process's memory shows that it works elsewhere."""
    fullest = max(cells, key=lambda cell: cell.memory or 0)
    for cell in cells:
        if cell.gpu == assigned and (not _is_bare(cell) or _is_bare(fullest)):
            return cell.gpu
    return fullest.gpu


def _mark_strays(job: list[Row], defaults: Mapping[int, int]) -> None:
    """`defaults` has each process's `cuda:0`, where a call that names no device ends up."""
    loaded: list[Cell] = []
    for row in job:
        own = next((cell for cell in row.contexts if cell.gpu == row.own_gpu), None)
        taken = {other.own_gpu for other in job if other.role == "rank"} - {row.own_gpu}
        for cell in row.contexts:
            if cell.gpu == row.own_gpu or _is_empty(cell):
                continue
            default = cell.gpu == defaults[row.pid]
            if cell.memory is None:
                cell.stray = default and cell.gpu in taken
            elif _is_bare(cell):
                cell.stray = cell.gpu in taken or (default and not (own and _is_bare(own)))
            elif default and cell.gpu in taken and own and 2 * cell.memory < (own.memory or 0):
                loaded.append(cell)
    # Tensors on another rank's GPU are a design in one rank, but in several a `torch.load` gone astray.
    for cell in loaded:
        cell.stray = sum(other.gpu == cell.gpu for other in loaded) > 1


def _who(rows: Sequence[Row]) -> str:
    ranks = [row.rank for row in rows if row.rank is not None and row.role == "rank"]
    return rank_list(ranks) if len(ranks) == len(rows) else f"pid {listing(row.pid for row in rows)}"


def _strays(job: list[Row], exclusive: list[int]) -> Finding | None:
    rows = [row for row in job if any(cell.stray for cell in row.contexts)]
    if not rows:
        return None
    cells = [cell for row in rows for cell in row.contexts if cell.stray]
    gpus = sorted({cell.gpu for cell in cells})
    waste = wasted_memory(rows)
    risk = "this job would crash with 'busy or unavailable' on a GPU in exclusive-process mode"
    if exclusive:
        risk += f", as GPU {listing(exclusive)} is here"
    return Finding(
        code="stray-context",
        severity="error" if exclusive else "warning",
        summary=f"{count(len(cells), 'stray context')} on GPU {listing(gpus)}, from {_who(rows)}"
        + ("" if waste is None else f", wasting {size(waste)}"),
        evidence=[
            f"pid {listing(row.pid for row in rows)}: working on GPU {listing(row.own_gpu for row in rows)},"
            f" but also in NVML's compute list of GPU {listing(gpus)}"
        ],
        inferred=[risk],
        remedy=_REMEDIES["stray-context"],
    )


def _pile(job: list[Row], driver: Driver, exclusive: list[int]) -> Finding | None:
    ranks = [row for row in job if row.role == "rank"]
    places = {(cell.gpu, cell.instance) for row in ranks for cell in row.contexts}
    if len(ranks) < 2 or len(places) > 1:
        return None
    [(gpu, _)] = places
    others = sum(len(other.instances) or 1 for other in driver.gpus) - 1
    return Finding(
        code="ranks-share-gpu",
        severity="warning" if others else "info",
        summary=f"all {len(ranks)} ranks of a job are on GPU {gpu}"
        + (f", and none on the other {others}" if others else ", the only one here"),
        evidence=[f"pid {listing(row.pid for row in ranks)}: in NVML's compute list of no other GPU"],
        inferred=["in exclusive-process mode only one of them could start"] if gpu not in exclusive else [],
        remedy=_REMEDIES["ranks-share-gpu"],
    )
