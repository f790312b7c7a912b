"""Look at files that a job names with the job's own rights, so that it cannot borrow root's."""

import os
import stat
import sys
import time
from collections.abc import Iterable

from gpudoctor.probes.deadline import die_with_parent
from gpudoctor.probes.proc.procfs import ProcFs
from gpudoctor.readers.proc.procfs import parse_status, text
from gpudoctor.readers.text.secrets import mask_text

_LARGEST_SOURCE = 4 << 20
_LONGEST_LINE = 160


def become_owner(proc: ProcFs, pid: int) -> None:
    """Take the process's root, folder and user. For a child only: there is no way back."""
    status = parse_status(proc.read(pid, "status") or b"")
    folder = os.open(proc.path(pid, "cwd"), os.O_PATH)
    if os.geteuid() != 0:
        if proc.link(pid, "ns", "mnt") != proc.link("self", "ns", "mnt"):
            raise PermissionError("its files are in another mount namespace")
        os.fchdir(folder)
        return
    sys.meta_path.clear()  # Nothing may be imported from the job's file system.
    os.chroot(proc.path(pid, "root"))
    os.setgroups([int(group) for group in status["Groups"]])
    os.setgid(int(status["Gid"][0]))
    os.setuid(int(status["Uid"][0]))
    die_with_parent()  # Changing user cleared it.
    os.fchdir(folder)


def source_lines(places: Iterable[tuple[str, int]]) -> dict[tuple[str, int], str]:
    lines = {}
    for path, number in places:
        try:
            if not (path.endswith(".py") and stat.S_ISREG(os.stat(path).st_mode)):
                continue
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                line = file.read(_LARGEST_SOURCE).splitlines()[number - 1]
        except (OSError, IndexError, ValueError):
            continue
        lines[path, number] = mask_text(text(line.strip()[: _LONGEST_LINE * 4]))[:_LONGEST_LINE]
    return lines


def file_age(path: str) -> float:
    return max(0.0, time.time() - os.lstat(path).st_mtime)
