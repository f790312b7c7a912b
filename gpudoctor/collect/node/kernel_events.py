"""Recent Xids and OOM kills, from the kernel's log."""

import re
from collections.abc import Sequence

from gpudoctor.causes import death_codes
from gpudoctor.causes.xids import FAILED_TO_START, XidFault
from gpudoctor.diagnose.node.health import finding
from gpudoctor.model.checkup import Check, KernelLine, Measure
from gpudoctor.model.findings import Finding, Gap
from gpudoctor.model.wording import count, duration
from gpudoctor.probes.proc.kernel_ring import read_kernel_ring
from gpudoctor.readers.logs.xid import XidReport, read_lost_gpu, read_xid

# A hardware fault stays until somebody acts. An OOM kill is over once the memory is free.
_XID_SECONDS = 24 * 3600
_OOM_SECONDS = 3600
# A GPU may start at the next try. One that does not is logged again whenever NVML runs.
_FAILED_START_SECONDS = 3600
_GRAVITY: dict[XidFault, int] = {"hardware": 2, "unknown": 1}
_OOM_KILL = re.compile(r"[Oo]ut of memory.*: Killed process (\d+) \((.{0,15})\)")

_Report = tuple[XidReport, KernelLine]


def check_kernel_log() -> list[Check]:
    lines = read_kernel_ring()
    if lines is None:
        gap = Gap("the kernel log", "it cannot be read from here", "run as root on the host")
        return [Check.of(name, "", gaps=[gap]) for name in ("xids", "oom-kills")]
    return [_xids(_recent(lines, _XID_SECONDS)), _oom_kills(_recent(lines, _OOM_SECONDS))]


def _recent(lines: Sequence[KernelLine], seconds: float) -> list[KernelLine]:
    return [line for line in lines if line.age is None or line.age <= seconds]


def _when(line: KernelLine) -> str:
    return "" if line.age is None else f", {duration(line.age)} ago"


def _xids(lines: Sequence[KernelLine]) -> Check:
    numbered = [(xid, line) for line in lines if (xid := read_xid(line.text))]
    findings, gaps = [], []
    for alike in _grouped(numbered + _losses_without_xid(lines, numbered)):
        # The latest of the gravest: a mild report does not undo a fatal one with the same number.
        xid, line = max(reversed(alike), key=lambda report: _GRAVITY.get(report[0].kind.blame, 0))
        findings.append(_xid_finding(xid, line, len(alike)))
        if xid.kind.blame == "unknown":
            why = f"{xid.kind.meaning}, so it is no evidence for or against the hardware"
            gaps.append(Gap(f"what {xid.name} on {xid.address} means", why, xid.kind.action))
    measures = [
        Measure("recent_xids", len(alike), {"xid": alike[0][0].name, "pci": alike[0][0].address})
        for alike in _grouped(numbered)
    ]
    command = "sudo dmesg -T | grep -E 'NVRM|Xid'"
    return Check.of("xids", f"none in the last {duration(_XID_SECONDS)}", findings, gaps, command, measures)


def _grouped(reports: list[_Report]) -> list[list[_Report]]:
    """The reports by number and device."""
    groups: dict[tuple[str, str], list[_Report]] = {}
    for xid, line in reports:
        groups.setdefault((xid.name, xid.address), []).append((xid, line))
    return list(groups.values())


def _losses_without_xid(lines: Sequence[KernelLine], numbered: list[_Report]) -> list[_Report]:
    """The driver's reports of lost GPUs, except those that an Xid repeats."""
    known = {(xid.kind, xid.address) for xid, _ in numbered}
    losses = []
    for line in lines:
        loss = read_lost_gpu(line.text)
        if loss is None or (loss.kind, loss.address) in known:
            continue
        if loss.kind is FAILED_TO_START and (line.age or 0) > _FAILED_START_SECONDS:
            continue
        losses.append((loss, line))
    return losses


def _xid_finding(xid: XidReport, line: KernelLine, times: int) -> Finding:
    broken = xid.kind.blame == "hardware"
    return Finding(
        code=death_codes.GPU_HARDWARE if broken else "xid",
        severity="error" if broken else "info",
        summary=f"{xid.name} on {xid.address}{_when(line)}: {xid.kind.meaning}",
        evidence=[line.text, f"logged {count(times, 'time')}"],
        remedy=xid.kind.remedy,
    )


def _oom_kills(lines: Sequence[KernelLine]) -> Check:
    kills = [(kill, line) for line in reversed(lines) if (kill := _OOM_KILL.search(line.text))]
    findings = [
        finding(
            death_codes.HOST_OOM,
            "warning",
            f"the kernel killed pid {kill[1]} ({kill[2]}) for memory{_when(line)}",
        )
        for kill, line in kills
    ]
    command = "sudo dmesg -T | grep -i 'out of memory'"
    measures = [Measure("recent_oom_kills", len(kills))]
    return Check.of(
        "oom-kills", f"none in the last {duration(_OOM_SECONDS)}", findings, (), command, measures
    )
