"""Look at files that a job names with the job's own rights, so that it cannot borrow root's."""

import ast
import contextlib
import functools
import os
import stat
import sys
import time
from collections.abc import Iterable

from gpudoctor.probes.deadline import die_with_parent
from gpudoctor.probes.proc.procfs import ProcFs
from gpudoctor.readers.proc.procfs import parse_status
from gpudoctor.readers.stacks.rank_tests import rank_test_around
from gpudoctor.readers.text.decoding import decode
from gpudoctor.readers.text.secrets import mask_text

Place = tuple[str, int]  # A file and a line.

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


def source_lines(places: Iterable[Place]) -> dict[Place, str]:
    lines = {}
    for path, number in places:
        with contextlib.suppress(OSError, IndexError, ValueError):
            line = _read_source(path).splitlines()[number - 1]
            lines[path, number] = quotable(decode(line.strip()[: _LONGEST_LINE * 4]))
    return lines


def rank_tests(places: Iterable[Place]) -> dict[Place, str]:
    """For those of the lines that stand under a test of the rank, that test."""
    tests = {}
    for path, number in places:
        with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError, MemoryError):
            if test := rank_test_around(_parse(path), number):
                tests[path, number] = quotable(test)
    return tests


@functools.cache
def _read_source(path: str) -> bytes:
    if not (path.endswith(".py") and stat.S_ISREG(os.stat(path).st_mode)):
        raise ValueError("not a Python file")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        return file.read(_LARGEST_SOURCE)


@functools.cache
def _parse(path: str) -> ast.Module:
    return ast.parse(decode(_read_source(path)))


def quotable(code: str) -> str:
    return mask_text(code)[:_LONGEST_LINE]


def file_age(path: str) -> float:
    return max(0.0, time.time() - os.lstat(path).st_mtime)
