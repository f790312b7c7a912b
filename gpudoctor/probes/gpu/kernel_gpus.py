"""The GPUs that NVIDIA's kernel module has taken on. NVML leaves out one that fails to start."""

import errno
import glob
import os
import re
from collections.abc import Collection
from pathlib import Path

_FOLDERS = "/proc/driver/nvidia/gpus/*"
_MINOR = re.compile(rb"^Device Minor:\s*(\d+)", re.MULTILINE)
_EXCLUDED = re.compile(rb"^(?:GPU Excluded|Blacklisted):\s*Yes", re.MULTILINE)
# A container lacks the node, a device cgroup refuses it, or its mode does.
_WITHHELD = (errno.ENOENT, errno.EPERM, errno.EACCES)


def count_gpus() -> int:
    """How many GPUs NVML may have to start. It does not call into the driver."""
    # On a fresh machine the device nodes appear only once NVML has run.
    return len(glob.glob("/dev/nvidia[0-9]*")) or len(glob.glob(_FOLDERS))


def gpus_besides(minors: Collection[int]) -> list[str]:
    """The PCI addresses of the GPUs that we may use, other than those with these minors. It can block."""
    addresses = []
    for folder in sorted(map(Path, glob.glob(_FOLDERS))):
        minor = _minor_in_use(folder)
        if minor is not None and minor not in minors and _may_open(f"/dev/nvidia{minor}"):
            addresses.append(folder.name)
    return addresses


def _minor_in_use(folder: Path) -> int | None:
    """None for a GPU that the administrator has excluded, or that we cannot identify."""
    try:
        information = (folder / "information").read_bytes()
    except OSError:
        return None
    found = _MINOR.search(information)
    if not found or _EXCLUDED.search(information):
        return None
    return int(found[1])


def _may_open(device: str) -> bool:
    """Whether we are allowed to open it. A broken GPU is allowed, and fails with another error."""
    try:
        os.close(os.open(device, os.O_RDONLY))
    except OSError as error:
        return error.errno not in _WITHHELD
    return True
