"""Plan which holders to end; and, as a separate step, prove the plan again and end them."""

import os
import time

from msgspec.structs import replace

from gpudoctor.act.reap.safe_kill import end_pinned, pinned
from gpudoctor.act.reap.syslog import log
from gpudoctor.causes.findings import make_finding
from gpudoctor.collect.node.holders import inspection_fix, survey_holders, survey_node
from gpudoctor.diagnose.holders.describe import describe_holders, judge_holders
from gpudoctor.diagnose.holders.reap_plan import choose_targets, confirmed
from gpudoctor.model.errors import UserError
from gpudoctor.model.findings import Finding
from gpudoctor.model.gpus import Driver
from gpudoctor.model.holders import Holder, Selection, Survey
from gpudoctor.model.process import Process
from gpudoctor.model.reaping import Reaping, Spared, Target
from gpudoctor.model.wording import listing, size
from gpudoctor.probes.deadline import leftover_gaps
from gpudoctor.probes.gpu.nvml import read_load
from gpudoctor.probes.proc.procfs import ProcFs

_SECONDS_BETWEEN_LOOKS = 0.3
_SECONDS_FOR_MEMORY = 3.0
_ENOUGH = 0.9  # The share of the expected memory that counts as all of it.
_proc = ProcFs()


def plan_reaping(selection: Selection) -> Reaping:
    """What two looks agree should be ended. Signals nothing."""
    survey, driver = survey_node()
    plan = choose_targets(judge_holders(survey, driver, selection), selection.pids)
    plan.spared += _named_in_vain(plan, survey, selection)
    plan.gaps += leftover_gaps()
    if not plan.targets:
        return plan
    time.sleep(_SECONDS_BETWEEN_LOOKS)
    return confirmed(plan, _look_again())


def carry_out(plan: Reaping, grace: float) -> Reaping:
    """End those of the plan's targets that still prove to be what it says, and no others."""
    if not plan.targets:
        return plan
    before = _memory_in_use() if plan.expected_memory is not None else None
    # Pinned first, so that the proof is about the very processes that get the signals.
    with pinned((target.pid, target.start_ticks) for target in plan.targets) as handles:
        holders = _look_again()
        present = {handle.pid for handle in handles if not handle.gone()}
        result = confirmed(replace(plan, targets=[t for t in plan.targets if t.pid in present]), holders)
        doomed = {target.pid: target for target in result.targets}
        log(
            [
                f"uid {os.getuid()} ends pid {t.pid} ({t.name}) of {t.user}: {t.reason}"
                for t in doomed.values()
            ]
        )
        endings = end_pinned([handle for handle in handles if handle.pid in doomed], grace)
    result.targets = [replace(doomed[e.pid], outcome=e.outcome, waits_on=e.waits_on) for e in endings]
    result.targets += (
        replace(target, outcome="gone") for target in plan.targets if target.pid not in present
    )
    result.targets.sort(key=lambda target: target.pid)
    left = [target for target in result.targets if target.left]
    log([f"pid {target.pid} was not ended: {target.outcome}" for target in left])
    if before is not None:
        result.freed_memory = _await_memory(before, 0 if left else plan.expected_memory or 0)
    result.findings = [_survivor(target) for target in left] or _shortfall(result)
    result.gaps = list(dict.fromkeys(plan.gaps + leftover_gaps()))
    return result


def _look_again() -> dict[int, Holder]:
    # The proof rests on /proc alone, so a wedged driver cannot hold it up.
    return describe_holders(survey_holders(), Driver(state="absent"))


def _named_in_vain(plan: Reaping, survey: Survey, selection: Selection) -> list[Spared]:
    """Why each named pid that is not among the chosen holders is left alone."""
    if denied := sorted(survey.uninspected.intersection(selection.pids) - survey.holds.keys()):
        raise UserError(f"pid {listing(denied)} cannot be inspected", inspection_fix())
    judged = {target.pid for target in plan.targets} | {spared.pid for spared in plan.spared}
    processes = {pid: _proc.process(pid) for pid in selection.pids if pid not in judged}
    if processes and not judged and not any(processes.values()):
        raise UserError(
            f"there is no process {listing(processes)}", "see `gpudoctor fds` for the present holders"
        )
    return [
        Spared(pid=pid, name=process.name if process else None, reason=_why_left_alone(process, survey))
        for pid, process in processes.items()
    ]


def _why_left_alone(process: Process | None, survey: Survey) -> str:
    if process is None or process.dead:
        return "it has already ended"
    if process.pid in survey.stuck_in_exit:
        return "it is stuck in exit, where no signal can help"
    if process.pid in survey.holds:
        return "it is outside --gpu, --user or --job"
    return "it holds no GPU device"


def _memory_in_use() -> dict[int, int] | None:
    return {gpu.index: gpu.memory_used for gpu in read_load().gpus if gpu.memory_used is not None} or None


def _await_memory(before: dict[int, int], expected: int) -> int | None:
    """How much has come back. The driver frees it a moment after the last descriptor is closed."""
    stop = time.monotonic() + _SECONDS_FOR_MEMORY
    while now := _memory_in_use():
        freed = sum(max(0, used - now.get(index, used)) for index, used in before.items())
        if freed >= _ENOUGH * expected or time.monotonic() > stop:
            return freed
        time.sleep(0.1)
    return None


def _survivor(target: Target) -> Finding:
    if target.outcome == "denied":
        return make_finding(
            "doubtful-holder" if target.named else "orphan-holder",
            "error",
            f"pid {target.pid} may not be signalled by this user",
            remedy="Run as root.",
        )
    return make_finding(
        "unkillable-holder",
        "error",
        f"pid {target.pid} outlived SIGKILL, and still holds its GPU",
        evidence=[f"it is in {target.waits_on}"],
        commands=[["sudo", "cat", f"/proc/{target.pid}/stack"]],
    )


def _shortfall(result: Reaping) -> list[Finding]:
    freed, expected = result.freed_memory, result.expected_memory
    if freed is None or expected is None or freed >= _ENOUGH * expected:
        return []
    return [
        make_finding(
            "leaked-memory",
            "warning",
            f"only {size(freed)} of the expected {size(expected)} has come back",
            remedy="Something else pins it, or a new job has taken it. Look again:",
            commands=[["gpudoctor", "fds"]],
        )
    ]
