"""Decide which holders `reap` ends."""

from collections.abc import Sequence

from msgspec.structs import replace

from gpudoctor.diagnose.holders.findings import reap_by_pid
from gpudoctor.model.commands import as_typed
from gpudoctor.model.gpus import total_memory
from gpudoctor.model.holders import Holder, Holders
from gpudoctor.model.reaping import Reaping, Spared, Target
from gpudoctor.model.wording import size

_CODES = ("orphan-holder", "leaked-memory")


def choose_targets(found: Holders, named: Sequence[int]) -> Reaping:
    """The proven orphans; or, where pids are named, those of them that may be ended."""
    plan = Reaping(
        gaps=list(found.gaps), blind=found.blind and not (named or found.no_gpu), no_gpu=found.no_gpu
    )
    for holder in found.holders:
        if named and holder.pid not in named:
            continue
        if may_end(holder, bool(named)):
            plan.targets.append(_target(holder, bool(named)))
        else:
            plan.spared.append(_spared(holder, found))
    plan.expected_memory = _expected_memory(found, {target.pid for target in plan.targets})
    if not named:
        plan.findings = [finding for finding in found.findings if finding.code in _CODES]
    return plan


def may_end(holder: Holder, named: bool) -> bool:
    """Whether `reap` may end it: an orphan always, and any other that is not protected once it is named."""
    if not holder.devices:
        return False
    if holder.orphan:
        return True
    return named and holder.standing != "protected"


def confirmed(plan: Reaping, holders: dict[int, Holder]) -> Reaping:
    """The plan without the targets that a new look no longer bears out. It never gains one."""
    kept, spared = [], list(plan.spared)
    for target in plan.targets:
        holder = holders.get(target.pid)
        if holder is None or holder.start_ticks != target.start_ticks:
            reason = "it no longer holds a device"
        elif may_end(holder, target.named):
            kept.append(target)
            continue
        else:
            reason = f"on a second look, {holder.reason}"
        spared.append(Spared(pid=target.pid, name=target.name, reason=reason))
    return replace(plan, targets=kept, spared=spared)


def _target(holder: Holder, named: bool) -> Target:
    return Target(
        pid=holder.pid,
        start_ticks=holder.start_ticks,
        name=holder.name,
        role=holder.role,
        user=holder.user,
        reason=holder.reason,
        named=named,
    )


def _spared(holder: Holder, found: Holders) -> Spared:
    spared = Spared(pid=holder.pid, name=holder.name, reason=holder.reason + _pins(found, holder.pid))
    if holder.standing == "doubtful":
        spared.command = as_typed(reap_by_pid([holder.pid]))
    return spared


def _pins(found: Holders, pid: int) -> str:
    """Words on the leaked memory that a spared holder keeps allocated, if any."""
    leaks = [leak for gpu in found.gpus for leak in gpu.leaks if pid in leak.pinned_by]
    if not (memory := sum(leak.memory or 0 for leak in leaks)):
        return ""
    probably = "probably " if any(leak.inferred for leak in leaks) else ""
    return f"; it {probably}keeps {size(memory)} from coming back"


def _expected_memory(found: Holders, pids: set[int]) -> int | None:
    """What ending `pids` should free. A leak comes back only when the last process that pins it has gone."""
    if all(gpu.memory_used is None for gpu in found.gpus):
        return None
    sizes = [holder.memory for holder in found.holders if holder.pid in pids and holder.contexts]
    leaks = (leak for gpu in found.gpus for leak in gpu.leaks)
    sizes += (leak.memory for leak in leaks if leak.pinned_by and pids.issuperset(leak.pinned_by))
    return total_memory(sizes)
