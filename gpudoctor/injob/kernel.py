"""The few things that Linux offers a process and `os` does not."""

from __future__ import annotations

PR_SET_PDEATHSIG = 1
PR_SET_NAME = 15
PR_SET_CHILD_SUBREAPER = 36
PR_SET_PTRACER = 0x59616D61

_PF_FORKNOEXEC = 0x40


def prctl(option: int, value: int | bytes) -> None:
    """Ask for something that we can do without: sandboxes refuse some of these."""
    try:
        import ctypes
    except ImportError:  # A Python built without libffi.
        return
    zero = ctypes.c_ulong(0)
    argument = value if isinstance(value, bytes) else ctypes.c_ulong(value)
    ctypes.CDLL(None).prctl(option, argument, zero, zero, zero)


def start_ticks(pid: int | str = "self") -> int:
    """When a process started. With its pid, that names it for good."""
    return int(_stat_after_name(pid)[19])


def forked_without_exec() -> bool:
    """Whether this process still runs the program that it was forked from."""
    return bool(int(_stat_after_name("self")[6]) & _PF_FORKNOEXEC)


def taken_signals() -> int:
    """A mask of the signals that this process catches, ignores or blocks, C libraries included."""
    mask = 0
    with open("/proc/self/status", "rb") as file:
        for line in file:
            if line.startswith((b"SigCgt:", b"SigIgn:", b"SigBlk:")):
                mask |= int(line.split()[1], 16)
    return mask


def _stat_after_name(pid: int | str) -> list[bytes]:
    with open(f"/proc/{pid}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split()
