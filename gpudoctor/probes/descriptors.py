"""Ask the kernel about another process's descriptors, without touching the files behind them."""

import ctypes
import os
import stat
import struct

from gpudoctor.probes.devices import FileId, Inode
from gpudoctor.probes.procfs import ProcFs
from gpudoctor.readers.procfs import parse_status

_AT_STATX_DONT_SYNC = 0x4000
_STATX_TYPE_AND_INODE = 0x101
_STATX = struct.Struct("=28xH2xQ88xIIII112x")
_KCMP_FILE, _KCMP_FILES = 0, 2
_SYS_STATX, _SYS_KCMP = {"x86_64": (332, 312), "aarch64": (291, 272)}.get(os.uname().machine, (-1, -1))
_NAMES = [b"%d" % fd for fd in range(1024)]
_MOST_HOLES = 16
_SLASH = ord("/")
_syscall = ctypes.PyDLL(None).syscall  # These calls are too short to be worth releasing the GIL.
_Statx = ctypes.c_char * _STATX.size


def open_paths(
    task: int, folder: int, boring: set[bytes], like: int | None
) -> list[tuple[bytes, bytes]] | None:
    """The name and path of each descriptor in a task's open `fd` folder; None if it has none at all.

    Left out are pipes and sockets, `boring` paths, and descriptors that it shares with the task `like`.
    """
    # Since Linux 6.2 the folder's size is the number of descriptors. Most tables have few holes, and
    # trying the numbers in turn is much cheaper than listing them.
    count = os.fstat(folder).st_size
    tried = min(count, len(_NAMES))
    names = _NAMES[:tried]
    # Forks of one parent, such as DataLoader workers, share most of their descriptors. Comparing two
    # costs a third of reading one.
    if like is not None and same_open_file(task, like, tried // 2):
        names = [_NAMES[fd] for fd in range(tried) if _syscall(_SYS_KCMP, task, like, _KCMP_FILE, fd, fd)]
    paths: list[tuple[bytes, bytes]] = []
    seen = tried - len(names) + _read_links(folder, names, boring, paths)
    while seen < count and tried < min(count + _MOST_HOLES, len(_NAMES)):
        seen += _read_links(folder, [_NAMES[tried]], boring, paths)
        tried += 1
    if seen < count or not count or os.fstat(folder).st_size != count:
        seen += _read_links(
            folder, [name.encode() for name in os.listdir(folder) if int(name) >= tried], boring, paths
        )
    return paths if seen else None


def file_behind(name: bytes, folder: int) -> FileId | None:
    """What a link in an open /proc folder points at. Unlike `stat`, this asks no file server."""
    answer = _Statx()
    if _syscall(_SYS_STATX, folder, name, _AT_STATX_DONT_SYNC, _STATX_TYPE_AND_INODE, answer) == 0:
        mode, number, major, minor, filesystem_major, filesystem_minor = _STATX.unpack(answer)
        inode = Inode(os.makedev(filesystem_major, filesystem_minor), number)
        return FileId(inode, os.makedev(major, minor) if stat.S_ISCHR(mode) else None)
    # Old kernels and some sandboxes have no statx, and /dev is on no file server.
    try:
        if os.readlink(name, dir_fd=folder).startswith(b"/dev/"):
            return FileId.of(os.stat(name, dir_fd=folder))
    except OSError:
        pass
    return None


def open_flags(proc: ProcFs, task: int, fd: int) -> int:
    return int(parse_status(proc.read(task, "fdinfo", fd) or b"").get("flags", ["0"])[0], 8)


def private_pipes(proc: ProcFs, task: int) -> set[str] | None:
    """Its pipes, but for the standard streams, which it shares with whoever collects its output."""
    links = {fd: proc.link(task, "fd", fd) for fd in proc.numbers(task, "fd")}
    if not any(links.values()):
        return None
    pipes = {link for link in links.values() if link and link.startswith("pipe:")}
    return pipes - {links.get(stream) for stream in (0, 1, 2)}


def same_open_file(task: int, other: int, fd: int) -> bool:
    """Whether this descriptor comes from the same `open` in both. False where the kernel will not say."""
    return bool(_syscall(_SYS_KCMP, task, other, _KCMP_FILE, fd, fd) == 0)


def has_own_descriptors(pid: int, tid: int) -> bool:
    """Whether a thread has unshared its descriptor table from its process's."""
    return bool(_syscall(_SYS_KCMP, pid, tid, _KCMP_FILES, 0, 0) > 0)


def _read_links(folder: int, names: list[bytes], boring: set[bytes], paths: list[tuple[bytes, bytes]]) -> int:
    """Add to `paths`, and return how many of the descriptors are open."""
    readlink, closed = os.readlink, 0
    for name in names:
        try:
            link = readlink(name, dir_fd=folder)
        except PermissionError:
            raise
        except OSError:
            closed += 1
            continue
        if link[0] == _SLASH and link not in boring:
            paths.append((name, link))
    return len(names) - closed
