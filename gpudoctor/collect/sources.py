"""Tell what one input is by its content, and read it."""

import faulthandler
import gc
import io
import re
import resource
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain

from msgspec import Struct

from gpudoctor.model.collectives import RasReply
from gpudoctor.model.errors import UserError
from gpudoctor.model.evidence import Evidence
from gpudoctor.model.findings import Citation, Gap
from gpudoctor.readers.dump_fusion import Dump
from gpudoctor.readers.job_log import LogPart, read_logs
from gpudoctor.readers.prefixes import Speaker
from gpudoctor.readers.pyspy_json import read_pyspy_json
from gpudoctor.readers.ras import read_ras
from gpudoctor.readers.recorder import Recording, is_json_dump, is_pickle, read_recording
from gpudoctor.readers.saved import is_saved, read_saved
from gpudoctor.readers.skim import skim
from gpudoctor.readers.streams import Unpacked, as_utf8, at_line_ends, is_binary
from gpudoctor.readers.timeline import Ending

MAX_DOCUMENT = 512 * 2**20  # Of anything that must be read whole: a dump, or saved evidence.

_ARRAY = re.compile(rb"\s*\[\s*\{")
# A top-level array: on one line, or from a bracket in the first column to the next one.
_ARRAYS = re.compile(rb"^\[ ?\{[^\n]*\]|^\[[ \r]*\n(?:[ \t{}\"][^\n]*\n)+\]", re.MULTILINE)
_RAS_JSON = re.compile(rb'(?:OK|SERVER PROTOCOL \d|\s)*\{\s*"nccl_version"')
_RAS_TEXT = re.compile(r"^(?=NCCL version \S+ compiled with)", re.MULTILINE)
# Our own reports quote the errors of a log that is probably among the inputs too.
_OUR_REPORT = re.compile(rb'\s*\{\s*"schema":\s*\d+,\s*"findings"')


class Source(Struct, kw_only=True):
    """What one file holds."""

    name: str
    logs: list[list[LogPart]] = []  # Each log has a part for each attempt.
    recording: Recording | None = None
    ras: list[RasReply] = []
    saved: list[Evidence] = []
    gaps: list[Gap] = []


def read_source(stream: io.BufferedReader, name: str, on_read: Callable[[int], None]) -> Source:
    """Raises UserError for what is not ours to read."""
    unpacked = Unpacked(stream, on_read)
    blocks = iter(unpacked)
    head = next(blocks, b"")
    if is_pickle(head):
        return Source(name=name, recording=_unpickled(_whole(chain([head], blocks)), name))
    text = as_utf8(head, blocks)
    head = next(text, b"")
    if not head.strip() and len(head) < 4096:
        problem = "it is damaged" if unpacked.damaged else "it is empty"
        raise UserError(problem, "pass the job's output, stderr included")
    if is_binary(head):
        raise UserError(
            "it is binary, and no format that gpudoctor reads", "unpack archives, and pass logs or dumps"
        )
    source = _read_text(head, chain([head], text), name)
    if unpacked.damaged:
        source.gaps.append(
            Gap(f"the end of {name}", "the compressed data is cut off or damaged", "copy it again")
        )
    return source


def _read_text(head: bytes, blocks: Iterator[bytes], name: str) -> Source:
    if is_saved(head):
        return Source(name=name, saved=read_saved(_whole(blocks)))
    if is_json_dump(head):
        return Source(name=name, recording=read_recording(_whole(blocks), name))
    if _ARRAY.match(head) and b'"owns_gil"' in head:
        dumps = _pyspy_json(_whole(blocks), name)
        if not dumps:
            raise UserError("this py-spy dump is cut off or damaged", "dump the process again")
        return Source(name=name, logs=dumps)
    if _RAS_JSON.match(head):
        return Source(name=name, ras=_ras([_whole(blocks).decode(errors="replace")], name))
    if _OUR_REPORT.match(head):
        return Source(name=name)
    source = Source(name=name, logs=read_logs(skim(at_line_ends(blocks), name)))
    if b'"owns_gil"' in head:
        source.logs += _pyspy_json(head, name)
    if b"Communicators" in head or b") MISMATCH" in head or b'"communicators"' in head:
        source.ras = _ras(_RAS_TEXT.split(head.decode(errors="replace").replace("\r", "")), name)
    return source


def _pyspy_json(data: bytes, name: str) -> list[list[LogPart]]:
    """Each dump in `data`, which may hold several and other text between them."""
    dumps = []
    for array in _ARRAYS.findall(data) or [data]:
        with suppress(ValueError):
            member = read_pyspy_json(array)
            speaker = Speaker(name, pid=member.pid)
            dumps.append(
                Dump(tool="py-spy json", speaker=speaker, citation=Citation(name), threads=member.threads)
            )
    return [[LogPart(dumps=dumps, ending=Ending(dumped=True))]] if dumps else []


def _ras(texts: list[str], name: str) -> list[RasReply]:
    replies = [reply for text in texts if (reply := read_ras(text))]
    for reply in replies:
        reply.citation = Citation(name)
    return replies


def _whole(blocks: Iterator[bytes]) -> bytes:
    data = io.BytesIO()
    for block in blocks:
        data.write(block)
        if data.tell() > MAX_DOCUMENT:
            raise UserError(f"it is over {MAX_DOCUMENT >> 20} MiB, more than any real dump", "leave it out")
    return data.getvalue()


def _unpickled(data: bytes, name: str) -> Recording:
    with _rationed(seconds=3 + len(data) / 2**20, memory=256 * 2**20 + 60 * len(data)):
        return read_recording(data, name)


@contextmanager
def _rationed(seconds: float, memory: int) -> Iterator[None]:
    """Even without code, a few bytes of pickle can ask for gigabytes or for hours of hashing.

    Running out of time or of stack kills the process, quietly, which is why pickles are read in a child.
    """
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    used = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    if limits[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (2 * used + memory, limits[1]))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.disable()
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    gc.disable()  # It would walk the growing heap again and again, for nothing.
    try:
        yield
    finally:
        gc.enable()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        resource.setrlimit(resource.RLIMIT_DATA, limits)
