"""Replies of NCCL's RAS service, as JSON or as text."""

import re

import msgspec
from msgspec import Struct

from gpudoctor.model.collectives import Communicator, RasRank, RasReply

_OPS = {
    "Broadcast": "broadcast",
    "Reduce": "reduce",
    "AllGather": "all_gather",
    "ReduceScatter": "reduce_scatter",
    "AllReduce": "all_reduce",
}
# NCCL 2.28 leaves out the comma before a missing rank's "status".
_LOST_COMMA = re.compile(r'("nvml_dev":\s*-?\d+)(?=\s*")')
_HEADING = re.compile(r"#\d+-\d+ \(([0-9a-f]+)\) ([A-Z]+)")
_OP = re.compile(r"have different (?:(\w+) )?operation counts")
_LAUNCHED = re.compile(r"ha(?:s|ve) (?:launched up to operation (\d{1,18})|not launched any operations)")
_RANK = re.compile(r"Rank (\d{1,7})\b(?:.{0,80}process (\d{1,9}) on node (\S+))?")
_SEVERAL = re.compile(r"\b(\d{1,7}) ranks have")


class _Rank(Struct):
    rank: int
    host: str | None = None
    pid: int | None = None
    collective_counts: dict[str, int] = {}


class _Communicator(Struct):
    hash: str
    secondary_hash: str = ""
    size: int | None = None
    ranks: list[_Rank] = []
    missing_ranks: list[_Rank] = []


class _Reply(Struct):
    communicators: list[_Communicator]


def read_ras(text: str) -> RasReply | None:
    """None if `text` is not a RAS reply."""
    if '"communicators"' in text:
        return _read_json(text[text.find("{") : text.rfind("}") + 1])
    return _read_text(text) if "Communicators..." in text or _HEADING.search(text) else None


def _read_json(text: str) -> RasReply | None:
    try:
        reply = msgspec.json.decode(_LOST_COMMA.sub(r"\1,", text), type=_Reply)
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return None
    return RasReply([_communicator(communicator) for communicator in reply.communicators])


def _communicator(given: _Communicator) -> Communicator:
    ranks = [
        RasRank(one.rank, one.host, one.pid, {_OPS.get(op, op): n for op, n in one.collective_counts.items()})
        for one in given.ranks
    ]
    ranks += (RasRank(one.rank, one.host, one.pid, responsive=False) for one in given.missing_ranks)
    # Communicators split from one parent share the first hash.
    return Communicator(f"{given.hash.removeprefix('0x')}/{given.secondary_hash}", given.size, ranks)


def _read_text(text: str) -> RasReply:
    communicators: dict[str, Communicator] = {}
    headings = list(_HEADING.finditer(text))
    for heading, end in zip(headings, [*(later.start() for later in headings[1:]), len(text)], strict=False):
        communicator = communicators.setdefault(heading[1], Communicator(heading[1]))
        _read_block(communicator, heading[2], text[heading.end() : end].splitlines())
    for communicator in communicators.values():
        for rank in communicator.ranks:
            if rank.responsive:
                rank.counts = communicator.usual_counts | rank.counts
    return RasReply(list(communicators.values()))


def _read_block(communicator: Communicator, kind: str, lines: list[str]) -> None:
    ranks = {rank.rank: rank for rank in communicator.ranks}
    op, launched, largest_share = None, 0, 0
    for line in lines:
        if found := _OP.search(line):
            op, largest_share = _OPS.get(found[1], "collective"), 0
        elif "Communicator ranks have" in line:
            op = None
        if op and (found := _LAUNCHED.search(line)):
            launched = int(found[1] or 0)
            if (several := _SEVERAL.search(line)) and int(several[1]) > largest_share:
                largest_share, communicator.usual_counts[op] = int(several[1]), launched
        if (op or kind == "INCOMPLETE") and (found := _RANK.search(line)):
            pid = int(found[2]) if found[2] else None
            rank = ranks.setdefault(int(found[1]), RasRank(int(found[1]), found[3], pid))
            if op:
                rank.counts[op] = launched
            else:
                rank.responsive = False
    communicator.ranks = list(ranks.values())
