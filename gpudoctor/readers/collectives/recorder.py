"""One rank's flight-recorder dump, pickled or as JSON, boiled down to what a diagnosis needs."""

import io
import pickle
import re
from typing import NoReturn

import msgspec
from msgspec import Struct

from gpudoctor.model.errors import UserError
from gpudoctor.readers.collectives.recorder_entries import Entry, GroupRecord, decode_entries

_RANK_IN_NAME = re.compile(r"rank[_.=-]?(\d{1,6})(?!\d)|(?<!\d)(\d{1,6})(?:\.[A-Za-z]\w*)*$", re.IGNORECASE)
_CALLS_KEPT = 500  # Of each group, with their times: enough steps to show a straggler.


class _Config(Struct):
    ranks: str | list[int] = ""


class _Status(Struct):
    last_completed_collective: int = -1


class _Dump(Struct):
    version: str
    entries: list[Entry] = []
    pg_config: dict[str, _Config] = {}
    pg_status: dict[str, _Status] = {}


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
    completed = {
        int(key): one.last_completed_collective for key, one in dump.pg_status.items() if key.isdigit()
    }
    records = decode_entries(dump.entries, members, completed, _CALLS_KEPT)
    return Recording(file=file, rank=rank, members=members, groups={one.name: one for one in records})
