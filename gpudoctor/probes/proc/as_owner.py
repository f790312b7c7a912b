"""Look at files that a job names with the job's own rights, so that it cannot borrow root's."""

import ast
import contextlib
import errno
import functools
import os
import re
import stat
import sys
import time
from collections import deque
from collections.abc import Iterable

from gpudoctor.model.memory import Bound
from gpudoctor.model.stacks import Decision
from gpudoctor.probes.deadline import die_with_parent
from gpudoctor.probes.proc.procfs import ProcFs
from gpudoctor.readers.proc.procfs import parse_status
from gpudoctor.readers.stacks.additions import adding_line
from gpudoctor.readers.stacks.bounds import bounding_line, emptying_line
from gpudoctor.readers.stacks.decisions import decisions_around
from gpudoctor.readers.stacks.rank_tests import rank_test_around
from gpudoctor.readers.text.decoding import decode
from gpudoctor.readers.text.literals import mask_code, open_quote

Place = tuple[str, int]  # A file and a line.

_LARGEST_SOURCE = 4 << 20
_LONGEST_LINE = 160
_MOST_LINKS = 40  # As in the kernel.
_LINE_END = re.compile(r"\r\n?|\n")  # Python counts no others, though `splitlines` does.


class _JobsRoot:
    """Stands in for chroot, which an ordinary user may not call. Like that, it holds for the whole process."""

    path = ""
    folder = "/"  # The job's working folder, within `path`.


def become_owner(proc: ProcFs, pid: int) -> None:
    """Take the process's root, folder and user. For a child only: there is no way back."""
    status = parse_status(proc.read(pid, "status") or b"")
    folder = os.open(proc.path(pid, "cwd"), os.O_PATH)  # Raises PermissionError for another user's.
    if os.geteuid() != 0:
        os.fchdir(folder)
        if proc.link(pid, "ns", "mnt") != proc.link("self", "ns", "mnt"):
            _JobsRoot.path, _JobsRoot.folder = proc.path(pid, "root"), proc.link(pid, "cwd") or "/"
        return
    sys.meta_path.clear()  # Nothing may be imported from the job's file system.
    os.chroot(proc.path(pid, "root"))
    os.setgroups([int(group) for group in status["Groups"]])
    os.setgid(int(status["Gid"][0]))
    os.setuid(int(status["Uid"][0]))
    die_with_parent()  # Changing user cleared it.
    os.fchdir(folder)


def reachable(path: str) -> str:
    """The name under which we find a file that the job names, after `become_owner`.

    The kernel would follow an absolute link from our root and not from the job's, so we follow links ourselves.
    """
    if not _JobsRoot.path:
        return path
    reached, links = "/", 0
    ahead = deque(os.path.join(_JobsRoot.folder, path).split("/"))
    while ahead:
        step = os.path.normpath(os.path.join(reached, ahead.popleft()))
        if step == "/" or not os.path.islink(_JobsRoot.path + step):
            reached = step
            continue
        if (links := links + 1) > _MOST_LINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
        target = os.readlink(_JobsRoot.path + step)
        ahead.extendleft(reversed(target.split("/")))
        if os.path.isabs(target):
            reached = "/"
    return _JobsRoot.path + reached


def source_lines(places: Iterable[Place]) -> dict[Place, str]:
    lines = {}
    for path, number in places:
        with contextlib.suppress(OSError, IndexError, ValueError):
            lines[path, number] = quotable_line(_read_source(path), number)
    return lines


def rank_tests(places: Iterable[Place]) -> dict[Place, str]:
    """For those of the lines that stand under a test of the rank, that test."""
    tests = {}
    for path, number in places:
        with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError, MemoryError):
            if test := rank_test_around(_parse(path), number):
                tests[path, number] = mask_code(test, inside="")[:_LONGEST_LINE]
    return tests


def line_that_adds(path: str, name: str, function: str | None) -> tuple[str, int, str] | None:
    """The file, number and text of a line that adds to the container `name`, if this file has one."""
    with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError, MemoryError):
        if name in _read_source(path) and (number := adding_line(_parse(path), name, function)):
            return path, number, quotable_line(_read_source(path), number)
    return None


def line_that_bounds(adding: Place, name: str, length: int, other_files: Iterable[str]) -> Bound | None:
    """A line that may keep the container `name`, which `adding` adds to, from growing for ever."""
    own_file, number = adding
    for path in (own_file, *other_files):
        with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError, MemoryError):
            text = _read_source(path)
            if name not in text:
                continue
            program = _parse(path)
            found = (
                bounding_line(program, name, number, length)
                if path == own_file
                else emptying_line(program, name)
            )
            if found:
                source = quotable_line(text, found.line)
                return Bound(file=path, line=found.line, source=source, most=found.most)
    return None


def decisions(places: Iterable[Place]) -> dict[Place, list[Decision]]:
    found = {}
    for path, number in places:
        with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError, MemoryError):
            found[path, number] = [
                Decision(one.kind, mask_code(one.text, inside="")[:_LONGEST_LINE])
                for one in decisions_around(_parse(path), number)
            ]
    return found


@functools.cache
def _read_source(path: str) -> str:
    if not (path.endswith(".py") and stat.S_ISREG(os.stat(path := reachable(path)).st_mode)):
        raise ValueError("not a Python file")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        return decode(file.read(_LARGEST_SOURCE))


@functools.cache
def _parse(path: str) -> ast.Module:
    return ast.parse(_read_source(path))


def quotable_line(source: str, number: int) -> str:
    """One line of a program, as we may print and save it. Raises IndexError if there is no such line."""
    lines = _LINE_END.split(source, maxsplit=number)
    line = lines[number - 1].strip()[: 4 * _LONGEST_LINE]
    return mask_code(line, inside=open_quote("\n".join(lines[: number - 1])))[:_LONGEST_LINE]


def file_age(path: str) -> float:
    return max(0.0, time.time() - os.lstat(reachable(path)).st_mtime)
