"""Put orphans and leaks into words, with the command that deals with each."""

from collections.abc import Iterable, Mapping

from gpudoctor.diagnose.holders.leaks import is_normal, maps_a_device
from gpudoctor.diagnose.holders.orphans import WORKERS, creator_fate
from gpudoctor.diagnose.processes.roles import is_engine
from gpudoctor.model.findings import Finding
from gpudoctor.model.gpus import Driver
from gpudoctor.model.holders import GpuUse, Holder, Holders, Leak, Selection, Survey
from gpudoctor.model.wording import count, listing, size

_MOST_EVIDENCE = 4


def holder_findings(
    result: Holders, holders: Mapping[int, Holder], survey: Survey, driver: Driver, selection: Selection
) -> list[Finding]:
    cards = {card.index: card for card in driver.gpus}
    findings = []
    for gpu in result.gpus:
        for leak in gpu.leaks:
            if leak.pinned_by:
                findings.append(_pinned(gpu, leak, holders, selection))
            elif is_normal(leak, cards[gpu.index]):
                findings.append(_normal(gpu, leak))
            else:
                findings.append(_unexplained(gpu, leak, survey))
    if orphans := [holder for holder in result.holders if holder.orphan]:
        findings.append(_orphans(orphans, selection))
    if doubtful := [holder for holder in result.holders if _may_be_left_over(holder, survey)]:
        findings.append(_doubtful(doubtful, survey))
    return findings


def reap_command(pids: Iterable[int] = (), selection: Selection | None = None) -> str:
    """It reaches no further than what the user was looking at."""
    words = ["gpudoctor reap", *map(str, pids)]
    if selection:
        words += (f"--gpu {index}" for index in selection.gpus)
        words += [] if selection.uid is None else [f"--user {selection.uid}"]
        words += [f"--job {selection.slurm_job}"] if selection.slurm_job else []
    return " ".join(words)


def _may_be_left_over(holder: Holder, survey: Survey) -> bool:
    """Whether it is doubtful and shows some sign of a job. A daemon that only monitors shows none."""
    if holder.standing != "doubtful":
        return False
    process = survey.table[holder.pid]
    used_cuda = bool(holder.contexts) or maps_a_device(holder.pid, survey)
    return used_cuda or holder.role in WORKERS or process.has_framework or is_engine(process)


def _amount(gpu: GpuUse, leak: Leak) -> str:
    return f"{'Memory' if leak.memory is None else size(leak.memory)} on GPU {gpu.index}"


def _nvml_says(leak: Leak) -> str:
    if leak.owner is None:
        return f"NVML counts {size(leak.memory)} more in use than it lists for processes"
    state = "is dead" if leak.owner_dead else "is no holder that can be seen from here"
    amount = "memory" if leak.memory is None else size(leak.memory)
    return f"NVML charges {amount} to pid {leak.owner}, which {state}"


def _pinned(gpu: GpuUse, leak: Leak, holders: Mapping[int, Holder], selection: Selection) -> Finding:
    pinners = [holders[pid] for pid in leak.pinned_by if pid in holders]
    if not pinners:
        return Finding(
            code="leaked-memory",
            severity="error",
            summary=f"{_amount(gpu, leak)} belongs to pid {leak.owner}, which is stuck in exit",
            evidence=[_nvml_says(leak)],
            remedy="No signal can help. Revive the mount or driver that it waits for, or reboot.",
        )
    pids = listing(holder.pid for holder in pinners)
    proven = all(holder.orphan for holder in pinners)
    noun = ("orphaned worker" if proven else "left-over pid") + ("s" if len(pinners) > 1 else "")
    whose = f"belongs to dead pid {leak.owner}" if leak.owner_dead else "belongs to no visible process"
    link = "probably pinned by" if leak.inferred else "pinned by its"
    seen = f"{gpu.device or 'the GPU'} is open in {pids}"
    guess = f"nothing else explains the memory, so {pids} inherited the descriptors that pin it"
    others = [holder.pid for holder in pinners if not holder.orphan]
    return Finding(
        code="leaked-memory",
        severity="error",
        summary=f"{_amount(gpu, leak)} {whose}, {link} {noun} {pids}",
        evidence=[_nvml_says(leak), seen if leak.inferred else f"{seen}, in its session or process group"],
        inferred=[guess] if leak.inferred else [],
        remedy="End them, and the memory comes back:" if proven else "If their work is not needed, end them:",
        commands=[reap_command(leak.pinned_by) if others else reap_command(selection=selection)],
    )


