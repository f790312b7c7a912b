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
_MOST_UNNAMED = 1 << 17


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
    blocks: dict[str, _Block] = {}
    headings = list(_HEADING.finditer(text))
    for heading, end in zip(headings, [*(later.start() for later in headings[1:]), len(text)], strict=False):
        blocks.setdefault(heading[1], _Block()).read(heading[2], text[heading.end() : end].splitlines())
    room = _MOST_UNNAMED // max(1, len(blocks))
    return RasReply([block.communicator(name, room) for name, block in blocks.items()])


class _Block:
    """What the text says of one communicator. It names the odd ranks, and only counts the rest."""

    def __init__(self) -> None:
        self._named: dict[int, RasRank] = {}
        self._shares: dict[str, list[tuple[int, int]]] = {}  # For each op: (how many ranks, their count).

    def read(self, kind: str, lines: list[str]) -> None:
        op, launched = None, 0
        for line in lines:
            if "Communicator ranks have" in line:
                op = _OPS.get(found[1], "collective") if (found := _OP.search(line)) else None
            if op and (found := _LAUNCHED.search(line)):
                launched, several = int(found[1] or 0), _SEVERAL.search(line)
                self._shares.setdefault(op, []).append((int(several[1]) if several else 1, launched))
            if (op or kind == "INCOMPLETE") and (found := _RANK.search(line)):
                pid = int(found[2]) if found[2] else None
                rank = self._named.setdefault(int(found[1]), RasRank(int(found[1]), found[3], pid))
                if op:
                    rank.counts[op] = launched
                else:
                    rank.responsive = False

    def communicator(self, name: str, room: int) -> Communicator:
        usual = {op: max(shares)[1] for op, shares in self._shares.items()}
        size = max((sum(share for share, _ in shares) for shares in self._shares.values()), default=None)
        ranks = list(self._named.values())
        for rank in ranks:
            rank.counts = usual | rank.counts if rank.responsive else {}
        if ranks:
            unnamed = (number for number in range(min(size or 0, room)) if number not in self._named)
            ranks += (RasRank(number, counts=usual) for number in unnamed)
        return Communicator(name, size, ranks)
