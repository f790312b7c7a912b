"""Boil a flight recorder's entries down to each group's calls. They come from a dump, or from a live ring."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import msgspec
from msgspec import Struct

from gpudoctor.frameworks.registry.stacks import is_users
from gpudoctor.model.collectives import Call, Track
from gpudoctor.model.stacks import Frame
from gpudoctor.readers.collectives.watchdog import DEFAULT_GROUP, EQUAL_SIZED, RESIZING, op_name

MOST_OPEN_CALLS = 8

_PEERS = re.compile(r"(\d{1,6})(?:->|<-)(\d{1,6})")  # The caller, then its peer, as ranks within the group.

Signature = tuple[str, str | None]  # An operation, and what must be equal on all ranks.


class Entry(Struct, gc=False):
    """The fields have the names that torch gives them in a dump."""

    profiling_name: str = ""
    process_group: tuple[str, str] | None = None
    pg_id: int = 0
    collective_seq_id: int | None = None
    seq_id: int = 0  # Before torch 2.4.
    p2p_seq_id: int = 0
    is_p2p: bool = False
    time_created_ns: int | None = None
    input_sizes: tuple[tuple[int, ...], ...] = ()
    output_sizes: tuple[tuple[int, ...], ...] = ()
    input_dtypes: tuple[str, ...] = ()
    output_dtypes: tuple[str, ...] = ()
    state: str = ""
    retired: bool = False
    timeout_ms: int | None = None
    frames: Any = None  # Checked only for the few entries whose frames we use.


class _Frame(Struct):
    name: str
    filename: str
    line: int = 0


class GroupRecord(Struct, kw_only=True):
    name: str
    backend: str
    description: str | None = None
    enqueued: int = 0
    history: dict[int, Signature] = {}  # By sequence number, as far back as the entries go.
    calls: list[Call] = []  # The last finished collective, then the unfinished calls.
    newest: Call | None = None
    starts: list[tuple[int, float]] = []  # As `Track.history`.
    kinds: list[int] = []  # As `Track.call_kinds`.
    traffic: tuple[int, int] | None = None  # Elements in and out of an unfinished all-to-all.
    counts_transfers: bool = False

    @property
    def gloo(self) -> bool:
        return self.backend == "gloo"


def decode_entries(
    entries: Sequence[Entry],
    members: Mapping[str, Sequence[int]],
    last_completed: Mapping[int, int],
    history: int = 0,
) -> list[GroupRecord]:
    """A record for each group, with the start of its last `history` calls. `last_completed` is by `pg_id`."""
    by_group = defaultdict(list)
    for entry in entries:
        by_group[entry.process_group[0] if entry.process_group else str(entry.pg_id)].append(entry)
    records = []
    for name, namesakes in by_group.items():
        # A job that destroys its groups and makes new ones uses the names again, and counts from 1.
        own = [entry for entry in namesakes if entry.pg_id == namesakes[-1].pg_id]
        record = _group(name, own, members.get(name), last_completed.get(own[0].pg_id, -1))
        kinds: dict[object, int] = {}
        for entry in own[-history:] if history else ():
            if entry.time_created_ns:
                record.starts.append((_seq(entry), entry.time_created_ns / 1e9))
                record.kinds.append(kinds.setdefault((entry.profiling_name, entry.input_sizes), len(kinds)))
        records.append(record)
    return records


def track_of(record: GroupRecord, rank: int) -> Track:
    return Track(
        source="recorder",
        rank=rank,
        group=record.name,
        description=record.description,
        enqueued=record.enqueued,
        counts_transfers=record.counts_transfers,
        calls=record.calls,
        history=record.starts,
        call_kinds=record.kinds,
    )


def description_or_none(description: str) -> str | None:
    return None if description in ("", "undefined") else description


def _group(
    name: str, entries: list[Entry], members: Sequence[int] | None, last_completed: int
) -> GroupRecord:
    first = entries[0]
    record = GroupRecord(
        name=name,
        backend=first.profiling_name.partition(":")[0],
        description=description_or_none(first.process_group[1]) if first.process_group else None,
    )
    transfers, collectives = _sort_out(entries)
    _add_collectives(record, collectives, last_completed)
    record.enqueued = max(map(_seq, entries))  # A transfer has the number of the collective before it.
    # Up to torch 2.5, a batch of transfers takes a collective's number.
    record.counts_transfers = not record.gloo and any(
        after.is_p2p and _seq(after) > _seq(before) for before, after in pairwise(entries)
    )
    finished = {_numbers(entry) for entry in transfers if _has_ended(entry, record)}
    unfinished = [one for one in transfers if _numbers(one) not in finished and not _closes_batch(one)]
    record.calls += [_transfer(entry, name, members, done=False) for entry in unfinished[:MOST_OPEN_CALLS]]
    newest = entries[-1]
    if not transfers or newest is not transfers[-1]:
        record.newest = _call(newest, _seq(newest), done=_has_ended(newest, record))
    elif _numbers(newest) in finished:
        record.newest = _transfer(newest, name, members, done=True)
    elif unfinished:
        record.newest = _transfer(unfinished[-1], name, members, done=False)
    return record


def _sort_out(entries: list[Entry]) -> tuple[list[Entry], dict[int, Entry]]:
    """The sends and receives, and the collectives by their numbers.

    The entries of a batch share their numbers. Only the one that closes it is kept up to date, and some
    releases do not mark that one as a transfer.
    """
    transfers: list[Entry] = []
    collectives = {}
    for entry in entries:
        if entry.is_p2p or (
            transfers and _closes_batch(entry) and _numbers(entry) == _numbers(transfers[-1])
        ):
            transfers.append(entry)
        else:
            collectives[_seq(entry)] = entry
    return transfers, collectives


def _closes_batch(entry: Entry) -> bool:
    return entry.profiling_name.endswith(":coalesced")


def _add_collectives(record: GroupRecord, collectives: dict[int, Entry], last_completed: int) -> None:
    signatures: dict[object, Signature] = {}
    for seq, entry in collectives.items():
        key = (
            entry.profiling_name,
            entry.input_sizes,
            entry.input_dtypes,
            entry.output_sizes,
            entry.output_dtypes,
        )
        record.history[seq] = signatures.get(key) or signatures.setdefault(key, _signature(entry))
    if record.gloo:  # Its threads finish calls in any order.
        unfinished = [seq for seq, entry in collectives.items() if not entry.retired]
    else:
        done = (
            seq
            for seq, entry in collectives.items()
            if entry.state == "completed" or (entry.retired and seq <= last_completed)
        )
        reached = max(done, default=0)
        unfinished = [seq for seq in collectives if seq > reached]
    first_open = min(unfinished, default=math.inf)
    finished = [seq for seq in collectives if seq < first_open][-1:]
    for seq in finished + unfinished[:MOST_OPEN_CALLS]:
        record.calls.append(_call(collectives[seq], seq, done=seq in finished))
    if unfinished and record.history[unfinished[0]][0] == "all_to_all":
        entry = collectives[unfinished[0]]
        record.traffic = _elements(entry.input_sizes), _elements(entry.output_sizes)


def _has_ended(entry: Entry, record: GroupRecord) -> bool:
    """gloo never changes an entry's state. NCCL also retires a call that it gave up on."""
    return entry.retired if record.gloo else entry.state == "completed"


