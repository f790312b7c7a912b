"""Each rank's progress in each group, from the lines of torch's NCCL watchdog and of its debug mode."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from msgspec import Struct

from gpudoctor.causes.waits_peers import POINT_TO_POINT
from gpudoctor.model.collectives import Call, Track
from gpudoctor.model.findings import Citation
from gpudoctor.readers.text.prefixes import LogLine, Speaker

DEFAULT_GROUP = "0"
# Only these need the same number of elements on every rank.
EQUAL_SIZED = frozenset(
    {"all_reduce", "broadcast", "reduce", "all_gather_into_tensor", "reduce_scatter_tensor"}
)
RESIZING = frozenset({"all_gather_into_tensor", "reduce_scatter_tensor"})  # Their outputs must be equal too.

_OPS = {
    "allreduce": "all_reduce",
    "allreducecoalesced": "all_reduce_coalesced",
    "allreducebarrier": "barrier",
    "allgather": "all_gather",
    "allgatherbase": "all_gather_into_tensor",
    "reducescatter": "reduce_scatter",
    "reducescatterbase": "reduce_scatter_tensor",
    "alltoall": "all_to_all",
    "alltoallbase": "all_to_all",
}
_WHO = re.compile(
    r"\[(?:PG (?:ID )?(?P<id>\d{1,6})(?: PG GUID (?P<name>[^\s(]+))? ?"
    r"(?:\((?P<description>[^)]{0,80})\))? +)?Rank (?P<rank>\d{1,6})\]"
)
_WHO_IN_NCCL2 = re.compile(r"\[TC\]\[rank=(?P<rank>\d{1,6})\]")  # From torch 2.15.
_WORK = re.compile(
    r"WorkNCCL\(SeqNum=(?P<seq>\d{1,18}), OpType=(?P<op>\w+)(?:, NumelIn="
    r"(?P<size>\d+)(?:, NumelOut=(?P<output>\d+))?)?"
    r".{0,200}?Timeout\(ms\)=(?P<timeout>\d{1,12})\) ran for (?P<age>\d{1,12})"
)
_COUNTERS = re.compile(
    r"(?:work(?: sequence id)?: (?P<seq>\d{1,18})\D{1,20})?[Ll]ast enqueued (?:NCCL )?work: "
    r"(?P<enqueued>-?\d{1,20}), last completed (?:NCCL )?work: (?P<completed>-?\d{1,20})"
)
_FINGERPRINT = re.compile(
    r"Rank (\d{1,6}) is running "
    r"(?:inconsistent )?collective: CollectiveFingerPrint\((?:SequenceNumber=(\d{1,18}),? ?)?OpType=(\w+)"
    r"(?:, TensorShape=(\[[^\]]{0,200}\]))?(?:, TensorDtypes=(\w+))?"
)
_NEARBY = 8  # Without a group's name, sequence numbers further apart than this belong to different groups.
SKIM_MARKS = (r"WorkNCCL\(", "ast enqueued", "CollectiveFingerPrint")


class WatchdogLine(Struct, kw_only=True, gc=False):
    """What one line says about one rank's place in a group."""

    speaker: Speaker
    citation: Citation
    group_rank: int  # Within the group.
    group: str | None = None
    group_id: int | None = None  # Per process: the same number can be another group elsewhere.
    description: str | None = None
    call: Call | None = None  # The collective that it gave up on.
    failed_at: int | None = None
    enqueued: int | None = None
    completed: int | None = None
    known_from_ras: bool = False  # Another rank's line tells of it.


def op_name(name: str) -> str:
    """torch.distributed's spelling of an operation that C++ code calls, say, `_ALLGATHER_BASE`."""
    return _OPS.get(name.lower().replace("_", ""), name.lower().strip("_"))


def group_rank_in(text: str) -> int | None:
    found = _WHO.search(text) if "Rank " in text else _WHO_IN_NCCL2.search(text)
    return int(found["rank"]) if found else None


def read_watchdog_lines(line: LogLine) -> list[WatchdogLine]:
    text = line.whole
    if "CollectiveFingerPrint" in text:
        return _fingerprints(line)
    if not ("WorkNCCL(" in text or "ast enqueued" in text) or not (who := _WHO.search(text)):
        return []
    seen = WatchdogLine(speaker=line.speaker, citation=line.cite(), group_rank=int(who["rank"]))
    if who["id"]:
        seen.group_id = int(who["id"])
        seen.group = who["name"] or (DEFAULT_GROUP if seen.group_id == 0 else None)
        seen.description = who["description"] if who["description"] != "undefined" else None
    if work := _WORK.search(text):
        op = op_name(work["op"])
        shape = f"{work['size']} elements" if work["size"] and op in EQUAL_SIZED else None
        if op in RESIZING and work["output"]:
            shape = f"{shape} into {work['output']}"
        seen.call = Call(
            int(work["seq"]), op, shape, age=int(work["age"]) / 1000, timeout=int(work["timeout"]) / 1000
        )
        seen.failed_at = seen.call.seq
    elif counters := _COUNTERS.search(text):
        seen.enqueued = max(0, int(counters["enqueued"]))
        # Some releases print garbage where nothing has completed yet.
        completed = int(counters["completed"])
        seen.completed = completed if 0 <= completed <= seen.enqueued else 0
        seen.failed_at = int(counters["seq"]) if counters["seq"] else None
    else:
        return []
    return [seen]


