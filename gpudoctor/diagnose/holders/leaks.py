"""Join NVML's account of each GPU's memory with the processes that hold the GPU."""

from collections.abc import Mapping

from gpudoctor.model.gpus import Client, Driver, Gpu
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
        return None
    # Sandboxes and GPU-sharing layers report the pid that a process has in its own namespace.
    namesakes = [pid for pid in survey.holds if survey.table[pid].inner_pid == client.pid]
    return namesakes[0] if len(namesakes) == 1 else None


def find_leaks(gpu: Gpu, holders: Mapping[int, Holder], survey: Survey, driver: Driver) -> list[Leak]:
    """The memory in use that no live, visible process has allocated, and who keeps it allocated."""
    openers = [holder for holder in holders.values() if _pins(holder, gpu, survey)]
    leaks = [
        _trace(client, openers, survey, driver)
        for client in gpu.clients or ()
        if owner_of(client, survey, driver) is None
    ]
    if rest := unlisted_memory(gpu):
        leaks.append(Leak(memory=rest))
    for leak in leaks:
        if is_normal(leak, gpu):
            leak.owner_dead = False  # Its pid may be that of a live process of Windows.
    explained = {pid for leak in leaks for pid in leak.pinned_by}
    suspects = [
        holder.pid for holder in openers if holder.pid not in explained and _is_suspect(holder, survey)
    ]
    # Where NVML has recognised none of our processes, its pids may simply be the host's.
    strangers = survey.contained and not any(holder.contexts for holder in holders.values())
    programs = [
        holder.pid for holder in openers if holder.standing == "live" and holder.role in ("rank", "other")
    ]
    for leak in leaks:
        if leak.pinned_by or is_normal(leak, gpu) or leak.owner in survey.hidden_pids:
            continue
        if strangers and programs and leak.owner is not None:
            leak.maybe_owned_by = programs
        elif suspects:
            leak.pinned_by, leak.inferred = suspects, True
    return leaks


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
    leak = Leak(memory=client.memory, owner=client.pid)
    if _pids_are_ours(survey, driver) and (
        not survey.alive(client.pid) or client.pid in survey.stuck_in_exit
    ):
        leak.pinned_by = [holder.pid for holder in openers if _is_heir(holder, client.pid, survey)]
        if client.pid in survey.stuck_in_exit:
            leak.pinned_by.append(client.pid)
        # Inside a container, a pid that we cannot find may be alive outside.
        leak.owner_dead = bool(leak.pinned_by) or client.pid in survey.table or not survey.contained
    return leak


def unlisted_memory(gpu: Gpu) -> int:
    if gpu.clients is None or gpu.memory_used is None or any(c.memory is None for c in gpu.clients):
        return 0
    rest = gpu.memory_used - sum(client.memory or 0 for client in gpu.clients)
    return rest if rest > _SLACK + _SLACK_PER_CLIENT * (len(gpu.clients) + len(gpu.instances)) else 0
