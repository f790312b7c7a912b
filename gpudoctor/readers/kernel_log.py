"""The NVIDIA driver's fault reports, in the output of dmesg or journalctl."""

import re

from msgspec import Struct

from gpudoctor.causes.xids import FATAL_SXID, MINOR_SXID, UNKNOWN_XID, XIDS, Xid

_XID = re.compile(r"(S?Xid) \((?:PCI:)?([\dA-Fa-f:.]{5,16})[^)]{0,40}\): (\d{1,6})\b(?:, pid='?(\d{1,7}))?")
_NOT_FATAL = re.compile(r"non-?fatal", re.IGNORECASE)


class XidReport(Struct, frozen=True):
    name: str  # `Xid 79` or `SXid 12028`.
    address: str  # The device's PCI address as the driver writes it: 0000:3b:00.
    pid: int | None  # In the host's namespace. It may be a bystander's.
    kind: Xid


def read_xid(line: str) -> XidReport | None:
    if not (found := _XID.search(line)):
        return None
    family, address, number, pid = found.groups()
    if family == "SXid":
        kind = FATAL_SXID if "Fatal" in line and not _NOT_FATAL.search(line) else MINOR_SXID
    else:
        kind = XIDS.get(int(number), UNKNOWN_XID)
        if _NOT_FATAL.search(line):
            kind = Xid(kind.meaning, "warning", MINOR_SXID.action)
    return XidReport(f"{family} {number}", address.lower(), int(pid) if pid else None, kind)
