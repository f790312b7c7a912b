"""Join NVML's account of each GPU's memory with the processes that hold the GPU."""

from collections.abc import Mapping

from gpudoctor.model.gpus import Client, Driver, Gpu, total_memory
from gpudoctor.model.holders import Holder, Leak, Survey

# NVML charges a few MiB of each context, and of an idle GPU, to no process.
_SLACK = 128 << 20
_SLACK_PER_CLIENT = 32 << 20


def owner_of(client: Client, survey: Survey, driver: Driver) -> int | None:
    """The live process behind an entry. NVML's word alone is not enough: its pid may name another."""
    if not _pids_are_ours(survey, driver):
        return None
    if client.pid in survey.holds:
        return client.pid
    if client.pid in survey.table and survey.alive(client.pid):
        if client.pid in survey.uninspected or client.kind == "mps":
            return client.pid
    elif any(survey.table[pid].session == client.pid for pid in survey.holds):
        return None  # It is dead, and has left children.
    # Sandboxes and GPU-sharing layers report the pid that a process has in its own namespace.
    namesakes = [pid for pid in survey.holds if survey.table[pid].inner_pid == client.pid]
    return namesakes[0] if len(namesakes) == 1 else None


def find_leaks(gpu: Gpu, holders: Mapping[int, Holder], survey: Survey, driver: Driver) -> list[Leak]:
    """The memory in use that no live, visible process has allocated, and who keeps it allocated."""
    openers = [holder for holder in holders.values() if _pins(holder, gpu, survey)]
    ownerless = [client for client in gpu.clients or () if owner_of(client, survey, driver) is None]
    leaks = [_trace(client, openers, survey, driver) for client in ownerless]
    if rest := unlisted_memory(gpu):
        leaks.append(Leak(memory=rest))
    explained = {pid for leak in leaks for pid in leak.pinned_by}
    suspects = [
        holder.pid for holder in openers if holder.pid not in explained and _is_suspect(holder, survey)
    ]
    possible_owners = _possible_owners(openers, holders, survey)
    for leak in leaks:
        if is_normal(leak, gpu):
            leak.owner_dead = False  # Its pid may be that of a live process of Windows.
        elif leak.pinned_by or leak.owner in survey.hidden_pids:
            continue
        elif possible_owners and leak.owner is not None:
            leak.maybe_owned_by = possible_owners
        elif suspects:
            leak.pinned_by, leak.inferred = suspects, True
    return leaks


def _possible_owners(openers: list[Holder], holders: Mapping[int, Holder], survey: Survey) -> list[int]:
    """The live programs that NVML may know under the host's pids.

    That can be so only in a container in which NVML has recognised none of our processes.
    """
    if not survey.contained or any(holder.contexts for holder in holders.values()):
        return []
    return [
        holder.pid for holder in openers if holder.standing == "live" and holder.role in ("rank", "other")
    ]


def maps_a_device(pid: int, survey: Survey) -> bool:
    """CUDA maps the devices, and a forked child inherits that. A monitor only opens them."""
    return any(hold.mapped for hold in survey.holds.get(pid, ()))


def is_normal(leak: Leak, gpu: Gpu) -> bool:
    """Whether the operating system, where it manages the GPU's memory, explains it."""
    if leak.pinned_by:
        return False
    if gpu.memory_manager == "windows":
        return True  # NVML also lists the processes of Windows, which WSL cannot see.
    return gpu.memory_manager == "linux" and leak.owner is None


def _is_suspect(holder: Holder, survey: Survey) -> bool:
    """Whether it may pin memory that nothing else explains."""
    if holder.contexts:
        return False
    if holder.standing == "doubtful":
        return maps_a_device(holder.pid, survey)
    return holder.standing == "orphan"


def _is_heir(holder: Holder, owner: int, survey: Survey) -> bool:
    """Whether it has the dead owner's descriptors. A monitor that the owner started opened its own."""
    process = survey.table[holder.pid]
    # A launcher gives each rank a session or group of its own, and the rank's children keep its id.
    if owner not in (process.session, process.group):
        return False
    return process.forked or holder.orphan or maps_a_device(holder.pid, survey)


def _pids_are_ours(survey: Survey, driver: Driver) -> bool:
    return not (survey.contained and driver.reports_host_pids)


def _pins(holder: Holder, gpu: Gpu, survey: Survey) -> bool:
    holds = survey.holds.get(holder.pid, ())
    return any(hold.pins_memory and gpu.device in (hold.device, None) for hold in holds)


def _trace(client: Client, openers: list[Holder], survey: Survey, driver: Driver) -> Leak:
    """The leak of an entry that no live holder owns, with the heirs of its owner if that is dead."""
    leak = Leak(memory=client.memory, owner=client.pid)
    if not _pids_are_ours(survey, driver):
        return leak
    stuck = client.pid in survey.stuck_in_exit
    if survey.alive(client.pid) and not stuck:
        return leak
    leak.pinned_by = [holder.pid for holder in openers if _is_heir(holder, client.pid, survey)]
    if stuck:
        leak.pinned_by.append(client.pid)
    # Inside a container, a pid that we cannot find may be alive outside.
    leak.owner_dead = bool(leak.pinned_by) or client.pid in survey.table or not survey.contained
    return leak


def unlisted_memory(gpu: Gpu) -> int:
    """What is in use beyond NVML's list of processes. 0 if that is unknown, or no more than is usual."""
    if gpu.clients is None or gpu.memory_used is None:
        return 0
    listed = total_memory(client.memory for client in gpu.clients)
    if listed is None:
        return 0
    usual = _SLACK + _SLACK_PER_CLIENT * (len(gpu.clients) + len(gpu.instances))
    rest = gpu.memory_used - listed
    return rest if rest > usual else 0