def _transfer(entry: Entry, group: str, members: Sequence[int] | None, done: bool) -> Call:
    call = _call(entry, entry.p2p_seq_id, done)
    call.op = "recv" if (call.op or "").startswith("recv") else "send"  # From any source, or a batch.
    if found := _PEERS.search(entry.profiling_name):
        peer = int(found[2])
        if members and peer < len(members):
            call.peer = members[peer]
        elif group == DEFAULT_GROUP and not members:
            call.peer = peer
    return call


def _seq(entry: Entry) -> int:
    return entry.seq_id if entry.collective_seq_id is None else entry.collective_seq_id


def _numbers(entry: Entry) -> tuple[int, int]:
    return _seq(entry), entry.p2p_seq_id


def _op(entry: Entry) -> str:
    return op_name(entry.profiling_name.rpartition(":")[2].partition(" ")[0])


def _signature(entry: Entry) -> Signature:
    op = _op(entry)
    return op, _shape(op, entry)


def _shape(op: str, entry: Entry) -> str | None:
    """What every rank's call must have in common, in words."""
    given = _amount(entry.input_sizes, entry.input_dtypes)
    taken = _amount(entry.output_sizes, entry.output_dtypes)
    if op in RESIZING and given and taken:
        return f"{given} into {taken}"
    if op in EQUAL_SIZED or op == "reduce_scatter":
        return given
    if op == "all_gather":  # Each rank's share may differ, but not the whole.
        return taken
    if op == "all_to_all" and entry.input_dtypes and _elements(entry.input_sizes):
        return f"{entry.input_dtypes[0]} elements"
    return None


def _amount(sizes: tuple[tuple[int, ...], ...], dtypes: tuple[str, ...]) -> str | None:
    return " ".join([str(_elements(sizes)), *sorted(set(dtypes)), "elements"]) if sizes else None


def _elements(sizes: tuple[tuple[int, ...], ...]) -> int:
    return sum(map(math.prod, sizes))


def _call(entry: Entry, seq: int, done: bool) -> Call:
    frames = (
        Frame(f.name, f.filename, f.line or None) for f in msgspec.convert(entry.frames or [], list[_Frame])
    )
    return Call(
        seq,
        *_signature(entry),
        done=done,
        created=entry.time_created_ns / 1e9 if entry.time_created_ns else None,
        timeout=entry.timeout_ms / 1000 if entry.timeout_ms else None,
        frame=next((frame for frame in frames if is_users(frame) and frame.file.endswith(".py")), None),
    )
