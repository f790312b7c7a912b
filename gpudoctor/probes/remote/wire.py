"""How a request and its reply travel through srun, ssh or anything else that runs a command.

A request is one word that no shell would touch. Once all nodes are ready, a line on their input starts them, and a
private request travels as that line. A reply is short, marked lines, which survive login
banners, prefixes, a terminal's carriage returns and the other nodes of one srun:

    @gpudoctor/3000 node7 ready MACHINE
    @gpudoctor/3000 node7 started
    @gpudoctor/3000 node7 working       (any number, while a long scan advances)
    @gpudoctor/3000 node7 data BASE64
    @gpudoctor/3000 node7 end

The number is the release, here 0.3.0. A node answers only its own release. Every release must keep the first line
as it is, and `collect` must take two arguments, so that a mismatch can be reported.
"""

import base64
import functools
import re
import zlib
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import msgspec

Message = TypeVar("Message")

_MARKED = re.compile(rb"@gpudoctor/([0-9]{1,9}) ([!-~]+) ([a-z]+) ?([!-~]*)")
_CHUNK = 640  # srun cuts lines at 1,024 bytes, and then mixes them with other tasks'.
_MOST_BYTES = 1 << 28


class Damaged(Exception):
    """A message did not arrive as it was sent."""


class WireLine(NamedTuple):
    version: int
    node: str
    kind: str
    data: bytes


@functools.cache
def own_version() -> int:
    """Return this release as one number, with three digits for each of its parts."""
    from importlib.metadata import version

    major, minor, patch = map(int, re.findall(r"\d+", version("gpudoctor"))[:3])
    return (major * 1000 + minor) * 1000 + patch


def release_name(version: int) -> str:
    if version == 1:  # What the first releases all say.
        return "0.1 or 0.2"
    return f"{version // 1_000_000}.{version // 1000 % 1000}.{version % 1000}"


def pack(message: object) -> str:
    return base64.b64encode(zlib.compress(msgspec.json.encode(message)), b"._").decode()


def unpack(packed: bytes, kind: type[Message]) -> Message:
    try:
        inflater = zlib.decompressobj()
        text = inflater.decompress(base64.b64decode(packed, b"._"), _MOST_BYTES)
        if not inflater.eof:
            raise Damaged("it is cut short")
        return msgspec.json.decode(text, type=kind)
    except (ValueError, zlib.error, msgspec.DecodeError, RecursionError) as error:
        raise Damaged(str(error)) from error


def marked(node: str, kind: str, data: str = "") -> str:
    return f"@gpudoctor/{own_version()} {node} {kind} {data}\n"


def reply_lines(node: str, reply: object) -> Iterator[str]:
    packed = pack(reply)
    for start in range(0, len(packed), _CHUNK):
        yield marked(node, "data", packed[start : start + _CHUNK])
    yield marked(node, "end")


def read_line(line: bytes) -> WireLine | None:
    found = _MARKED.search(line)
    return WireLine(int(found[1]), found[2].decode(), found[3].decode(), found[4]) if found else None