def _fingerprints(line: LogLine) -> list[WatchdogLine]:
    found = _FINGERPRINT.findall(line.whole)
    return [
        WatchdogLine(
            speaker=line.speaker,
            citation=line.cite(),
            group_rank=int(rank),
            group=DEFAULT_GROUP,
            call=Call(int(seq or 0), op_name(op), f"{dtype}{shape}" or None),
            known_from_ras=index > 0,
        )
        for index, (rank, seq, op, shape, dtype) in enumerate(found[:2])
    ]


def tracks_of(lines: list[tuple[int, WatchdogLine]]) -> list[Track]:
    """`lines` come with their speakers' global ranks."""
    compared = [(rank, seen) for rank, seen in lines if seen.call and seen.failed_at is None]
    if compared:
        return _compared_tracks(compared)
    named = {(rank, seen.failed_at): _group(rank, seen) for rank, seen in lines if seen.group_id is not None}
    failures = Counter(seen.failed_at for _, seen in lines if seen.failed_at)
    usual = max(failures, key=failures.__getitem__, default=0)
    places: dict[tuple[int, str], list[WatchdogLine]] = defaultdict(list)
    point_to_point = _transfers(lines)
    for rank, seen in lines:
        if (rank, seen.failed_at) in point_to_point:
            continue  # These are counted apart from collectives, and differently on each rank.
        group = _group(rank, seen) if seen.group_id is not None else named.get((rank, seen.failed_at))
        if group is None:
            near = abs((seen.failed_at or usual) - usual) <= _NEARBY and rank == seen.group_rank
            group = DEFAULT_GROUP if near else f"unnamed ({rank - seen.group_rank}, {seen.failed_at})"
        places[rank, group].append(seen)
    return [_track(rank, group, seen) for (rank, group), seen in places.items()]


def _transfers(lines: list[tuple[int, WatchdogLine]]) -> set[tuple[int, int]]:
    """The rank and number of each send or receive that timed out.

    A coalesced call is mostly a batch of those, but one that has the number of a plain collective is a collective.
    """
    calls = [(rank, seen.call) for rank, seen in lines if seen.call]
    plain = {call.seq for _, call in calls if call.op not in (*POINT_TO_POINT, "coalesced")}
    return {
        (rank, call.seq)
        for rank, call in calls
        if call.op in POINT_TO_POINT or (call.op == "coalesced" and call.seq not in plain)
    }


def _group(rank: int, seen: WatchdogLine) -> str:
    return seen.group or f"{seen.group_id} (from rank {rank - seen.group_rank})"


def _track(rank: int, group: str, lines: list[WatchdogLine]) -> Track:
    calls = {seen.call.seq: seen.call for seen in reversed(lines) if seen.call}
    # The first counters date from the timeout. Later ones may include what an abort let through.
    counted = next((seen for seen in lines if seen.enqueued is not None), None)
    enqueued = max([*calls, (counted.enqueued or 0) if counted else 0])
    if counted and not calls and (waits_in := counted.failed_at or (counted.completed or 0) + 1) <= enqueued:
        calls[waits_in] = Call(waits_in)
    return Track(
        source="log",
        rank=rank,
        group=group,
        description=next((seen.description for seen in lines if seen.description), None),
        enqueued=enqueued,
        calls=[calls[seq] for seq in sorted(calls)],
        citation=lines[0].citation,
    )


def _compared_tracks(lines: Iterable[tuple[int, WatchdogLine]]) -> list[Track]:
    """Debug mode numbers ranks within their group, so hearsay counts only where that is the whole job."""
    lines = list(lines)
    whole_job = all(rank == seen.group_rank for rank, seen in lines if not seen.known_from_ras)
    calls = {seen.group_rank: seen for _, seen in lines if seen.known_from_ras and whole_job}
    calls |= {rank: seen for rank, seen in lines if not seen.known_from_ras}
    # They were compared with each other, so they are one call even where the ranks' counts differ.
    seq = max(seen.call.seq for seen in calls.values() if seen.call)
    return [
        Track(
            source="log",
            rank=rank,
            group=DEFAULT_GROUP if whole_job else "unnamed",
            enqueued=seq,
            calls=[Call(seq, seen.call.op, seen.call.shape)],
            citation=seen.citation,
        )
        for rank, seen in calls.items()
        if seen.call
    ]
