"""The NVIDIA driver's fault reports, in the output of dmesg or journalctl."""

import re

from msgspec import Struct

from gpudoctor.causes import xids
from gpudoctor.causes.xids import Xid

_XID = re.compile(
    r"(S?Xid) \((?:PCI:)?([\dA-Fa-f:.]{5,16})[^)]{0,40}\): (\d{1,6})\b"
    r"(?:, pid='?(?:(\d{1,7})|<unknown>)'?)?(?:, name=[^,]{0,20})?"
)
_FATAL = re.compile(r"\bfatal", re.IGNORECASE)
_NOT_FATAL = re.compile(r"non-?fatal", re.IGNORECASE)
# An NVSwitch fault is followed by lines of register values, under the same number.
_CONTINUATION = re.compile(r", (?:Severity \d|Data \{)")
_NEW_RECOVERY = re.compile(r" to 0x[\da-f]+ \(([^)]{0,60})\)")
_ADDRESS = re.compile(r"\b[\da-f]{4}:[\da-f]{2}:[\da-f]{2}(?=\.\d)", re.IGNORECASE)
_BUS = re.compile(r"([\da-f]{4}):([\da-f]{2}):([\da-f]{2})")
_WITHOUT_XID = {"fallen off the bus": xids.OFF_THE_BUS, "RmInitAdapter failed": xids.FAILED_TO_START}


class XidReport(Struct, frozen=True):
    name: str  # `Xid 79` or `SXid 12028`; `Driver error` where the line has no number.
    address: str  # The device's PCI address as the driver writes it: 0000:3b:00.
    pid: int | None  # In the host's namespace. It may be a bystander's.
    kind: Xid

    @property
    def bus_id(self) -> int | None:
        """The address as NCCL numbers it, with the function's digit at the end."""
        found = _BUS.match(self.address)
        return int("".join(found.groups()) + "0", 16) if found else None


def read_xid(line: str) -> XidReport | None:
    """The Xid or SXid that this line reports. A line that only continues a report gives None."""
    if not (found := _XID.search(line)):
        return None
    family, address, number, pid = found.groups()
    detail = line[found.end() :]  # Without the process's name, which a job chooses.
    if family == "SXid" and _CONTINUATION.match(detail):
        return None
    kind = _switch_fault(detail) if family == "SXid" else _gpu_fault(int(number), detail)
    return XidReport(f"{family} {number}", address.lower(), int(pid) if pid else None, kind)


def read_lost_gpu(line: str) -> XidReport | None:
    """The loss of a GPU that this line reports without an Xid, as the driver does at boot."""
    if "NVRM: " not in line or "Xid (" in line:
        return None
    for words, kind in _WITHOUT_XID.items():
        if words in line:
            # dmesg splits one of these messages over three lines, with the address in the first.
            address = _ADDRESS.search(line)
            return XidReport("Driver error", address[0].lower() if address else "a GPU", None, kind)
    return None


def _switch_fault(detail: str) -> Xid:
    if _NOT_FATAL.search(detail):
        return xids.MINOR_SXID
    if _FATAL.search(detail):
        return xids.FATAL_SXID
    return xids.UNKNOWN_SXID


def _gpu_fault(number: int, detail: str) -> Xid:
    kind = xids.XIDS.get(number, xids.UNKNOWN_XID)
    if kind is xids.NVLINK and _NOT_FATAL.search(detail):
        return xids.MINOR_NVLINK
    if kind is xids.RECOVERY_CHANGED:
        return _recovery(detail)
    return kind


def _recovery(detail: str) -> Xid:
    """Judge `GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)` by its new value."""
    found = _NEW_RECOVERY.search(detail)
    action = found[1].lower() if found else ""
    if "reboot" in action:
        return xids.NEEDS_REBOOT
    if "reset" in action:
        return xids.NEEDS_RESET
    return xids.RECOVERY_CHANGED
