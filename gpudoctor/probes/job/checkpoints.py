"""Find the checkpoints that a job has written, to tell whether it got further than last time."""

import contextlib
import hashlib
import os
import re
import stat
from collections import deque
from collections.abc import Iterator, Sequence

from gpudoctor.probes.deadline import NoAnswer, in_child

_SECONDS = 5.0
_MOST_ENTRIES = 20_000
_MOST_DEPTH = 5
_SAMPLE = 1 << 16
_CHECKPOINT = re.compile(
    r"ckpt|checkpoint|snapshot|state|step|epoch|progress|\.(?:pth?|safetensors|distcp|npz|pkl)$",
    re.IGNORECASE,
)
_LOG = re.compile(r"\.(?:log|out|err|py[co]?)$|tfevents")


def checkpoint_digests(command: Sequence[str], since: float) -> frozenset[str]:
    """One digest for each checkpoint written after `since`, below our folder or one that `command` names."""
    try:
        return in_child(lambda: frozenset(_digests(command, since)), _SECONDS)
    except (OSError, NoAnswer):
        return frozenset()


def _digests(command: Sequence[str], since: float) -> Iterator[str]:
    named = (word.rpartition("=")[2] for word in command[1:])
    for path in _files([*filter(os.path.exists, named), "."]):
        name = "/".join(path.split("/")[-2:])
        with contextlib.suppress(OSError):
            if _CHECKPOINT.search(name) and not _LOG.search(name):
                found = os.stat(path)
                if stat.S_ISREG(found.st_mode) and found.st_mtime >= since:
                    yield _digest(path, found.st_size)


def _files(roots: list[str]) -> Iterator[str]:
    """Nearest first, since a data set may hold more files than we can list."""
    todo = deque((root, 0) for root in roots)
    budget = _MOST_ENTRIES
    while todo:
        path, depth = todo.popleft()
        if not os.path.isdir(path):
            yield path
        elif depth < _MOST_DEPTH:
            with contextlib.suppress(OSError), os.scandir(path) as entries:
                for _, entry in zip(range(min(budget, _MOST_ENTRIES // 10)), entries, strict=False):
                    budget -= 1
                    if not entry.name.startswith("."):
                        todo.append((entry.path, depth + 1))


def _digest(path: str, size: int) -> str:
    """By content alone: a job that starts from scratch writes the same again, perhaps under a new name."""
    digest = hashlib.sha256(b"%d" % size)
    with open(path, "rb", buffering=0) as file:
        for offset in (0, size // 2, max(0, size - _SAMPLE)):
            digest.update(os.pread(file.fileno(), _SAMPLE, offset))
    return digest.hexdigest()
