"""Replies of NCCL's RAS service, as JSON or as text. NCCL writes both in src/ras/client_support.cc."""

import re

import msgspec
from msgspec import Struct

from gpudoctor.model.collectives import UNNUMBERED, Communicator, RasRank, RasReply

# Every part of a reply that says something holds one of these.
MARKS = (
    '"communicators"',
    '"collective_counts"',
    "Job summary",
    "Communicators",
    ") MISMATCH",
    ") INCOMPLETE",
    "managed by process",
)

_OPS = {
    "Broadcast": "broadcast",
    "Reduce": "reduce",
    "AllGather": "all_gather",
    "ReduceScatter": "reduce_scatter",
    "AllReduce": "all_reduce",
}
_ANY_OP = "collective"  # NCCL 2.24 and 2.25 keep one count for all operations.
_START = re.compile(
    r'^(?=NCCL version \S+ compiled with)|(?=\{\s*"nccl_version"[^{]{0,400}"communicators)', re.M
)
_JSON = re.compile(r'"communicators(?:_count)?"\s*:')
_JSON_END = re.compile(r'"timeouts_count":\s*\d+\s*\}\s*\}')
# NCCL 2.28 leaves out the comma before a missing rank's "status".
_LOST_COMMA = re.compile(r'("nvml_dev":\s*-?\d+)(?=\s*")')
# The summary has one of two layouts. In both, the job's processes are the last column but one.
_TOTALS = re.compile(r"\(total\) +\(total\)\s*\n[^\n]*?(\d{1,7}) +\d{1,7} *$", re.MULTILINE)
_GROUP_ROW = re.compile(
    r" (?P<group>\d{1,7}) +(?P<communicators>\d+) +\d+ +[\d-]+ +(?P<size>\d{1,7}) +\d+ +[A-Z]"
)
_HEADING = re.compile(r"#(?P<group>\d+)-\d+ \((?P<hash>[0-9a-f]+)\) (?P<kind>[A-Z]+)")
_OP = re.compile(r"have different (?:(\w+) )?operation counts")
_LAUNCHED = re.compile(r"ha(?:s|ve) (?:launched up to operation (\d{1,18})|not launched any operations)")
_STATUS = re.compile(r"ha(?:s|ve) status (\w+)")
_RANK = re.compile(r"Rank (\d{1,7})\b(?:.{0,80}process (\d{1,9}) on node (\S+))?")
_SEVERAL = re.compile(r"\b(\d{1,7}) ranks have")
_MOST_UNNAMED = 1 << 17


class _Status(Struct):
    unresponsive: bool = True
    considered_dead: bool = False


class _Rank(Struct):
    rank: int
    host: str | None = None
    pid: int | None = None
    status: _Status = msgspec.field(default_factory=_Status)
    collective_counts: dict[str, int] = {}


class _Communicator(Struct):
    hash: str
    secondary_hash: str = ""
    size: int | None = None
    ranks: list[_Rank] = []
    missing_ranks: list[_Rank] = []


class _Reply(Struct):
    communicators: list[_Communicator]


def split_replies(text: str) -> list[str]:
    """Cut `text` before each reply that it holds."""
    return _START.split(re.sub(r"\r+\n?", "\n", text))


def read_ras(text: str) -> RasReply | None:
    """None if `text` is not a RAS reply, or one that cannot be read."""
    if '"communicators"' in text:
        return _read_json(text)
    return _read_text(text) if "Communicators..." in text or _HEADING.search(text) else None


def is_damaged(text: str) -> bool:
    """Whether `text` is recognisably a reply, but cut off or garbled."""
    if _JSON.search(text):
        return ('"nccl_version"' in text or '"hash"' in text) and _read_json(text) is None
    if any(block.is_cut() for block in _blocks(text).values()):
        return True
    begun = "Job summary" in text and "compiled with CUDA" in text
    return begun and "Warnings" not in text and not _HEADING.search(text)


def _read_json(text: str) -> RasReply | None:
    end = found.end() if (found := _JSON_END.search(text)) else text.rfind("}") + 1
    try:
        reply = msgspec.json.decode(_LOST_COMMA.sub(r"\1,", text[text.find("{") : end]), type=_Reply)
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return None
    communicators = [_communicator(communicator) for communicator in reply.communicators]
    processes = {(one.address, one.pid) for group in communicators for one in group.ranks if one.pid}
    return RasReply(communicators, processes=len(processes) or None)


def _communicator(given: _Communicator) -> Communicator:
    ranks = [_rank(one) for one in given.ranks] + [_missing_rank(one) for one in given.missing_ranks]
    # Communicators split from one parent share the first hash.
    return Communicator(f"{given.hash.removeprefix('0x')}/{given.secondary_hash}", given.size, ranks)


