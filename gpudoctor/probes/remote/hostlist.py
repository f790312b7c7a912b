"""Host lists and hostfiles. A name that gets through can be neither an option nor shell syntax."""

import itertools
import math
import re

from gpudoctor.model.errors import UserError
from gpudoctor.readers.text.decoding import decode

_MOST_HOSTS = 65536
_HOST = re.compile(r"(?:[A-Za-z0-9_][\w.-]*@)?[A-Za-z0-9_:][\w.:-]{0,252}", re.ASCII)
_ITEM = re.compile(r"(?:\[[^\[\]]*\]|[^,\s])+")
_BRACKETS = re.compile(r"\[([^\[\]]*)\]")
_RANGE = re.compile(r"\s*([0-9]{1,9})(?:-([0-9]{1,9}))?\s*")
_SLOTS = re.compile(r"^([^:]+):[0-9]+(?::.*)?$")  # MPICH's `host:8`, which an IPv6 address must not lose.
_EXAMPLE = "write hosts like 'n[01-16,20],m3'"


def expand_hosts(text: str) -> list[str]:
    """Each host of `n[01-16],m3` once, in order."""
    hosts: dict[str, None] = {}
    for item in _ITEM.findall(text):
        hosts.update(dict.fromkeys(_expand(item)))
        _check_count(len(hosts))
    return list(hosts)


def read_hostfile(data: bytes) -> list[str]:
    """A host or host list a line. What Open MPI, DeepSpeed, MPICH and SGE put after it is ignored."""
    lines = decode(data).splitlines()
    firsts = (re.sub(r",\s+", ",", line.partition("#")[0]).split()[:1] for line in lines)
    words = (
        word if word.count(":") > 2 or "::" in word else _SLOTS.sub(r"\1", word)
        for [word] in filter(None, firsts)
    )
    return expand_hosts(" ".join(words))


def _expand(item: str) -> list[str]:
    pieces = _BRACKETS.split(item)
    choices = [_numbers(piece, item) if index % 2 else [piece] for index, piece in enumerate(pieces)]
    _check_count(math.prod(map(len, choices)))
    hosts = ["".join(parts) for parts in itertools.product(*choices)]
    if not all(map(_HOST.fullmatch, hosts)):
        raise UserError(f"'{item[:80]}' is not a host name", _EXAMPLE)
    return hosts


def _numbers(ranges: str, item: str) -> list[str]:
    numbers: list[str] = []
    for part in ranges.split(","):
        found = _RANGE.fullmatch(part)
        span = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
        if not (found and span):
            raise UserError(f"'{part[:40]}' in '{item[:80]}' is not a rising range of numbers", _EXAMPLE)
        _check_count(len(numbers) + len(span))
        numbers += (str(number).zfill(len(found[1])) for number in span)
    return numbers


def _check_count(hosts: int) -> None:
    if hosts > _MOST_HOSTS:
        raise UserError(f"that is more than {_MOST_HOSTS:,} hosts", "check the ranges")
