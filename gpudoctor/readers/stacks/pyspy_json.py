"""`py-spy dump --json`."""

import re
import zlib
from typing import NamedTuple

import msgspec
from msgspec import Struct

from gpudoctor.frameworks.registry.entry import KeptLocals
from gpudoctor.frameworks.registry.known import gather
from gpudoctor.frameworks.registry.stacks import is_child_entry
from gpudoctor.model.evidence import Member
from gpudoctor.model.stacks import LOCALS, Frame, Thread
from gpudoctor.readers.text.decoding import decode

# Locals hold tokens and training text, so only those that a framework's file names are kept.
_KEPT_LOCALS = gather(lambda one: one.kept_locals)
_KEPT_ELSEWHERE = KeptLocals("", gather(lambda one: one.step_variables + one.number_variables))
# Its variables count nothing of the job's: `random.randrange` has a `step` too.
_STANDARD_LIBRARY = re.compile(r"/lib(?:64)?/python[\d.]+t?/(?!site-packages|dist-packages)")
_NUMBER = re.compile(r"[0-9]{1,18}")
# A retry loop changes these without getting anywhere.
_RETRY_COUNTER = re.compile(r"attempt|retr|tries|wait|elapsed|delay|backoff|poll|^(?:_|now|e|err|exc|error)$")


class _Local(Struct):
    name: str
    repr: str | None = None
    addr: int = 0


class _Frame(Struct):
    name: str
    filename: str
    line: int = 0
    module: str | None = None
    locals: list[_Local] | None = None


class _Thread(Struct):
    pid: int
    frames: list[_Frame]
    thread_id: int | None = None
    os_thread_id: int | None = None
    thread_name: str | None = None
    active: bool | None = None
    owns_gil: bool | None = None


class Variable(NamedTuple):
    name: str
    address: int  # Of its value.
    frame: Frame
    in_main_thread: bool = False


_DECODER = msgspec.json.Decoder(list[_Thread])


def read_pyspy_json(data: bytes) -> Member:
    """Raises ValueError for anything else."""
    try:
        dumped = _DECODER.decode(decode(data))
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"not a py-spy dump: {error}") from error
    if not dumped:
        raise ValueError("the dump holds no thread")
    threads = [_thread(thread) for thread in reversed(dumped)]
    pid = dumped[0].pid
    # A forked child's main thread keeps the name of the thread that forked it.
    named = (thread for thread in threads if thread.tid == pid or thread.name == "MainThread")
    next(named, threads[0]).main = True
    return Member(pid=pid, threads=threads)


def read_variables(data: bytes) -> list[Variable]:
    """The local variables of every thread, from the outermost frame inwards. Raises ValueError for anything else."""
    return [
        Variable(local.name, local.addr, Frame(frame.name, frame.filename), in_main_thread=number == 0)
        for number, thread in enumerate(reversed(_DECODER.decode(decode(data))))
        for frame in reversed(thread.frames)
        for local in frame.locals or ()
    ]


def _thread(dumped: _Thread) -> Thread:
    return Thread(
        tid=dumped.os_thread_id,
        handle=dumped.thread_id,
        name=dumped.thread_name,
        active=dumped.active,
        holds_gil=dumped.owns_gil,
        frames=[
            Frame(frame.name, frame.filename, frame.line or None, bool(frame.module))
            for frame in dumped.frames
        ],
        facts=_facts(dumped.frames),
    )


def _facts(frames: list[_Frame]) -> dict[str, str]:
    facts: dict[str, str] = {}
    checksum = 0
    for frame in frames:
        kept = next((one for one in _KEPT_LOCALS if one.path in frame.filename), _KEPT_ELSEWHERE)
        for local in () if _STANDARD_LIBRARY.search(frame.filename) else frame.locals or ():
            value = local.repr or ""
            if "/lib/python" not in frame.filename and not _RETRY_COUNTER.search(local.name):
                checksum = zlib.crc32(value.encode(), checksum)
            name = kept.kept_as.get(local.name, local.name)
            if local.name in kept.paths and len(value) > 2 and value[0] == value[-1] == '"':
                facts.setdefault(name, value[1:-1])
            elif local.name in kept.numbers and _NUMBER.fullmatch(value):
                facts.setdefault(name, value)
            elif local.name in kept.options and value not in ("", "None"):
                facts.setdefault(name, "given")
        if is_child_entry(Frame(frame.name, frame.filename)):
            break  # The frames beyond are the parent's, frozen at the fork.
    if checksum:
        facts[LOCALS] = str(checksum)
    return facts
