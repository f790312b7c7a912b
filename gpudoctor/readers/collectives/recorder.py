"""One rank's flight-recorder dump, pickled or as JSON, boiled down to what a diagnosis needs."""

import io
import math
import pickle
import re
from collections import defaultdict
from typing import Any, NoReturn

import msgspec
from msgspec import Struct

from gpudoctor.frameworks.registry.stacks import is_users
from gpudoctor.model.collectives import Call
from gpudoctor.model.errors import UserError
from gpudoctor.model.stacks import Frame
from gpudoctor.readers.collectives.watchdog import EQUAL_SIZED, RESIZING, op_name

_RANK_IN_NAME = re.compile(r"rank[_.=-]?(\d{1,6})(?!\d)|(?<!\d)(\d{1,6})(?:\.[A-Za-z]\w*)*$", re.IGNORECASE)
_PEERS = re.compile(r"(\d{1,6})(?:->|<-)(\d{1,6})")
_MOST_OPEN = 8

Signature = tuple[str, str | None]  # An operation, and what must be equal on all ranks.


class _Entry(Struct, gc=False):
    profiling_name: str = ""
    process_group: tuple[str, str] | None = None
    pg_id: int = 0
    collective_seq_id: int | None = None
    seq_id: int = 0  # Before torch 2.4.
    p2p_seq_id: int = 0
    is_p2p: bool = False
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


class _Config(Struct):
    ranks: str | list[int] = ""


class _Status(Struct):
    last_completed_collective: int = -1


class _Dump(Struct):
    version: str
    entries: list[_Entry] = []
    pg_config: dict[str, _Config] = {}
    pg_status: dict[str, _Status] = {}


class GroupRecord(Struct, kw_only=True):
    description: str | None = None
    history: dict[int, Signature] = {}  # By sequence number, as far back as the ring buffer goes.
    calls: list[Call] = []  # The last finished collective, then the unfinished calls.
    traffic: tuple[int, int] | None = None  # Elements in and out of an unfinished all-to-all.
    gloo: bool = False


class Recording(Struct, kw_only=True):
    file: str
    rank: int
    readable: bool = True
    members: dict[str, list[int]] = {}
    groups: dict[str, GroupRecord] = {}


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise UserError(
            "it is a pickle with code in it, so not a flight-recorder dump; it was not run", "leave it out"
        )


def is_pickle(head: bytes) -> bool:
    return head[:1] == b"\x80" and head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05")


def is_json_dump(head: bytes) -> bool:
    keys = (b'"pg_config"', b'"pg_status"', b'"collective_seq_id"', b'"profiling_name"')
    return head.lstrip().startswith(b"{") and any(key in head for key in keys)


def rank_of_dump(file: str) -> int:
    """A dump does not hold its own rank."""
    if not (found := _RANK_IN_NAME.search(file.rpartition("/")[2])):
        raise UserError(
            "only a flight-recorder dump's name tells its rank, and this one has no number",
            "name it like rank_3",
        )
    return int(found[1] or found[2])


def read_recording(data: bytes, file: str) -> Recording:
    rank = rank_of_dump(file)
    try:
        if is_pickle(data):
            # Given a stream that cannot peek, the unpickler calls read() for every opcode.
            stream = io.BufferedReader(io.BytesIO(data), 2**20)
            dump = msgspec.convert(_DataOnly(stream).load(), _Dump, strict=False)
        else:
            dump = msgspec.json.decode(data, type=_Dump, strict=False)
        return _summary(dump, file, rank)
    except UserError:
        raise
    except Exception:  # A damaged pickle can raise nearly anything.
        return Recording(file=file, rank=rank, readable=False)


def _summary(dump: _Dump, file: str, rank: int) -> Recording:
    members = {
        name: config.ranks
        if isinstance(config.ranks, list)
        else list(map(int, re.findall(r"\d{1,6}", config.ranks)))
        for name, config in dump.pg_config.items()
        if name  # gloo lists one nameless group, with the wrong ranks.
    }
    by_group = defaultdict(list)
    for entry in dump.entries:
        by_group[entry.process_group[0] if entry.process_group else str(entry.pg_id)].append(entry)
    groups = {
        name: _group(entries, members.get(name, []), dump.pg_status.get(str(entries[0].pg_id), _Status()))
        for name, entries in by_group.items()
    }
    return Recording(file=file, rank=rank, members=members, groups=groups)


def _group(entries: list[_Entry], members: list[int], status: _Status) -> GroupRecord:
    description = entries[0].process_group[1] if entries[0].process_group else None
    record = GroupRecord(
        description=description if description not in ("", "undefined") else None,
        gloo=entries[0].profiling_name.startswith("gloo"),
    )
    # A batch of operations shares one number, and only its last entry is kept up to date.
    collectives = {_seq(entry): entry for entry in entries if not entry.is_p2p}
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
    if record.gloo:  # Its state never changes, and its threads finish calls in any order.
        unfinished = [seq for seq, entry in collectives.items() if not entry.retired]
    else:
        done = [
            seq
            for seq, e in collectives.items()
            if e.state == "completed" or (e.retired and seq <= status.last_completed_collective)
        ]
        reached = max(done, default=0)
        unfinished = [seq for seq in collectives if seq > reached]
    first_open = min(unfinished, default=math.inf)
    finished = [seq for seq in collectives if seq < first_open][-1:]
    for seq in finished + unfinished[:_MOST_OPEN]:
        record.calls.append(_call(collectives[seq], seq, done=seq in finished))
    if unfinished and record.history[unfinished[0]][0] == "all_to_all":
        entry = collectives[unfinished[0]]
        record.traffic = _elements(entry.input_sizes), _elements(entry.output_sizes)
    record.calls += _open_transfers([entry for entry in entries if entry.is_p2p], members)
    return record


def _open_transfers(entries: list[_Entry], members: list[int]) -> list[Call]:
    finished = {entry.p2p_seq_id for entry in entries if entry.state == "completed"}
    calls = []
    for entry in entries:
        if entry.p2p_seq_id not in finished and (found := _PEERS.search(entry.profiling_name)):
            call = _call(entry, entry.p2p_seq_id, done=False)
            call.peer = members[int(found[2])] if int(found[2]) < len(members) else None
            calls.append(call)
    return [call for call in calls if call.peer is not None][:_MOST_OPEN]


def _seq(entry: _Entry) -> int:
    return entry.seq_id if entry.collective_seq_id is None else entry.collective_seq_id


def _signature(entry: _Entry) -> Signature:
    op = op_name(entry.profiling_name.rpartition(":")[2].partition(" ")[0])
    return op, _shape(op, entry)


def _shape(op: str, entry: _Entry) -> str | None:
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


def _call(entry: _Entry, seq: int, done: bool) -> Call:
    frames = (
        Frame(f.name, f.filename, f.line or None) for f in msgspec.convert(entry.frames or [], list[_Frame])
    )
    return Call(
        seq,
        *_signature(entry),
        done=done,
        timeout=entry.timeout_ms / 1000 if entry.timeout_ms else None,
        frame=next((frame for frame in frames if is_users(frame) and frame.file.endswith(".py")), None),
    )