def _rank(given: _Rank) -> RasRank:
    counts = {_OPS.get(op, op): count for op, count in given.collective_counts.items()}
    if given.pid is None or given.pid <= 0:  # Pid -1 on host "unknown" stands for a process that RAS lost.
        return RasRank(given.rank, counts=counts)
    return RasRank(given.rank, given.host, given.pid, counts)


def _missing_rank(given: _Rank) -> RasRank:
    """A rank is missing if its process did not answer, and also if it answered without this communicator."""
    rank = _rank(given)
    rank.responsive = rank.left = not (given.status.unresponsive or given.status.considered_dead)
    return rank


def _read_text(text: str) -> RasReply:
    blocks = _blocks(text)
    room = _MOST_UNNAMED // max(1, len(blocks))
    return RasReply(
        [block.communicator(name, room) for name, block in blocks.items() if not block.is_cut()],
        processes=_job_size(text),
    )


def _job_size(text: str) -> int | None:
    """The summary's count of processes. Without it, a job's only communicator holds them all."""
    if totals := _TOTALS.search(text):
        return int(totals[1])
    rows = list(_GROUP_ROW.finditer(text))
    if len(rows) == 1 and (rows[0]["group"], rows[0]["communicators"]) == ("0", "1"):
        return int(rows[0]["size"])
    return None


def _blocks(text: str) -> dict[str, "_Block"]:
    headings = list(_HEADING.finditer(text))
    if not headings:
        return {}
    sizes = {row["group"]: int(row["size"]) for row in _GROUP_ROW.finditer(text, 0, headings[0].start())}
    blocks: dict[str, _Block] = {}
    for heading, end in zip(headings, [*(later.start() for later in headings[1:]), len(text)], strict=True):
        block = blocks.setdefault(heading["hash"], _Block(sizes.get(heading["group"])))
        block.read(heading["kind"], text[heading.end() : end].splitlines())
    return blocks


class _Block:
    """What the text says of one communicator. It names the odd ranks, and only counts the rest."""

    def __init__(self, size: int | None) -> None:
        self._size = size
        self._named: dict[int, RasRank] = {}
        self._shares: dict[str, list[tuple[int, int]]] = {}  # For each op: (how many ranks, their count).
        self._bare_heading = False

    def read(self, kind: str, lines: list[str]) -> None:
        self._bare_heading |= not any("rank" in line for line in lines)
        op, status, launched = None, None, 0
        for line in lines:
            if "Communicator ranks have" in line:
                op, status = self._start_section(line), None
            if found := _STATUS.search(line):
                status = found[1]
            if op and (found := _LAUNCHED.search(line)):
                launched, several = int(found[1] or 0), _SEVERAL.search(line)
                self._shares[op].append((int(several[1]) if several else 1, launched))
            if not (found := _RANK.search(line)):
                continue
            if op:
                self._rank(found).counts[op] = launched
            elif kind == "INCOMPLETE":
                self._rank(found).responsive = False
            elif status == "NOCOMM":
                self._rank(found).left = True

    def is_cut(self) -> bool:
        """Counts that differ come in two shares at least."""
        return self._bare_heading or any(len(shares) < 2 for shares in self._shares.values())

    def communicator(self, name: str, room: int) -> Communicator:
        usual = {op: max(shares)[1] for op, shares in self._shares.items()}
        counted = max((sum(share for share, _ in shares) for shares in self._shares.values()), default=0)
        ranks = list(self._named.values())
        for rank in ranks:
            rank.counts = usual | rank.counts if rank.responsive and not rank.left else {}
        if any(rank.counts for rank in ranks) or not all(rank.responsive for rank in ranks):
            ranks += (RasRank(number, counts=usual) for number in self._unnamed(counted, room))
        return Communicator(name, self._size or counted or None, ranks, exact=_ANY_OP not in self._shares)

    def _start_section(self, line: str) -> str | None:
        """Return the operation whose counts follow, if any do."""
        if not (found := _OP.search(line)):
            return None
        op = _OPS.get(found[1], _ANY_OP)
        self._shares.setdefault(op, [])
        return op

    def _rank(self, found: re.Match[str]) -> RasRank:
        number, pid = int(found[1]), int(found[2]) if found[2] else None
        return self._named.setdefault(number, RasRank(number, found[3], pid))

    def _unnamed(self, counted: int, room: int) -> list[int]:
        """The numbers of the ranks that gave counts and are not named."""
        absent = sum(rank.left or not rank.responsive for rank in self._named.values())
        if self._size is not None and counted + absent < self._size:
            # Some that gave none are not named either, so nothing tells which is which.
            return [UNNUMBERED] * min(counted + absent - len(self._named), room)
        numbers = range(min(counted + absent, room) if counted else 0)
        return [number for number in numbers if number not in self._named]