def _normal(gpu: GpuUse, leak: Leak) -> Finding:
    return Finding(
        code="unaccounted-memory",
        severity="info",
        summary=f"{_amount(gpu, leak)} belongs to no visible process, which is normal on this machine",
        evidence=[_nvml_says(leak), "the operating system manages this GPU's memory, and uses it too"],
        remedy="Nothing, unless a job runs out of GPU memory.",
    )


def _unexplained(gpu: GpuUse, leak: Leak, survey: Survey) -> Finding:
    finding = Finding(
        code="unaccounted-memory",
        severity="warning",
        summary=f"{_amount(gpu, leak)} is in use, and nothing visible accounts for it",
        evidence=[_nvml_says(leak)],
        remedy=f"If it stays, reset the GPU while it is idle: nvidia-smi --gpu-reset -i {gpu.index}",
    )
    if leak.owner_dead:
        finding.code, finding.severity = "leaked-memory", "error"
        finding.summary = (
            f"{_amount(gpu, leak)} belongs to dead pid {leak.owner}, and nothing visible pins it"
        )
    if leak.maybe_owned_by:
        finding.severity = "info"
        finding.inferred = [f"that is probably the host's number for pid {listing(leak.maybe_owned_by)}"]
    elif leak.owner in survey.hidden_pids:
        finding.severity = "info"
        finding.summary = f"{_amount(gpu, leak)} belongs to pid {leak.owner} of another user"
    elif survey.stuck_in_exit:
        finding.inferred = [f"pid {listing(survey.stuck_in_exit)}, stuck in exit, may still hold the GPU"]
    if survey.contained:
        finding.remedy = "Run `gpudoctor fds` on the host, which sees every container's processes."
    elif survey.hidden or len(survey.uninspected) > 1:
        finding.remedy = "Look again as root, who sees every user's processes."
    return finding


def _by_reason(holders: list[Holder]) -> list[tuple[str, list[int]]]:
    pids: dict[str, list[int]] = {}
    for holder in holders:
        pids.setdefault(holder.reason, []).append(holder.pid)
    return list(pids.items())[:_MOST_EVIDENCE]


def _reasons(holders: list[Holder]) -> list[str]:
    return [f"pid {listing(pids)}: {reason}" for reason, pids in _by_reason(holders)]


def _orphans(orphans: list[Holder], selection: Selection) -> Finding:
    pinning = any(holder.access == "fd" for holder in orphans)
    verb = ("hold" if pinning else "refer") + ("s" if len(orphans) == 1 else "")
    what = "a GPU open" if pinning else "to a GPU, without pinning its memory"
    pids = listing(holder.pid for holder in orphans)
    return Finding(
        code="orphan-holder",
        severity="error" if pinning else "warning",
        summary=f"{count(len(orphans), 'orphaned worker')} ({pids}) still {verb} {what}",
        evidence=_reasons(orphans),
        remedy="End them; live jobs are spared:",
        commands=[reap_command(selection=selection)],
    )


def _doubtful(doubtful: list[Holder], survey: Survey) -> Finding:
    processes = [survey.table[holder.pid] for holder in doubtful]
    # A detached job is common and fine. An engine without its server does nobody any good.
    useless = any(is_engine(process) and creator_fate(process, survey).gone for process in processes)
    pids = [holder.pid for holder in doubtful]
    return Finding(
        code="doubtful-holder",
        severity="warning" if useless else "info",
        summary=f"{count(len(pids), 'holder')} ({listing(pids)}) may be left over from a job that has ended",
        evidence=_reasons(doubtful),
        remedy="If their work is not needed, end them by name:",
        commands=[reap_command(alike) for _, alike in _by_reason(doubtful)],
    )
