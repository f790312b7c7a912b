"""Judge the Xids and OOM kills in the kernel's log, for `check`."""

from collections.abc import Sequence
from typing import NamedTuple

from gpudoctor.causes import death_codes
from gpudoctor.causes.findings import make_finding
from gpudoctor.causes.xids import FAILED_TO_START, Xid, XidFault
from gpudoctor.model.checkup import Check, KernelLine, Measure
from gpudoctor.model.commands import ShellLine
from gpudoctor.model.findings import Finding, Gap
from gpudoctor.model.wording import count, duration

# A hardware fault stays until somebody acts. An OOM kill is over once the memory is free.
_XID_SECONDS = 24 * 3600
_OOM_SECONDS = 3600
# A GPU may start at the next try. One that does not is logged again whenever NVML runs.
_FAILED_START_SECONDS = 3600
_GRAVITY: dict[XidFault, int] = {"hardware": 2, "unknown": 1}
_SHOW_XIDS = ShellLine("sudo dmesg -T | grep -E 'NVRM|Xid'")
_SHOW_OOM_KILLS = ShellLine("sudo dmesg -T | grep -i 'out of memory'")


class GpuEvent(NamedTuple):
    """An Xid, or the driver's report of a lost GPU, which has no number."""

    name: str
    address: str
    kind: Xid
    line: KernelLine


class OomKill(NamedTuple):
    pid: int
    name: str
    line: KernelLine


def judge_xids(xids: Sequence[GpuEvent], losses: Sequence[GpuEvent]) -> Check:
    """The `xids` line. Events are in the log's order."""
    recent = [xid for xid in xids if _is_within(xid.line, _XID_SECONDS)]
    groups = _grouped(recent + _losses_without_xid(losses, recent))
    findings, gaps = [], []
    for alike in groups:
        # The latest of the gravest: a mild report does not undo a fatal one with the same number.
        event = max(reversed(alike), key=lambda one: _GRAVITY.get(one.kind.blame, 0))
        findings.append(_xid_finding(event, len(alike)))
        if event.kind.blame == "unknown":
            gaps.append(_unknown_xid_gap(event))
    measures = [
        Measure("recent_xids", len(alike), {"xid": alike[0].name, "pci": alike[0].address})
        for alike in _grouped(recent)
    ]
    fine = f"none in the last {duration(_XID_SECONDS)}"
    kind = ",".join(sorted({alike[0].name for alike in groups}))
    return Check.of("xids", fine, findings, gaps, _SHOW_XIDS, measures, kind)


def judge_oom_kills(kills: Sequence[OomKill]) -> Check:
    """The `oom-kills` line, which names the latest first."""
    recent = [kill for kill in reversed(kills) if _is_within(kill.line, _OOM_SECONDS)]
    findings = [_oom_finding(kill) for kill in recent]
    measures = [Measure("recent_oom_kills", len(recent))]
    fine = f"none in the last {duration(_OOM_SECONDS)}"
    return Check.of("oom-kills", fine, findings, (), _SHOW_OOM_KILLS, measures)


def _is_within(line: KernelLine, seconds: float) -> bool:
    return line.age is None or line.age <= seconds


def _when(line: KernelLine) -> str:
    return "" if line.age is None else f", {duration(line.age)} ago"


def _grouped(events: list[GpuEvent]) -> list[list[GpuEvent]]:
    """The events by number and device."""
    groups: dict[tuple[str, str], list[GpuEvent]] = {}
    for event in events:
        groups.setdefault((event.name, event.address), []).append(event)
    return list(groups.values())


def _losses_without_xid(losses: Sequence[GpuEvent], xids: list[GpuEvent]) -> list[GpuEvent]:
    """The recent reports of lost GPUs, except those that an Xid repeats."""
    repeated = {(xid.kind, xid.address) for xid in xids}
    kept = []
    for loss in losses:
        seconds = _FAILED_START_SECONDS if loss.kind is FAILED_TO_START else _XID_SECONDS
        if _is_within(loss.line, seconds) and (loss.kind, loss.address) not in repeated:
            kept.append(loss)
    return kept


def _xid_finding(event: GpuEvent, times: int) -> Finding:
    broken = event.kind.blame == "hardware"
    return make_finding(
        death_codes.GPU_HARDWARE if broken else "xid",
        "error" if broken else "info",
        f"{event.name} on {event.address}{_when(event.line)}: {event.kind.meaning}",
        evidence=[event.line.text, f"logged {count(times, 'time')}"],
        remedy=event.kind.remedy,
    )


def _unknown_xid_gap(event: GpuEvent) -> Gap:
    why = f"{event.kind.meaning}, so it is no evidence for or against the hardware"
    return Gap(f"what {event.name} on {event.address} means", why, event.kind.action, kind=event.name)


def _oom_finding(kill: OomKill) -> Finding:
    summary = f"the kernel killed pid {kill.pid} ({kill.name}) for memory{_when(kill.line)}"
    return make_finding(death_codes.HOST_OOM, "warning", summary)
