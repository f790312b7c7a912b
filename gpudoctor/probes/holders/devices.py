"""Recognise the files that we are looking for. Neither a path nor an inode alone finds every GPU holder."""

import contextlib
import os
import re
import stat
from collections.abc import Iterable
from typing import NamedTuple

from gpudoctor.probes.proc.procfs import ProcFs
from gpudoctor.readers.proc.procfs import text

_JETSON_NODES = r"nvgpu(?:/[\w-]+){0,2}|nvhost-(?:\w+-)*gpu"
GPU_DEVICE = re.compile(rf"/dev/(?:nvidia[\w-]*(?:/[\w-]+)?|kfd|dxg|{_JETSON_NODES})")

_NVIDIA_MAJOR = 195
# By a driver's name in /proc/devices: the nodes of special minors, and the pattern for the rest.
_NODES: dict[str, tuple[dict[int, str], str]] = {
    "nvidia": ({254: "nvidia-modeset", 255: "nvidiactl"}, "nvidia{}"),
    "nvidia-uvm": ({1: "nvidia-uvm-tools"}, "nvidia-uvm"),
    "nvidia-caps": ({}, "nvidia-caps/nvidia-cap{}"),
    "nvidia-caps-imex-channels": ({}, "nvidia-caps-imex-channels/channel{}"),
    "nvidia-nvswitch": ({255: "nvidia-nvswitchctl"}, "nvidia-nvswitch{}"),
    "nvidia-nvlink": ({}, "nvidia-nvlink"),
    "kfd": ({}, "kfd"),
}


class Inode(NamedTuple):
    filesystem: int
    number: int


class FileId(NamedTuple):
    inode: Inode
    device: int | None  # `st_rdev`, for a character device.

    @classmethod
    def of(cls, status: os.stat_result) -> "FileId":
        device = status.st_rdev if stat.S_ISCHR(status.st_mode) else None
        return cls(Inode(status.st_dev, status.st_ino), device)


class Files:
    """Exactly these files, by inode, as fuser matches them."""

    def __init__(self, files: dict[str, FileId]) -> None:
        self.files = files
        self.names = {file.inode: path for path, file in reversed(files.items())}
        filesystems = {inode.filesystem for inode in self.names}
        # A process maps none of them unless its `maps` holds one of these.
        self.hints = [b" %02x:%02x " % (os.major(number), os.minor(number)) for number in filesystems]

    def match(self, path: str, file: FileId | None) -> str | None:
        """Our name for a file that a process knows as `path`, if it is one of ours."""
        return self.names.get(file.inode) if file else None


class GpuDevices(Files):
    """Every GPU device, by its number, name or inode; and some other files by inode."""

    def __init__(self, proc: ProcFs, others: dict[str, FileId]) -> None:
        super().__init__(identify(_nodes_in(["/dev"])) | others)
        self.hints += [b"/dev/nvidia", b"/dev/kfd", b"/dev/dxg", b"/dev/nvgpu", b"/dev/nvhost-"]
        drivers = re.findall(r"(\d+) (\S+)", text(proc.read("devices") or b"").partition("Block")[0])
        self._drivers = {int(major): name for major, name in drivers if name in _NODES}
        self._drivers[_NVIDIA_MAJOR] = "nvidia"

    def match(self, path: str, file: FileId | None) -> str | None:
        if file and file.device is not None and (driver := self._drivers.get(os.major(file.device))):
            special, usual = _NODES[driver]
            minor = os.minor(file.device)
            return "/dev/" + special.get(minor, usual.format(minor))
        path = path.removesuffix(" (deleted)")
        return path if GPU_DEVICE.fullmatch(path) else super().match(path, file)


def identify(paths: Iterable[str]) -> dict[str, FileId]:
    """Those that exist. Blocks if one is on a stalled mount."""
    files = {}
    for path in paths:
        with contextlib.suppress(OSError):
            files[path] = FileId.of(os.stat(path))
    return files


def _nodes_in(folders: list[str]) -> list[str]:
    nodes: list[str] = []
    for folder in folders:
        with contextlib.suppress(OSError):
            paths = filter(GPU_DEVICE.fullmatch, (f"{folder}/{name}" for name in sorted(os.listdir(folder))))
            for path in paths:
                (folders if os.path.isdir(path) else nodes).append(path)
    return nodes
