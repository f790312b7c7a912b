"""Read the kernel's log without consuming it."""

import os
import re
import time

from gpudoctor.model.checkup import KernelLine
from gpudoctor.probes.programs import run_program
from gpudoctor.readers.proc.procfs import text

_RECORD = re.compile(r"^(\d+),\d+,(\d+),[^;\n]*;(.*)", re.MULTILINE)
_DMESG_LINE = re.compile(r"(?:<\d+>)?(?:\[ *(\d+\.\d+)\] ?)?(.*)")
_FIRST_USER_PRIORITY = 8  # Programs can write to the log too, but not under the kernel's own facility.
_SECONDS_FOR_DMESG = 3.0


def read_kernel_ring() -> list[KernelLine] | None:
    """Oldest first; None where we may not read it."""
    now = time.clock_gettime(time.CLOCK_MONOTONIC)
    try:
        records = _RECORD.findall(text(_read_device()))
    except OSError:
        return _ask_dmesg(now)
    return [
        KernelLine(max(0.0, now - int(microseconds) / 1e6), message)
        for priority, microseconds, message in records
        if int(priority) < _FIRST_USER_PRIORITY
    ]


def _read_device() -> bytes:
    records: list[bytes] = []
    with open(os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as device:
        while True:
            try:
                record = device.read(1 << 13)
            except BrokenPipeError:  # The ring overtook us, and carries on from its oldest record.
                continue
            if not record:
                return b"".join(records)
            records.append(record)


def _ask_dmesg(now: float) -> list[KernelLine] | None:
    """A container has no /dev/kmsg, but may be allowed the system call that dmesg falls back on."""
    try:
        output = run_program(["dmesg"], _SECONDS_FOR_DMESG)
    except OSError:
        return None
    if output.status != 0:
        return None
    lines = filter(None, map(_DMESG_LINE.match, text(output.stdout).splitlines()))
    return [KernelLine(max(0.0, now - float(line[1])) if line[1] else None, line[2]) for line in lines]
