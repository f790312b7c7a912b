"""Ask the kernel about another process's descriptors, without touching the files behind them."""

import ctypes
import errno
import os
import stat
import struct
from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

from gpudoctor.probes.deadline import note_progress
from gpudoctor.probes.holders.devices import FileId, Inode
from gpudoctor.probes.proc.procfs import ProcFs
from gpudoctor.readers.proc.procfs import parse_status

_BATCH = 256
_DOTS = 2  # In an `fd` folder, descriptor N is at offset N + 2, after `.` and `..`.
_AT_STATX_DONT_SYNC = 0x4000
_STATX_TYPE_AND_INODE = 0x101
_STATX = struct.Struct("=28xH2xQ88xIIII112x")
_KCMP_FILE, _KCMP_FILES = 0, 2
_SYS_STATX, _SYS_KCMP = {"x86_64": (332, 312), "aarch64": (291, 272)}.get(os.uname().machine, (-1, -1))
_syscall = ctypes.PyDLL(None).syscall  # These calls are too short to be worth releasing the GIL.
# It has just been closed, its process has ended, or its path is longer than any device's.
_NO_DEVICE_THERE = (errno.ENOENT, errno.ESRCH, errno.ENAMETOOLONG)
_Statx = ctypes.c_char * _STATX.size


class Task(NamedTuple):
    pid: int
    folder: int  # Its open /proc folder, which stays its own when the pid goes to another task.


def list_descriptors(folder: int) -> Iterator[list[int]]:
    """Every number in a task's open `fd` folder, and perhaps some closed ones. A task may have millions.

    Listing a descriptor costs more than asking about it. From Linux 6.2 the folder's size is their count, and
    few numbers below that are closed. So all of those are taken, and only the higher ones are listed.
    """
    count = os.fstat(folder).st_size
    if count:
        os.lseek(folder, _DOTS + count, os.SEEK_SET)
    with os.scandir(folder) as entries:
        numbers = chain(range(count), (int(entry.name) for entry in entries))
        while batch := list(islice(numbers, _BATCH)):
            note_progress()
            yield batch


def not_shared(task: int, other: Task, fds: list[int]) -> list[int]:
    """`fds`, less some that come from the same `open` in both tasks, as those of two forks of one parent do.

    Comparing a descriptor costs half as much as reading its link, so it pays only where most are shared.
    """
    pid = other.pid
    if not same_open_file(task, pid, fds[len(fds) // 2]):
        return fds
    unshared = [fd for fd in fds if _syscall(_SYS_KCMP, task, pid, _KCMP_FILE, fd, fd) != 0]
    # If `other` has gone, we may have compared with a new task of the same pid: a fork of this very one.
    return unshared if os.access("stat", os.F_OK, dir_fd=other.folder) else fds


def open_paths(folder: int, fds: list[int]) -> Iterator[tuple[int, bytes]]:
    """Each of `fds` that has a path, with that path. Pipes and sockets have none."""
    for fd in fds:
        note_progress()
        try:
            link = os.readlink(b"%d" % fd, dir_fd=folder)
        except OSError as error:
            if error.errno in _NO_DEVICE_THERE:
                continue
            raise
        if link.startswith(b"/"):
            yield fd, link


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
