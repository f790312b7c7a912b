"""Recent Xids and OOM kills, from the kernel's log."""

import re
from collections import Counter
from collections.abc import Sequence

from gpudoctor.diagnose.health import finding
from gpudoctor.model.checkup import Check, KernelLine, Measure
from gpudoctor.model.findings import Finding, Gap, Severity
from gpudoctor.model.wording import count, duration
from gpudoctor.probes.kernel_ring import read_kernel_ring
from gpudoctor.readers.kernel_log import read_xid

# A hardware fault stays until somebody acts. An OOM kill is over once the memory is free.
_XID_SECONDS = 24 * 3600
_OOM_SECONDS = 3600
_SEVERITIES: dict[str, Severity] = {"hardware": "error", "unknown": "warning"}
_OOM_KILL = re.compile(r"[Oo]ut of memory.*: Killed process (\d+) \((.{0,15})\)")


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
    reports = [(xid, line) for line in lines if (xid := read_xid(line.text))]
    times = Counter((xid.name, xid.address) for xid, _ in reports)
    latest = {(xid.name, xid.address): (xid, line) for xid, line in reports}
    findings = [
        Finding(
            code="gpu-hardware" if xid.kind.blame == "hardware" else "xid",
            severity=_SEVERITIES.get(xid.kind.blame, "info"),
            summary=f"{xid.name} on {xid.address}{_when(line)}: {xid.kind.meaning}",
            evidence=[line.text, f"logged {count(times[key], 'time')}"],
            remedy=f"{xid.kind.action[0].upper()}{xid.kind.action[1:]}.",
        )
        for key, (xid, line) in latest.items()
    ]
    measures = [
        Measure("recent_xids", n, {"xid": name, "pci": address}) for (name, address), n in times.items()
    ]
    command = "sudo dmesg -T | grep Xid"
    return Check.of("xids", f"none in the last {duration(_XID_SECONDS)}", findings, (), command, measures)


def _oom_kills(lines: Sequence[KernelLine]) -> Check:
    kills = [(kill, line) for line in reversed(lines) if (kill := _OOM_KILL.search(line.text))]
    findings = [
        finding("host-oom", "warning", f"the kernel killed pid {kill[1]} ({kill[2]}) for memory{_when(line)}")
        for kill, line in kills
    ]
    command = "sudo dmesg -T | grep -i 'out of memory'"
    measures = [Measure("recent_oom_kills", len(kills))]
    return Check.of(
        "oom-kills", f"none in the last {duration(_OOM_SECONDS)}", findings, (), command, measures
    )
