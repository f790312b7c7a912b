"""Tell what one input is by its content, and read it."""

import faulthandler
import gc
import io
import re
import resource
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain

from msgspec import Struct

from gpudoctor.collect.files.names import is_named_like_a_log
from gpudoctor.collect.files.skipping import Empty, NoLog, is_script, is_table
from gpudoctor.model.collectives import RasReply
from gpudoctor.model.errors import UserError
from gpudoctor.model.evidence import Evidence
from gpudoctor.model.findings import SKIMMED, UNREAD, Citation, Gap
from gpudoctor.model.run_end import EndRecord
from gpudoctor.probes.deadline import note_progress
from gpudoctor.readers.collectives import ras
from gpudoctor.readers.collectives.recorder import Recording, is_json_dump, is_pickle, read_recording
from gpudoctor.readers.exports.restore import RestoredLog, holds_log_records, restore_log
from gpudoctor.readers.logs.prefilter import Skimmer
from gpudoctor.readers.logs.reader import LogPart, read_logs
from gpudoctor.readers.logs.timeline import LogEnding
from gpudoctor.readers.saved import is_saved, read_saved
from gpudoctor.readers.stacks.merge import Dump
from gpudoctor.readers.stacks.pyspy_json import read_pyspy_json
from gpudoctor.readers.text.decoding import as_utf8
from gpudoctor.readers.text.prefixes import Speaker
from gpudoctor.readers.text.streams import Unpacked, at_line_ends, is_binary

MAX_DOCUMENT = 512 * 2**20  # Of anything that must be read whole: a dump, or saved evidence.
ZIP_MAGIC = b"PK\x03\x04"

_ARRAY = re.compile(rb"\s*\[\s*\{")
# A top-level array: on one line, or from a bracket in the first column to the next one.
_ARRAYS = re.compile(rb"^\[ ?\{[^\n]*\]|^\[[ \r]*\n(?:[ \t{}\"][^\n]*\n)+\]", re.MULTILINE)
_PYSPY_MARK = '"owns_gil"'
_RAS_JSON = re.compile(rb'(?:OK|SERVER PROTOCOL \d|\s)*\{\s*"(?:nccl_version|communicators)"')
# Our own reports quote the errors of a log that is probably among the inputs too.
_KEYS_OF_A_REPORT = (re.compile(rb'"schema"\s*:\s*\d'), re.compile(rb'"findings"\s*:\s*\['))
_END_RECORD = re.compile(rb'\s*\{[^{}]*"ended_by_supervisor"')  # It is read with the output beside it.
_ASK_RAS_AGAIN = "copy the whole reply again"
_DUMP_AGAIN = "dump the process again"


class InputFile(Struct, kw_only=True):
    """What one file holds."""

    name: str
    named: bool = True
    logs: list[list[LogPart]] = []  # Each log has a part for each attempt.
    recording: Recording | None = None
    ras: list[RasReply] = []
    saved: list[Evidence] = []
    gaps: list[Gap] = []
    is_report: bool = False
    modified: float = 0.0  # Seconds since 1970; 0 for a pipe.


class Origin(Struct, frozen=True):
    """Where some bytes came from."""

    name: str
    end: EndRecord | None = None  # The record that `run` kept beside the file.
    named: bool = True  # The user asked for this very file, and not for a folder that holds it.


def read_source(
    stream: io.BufferedIOBase, name: str, on_read: Callable[[int], None], named: bool = True
) -> InputFile:
    """Read one input that is no archive. Raises UserError for what is not ours to read."""
    unpacked = Unpacked(stream, on_read)
    return read_blocks(iter(unpacked), unpacked, Origin(name, named=named))


def read_blocks(blocks: Iterator[bytes], unpacked: Unpacked, origin: Origin) -> InputFile:
    """As `read_source`, where the reading of `unpacked` has begun."""
    name, blocks = origin.name, _noting_progress(blocks)
    head = next(blocks, b"")
    if head.startswith(ZIP_MAGIC):
        raise UserError("it is an archive inside an archive", "unpack the outer one")
    if is_pickle(head):
        return InputFile(name=name, recording=_unpickled(read_whole(chain([head], blocks)), name))
    text = as_utf8(chain([head], blocks))
    head = next(text, b"")
    if not head.strip() and len(head) < 4096:
        if unpacked.damaged:
            raise UserError("it is damaged", "copy it again")
        raise Empty("it is empty", "pass the job's output, stderr included")
    if is_binary(head):
        raise (UserError if origin.named or is_named_like_a_log(name) else NoLog)(
            "it is binary, and no format that gpudoctor reads",
            "unpack it if it is packed, and pass logs or dumps",
        )
    if is_script(name, head):
        raise Empty(
            "it is a script, not a log", "pass what the job printed; `explain - < FILE` reads any file"
        )
    source = _read_text(head, chain([head], text), origin)
    if unpacked.damaged:
        why = "the packed data is cut off or damaged"
        source.gaps.append(Gap(f"the end of {name}", why, "copy it again", UNREAD))
    return source


def _noting_progress(blocks: Iterator[bytes]) -> Iterator[bytes]:
    for block in blocks:
        note_progress()
        yield block


def _read_text(head: bytes, blocks: Iterator[bytes], origin: Origin) -> InputFile:
    name = origin.name
    source = InputFile(name=name, named=origin.named)
    if is_saved(head):
        source.saved = read_saved(read_whole(blocks))
        if not source.saved:
            source.gaps.append(Gap(name, "the saved evidence holds no job", "save it while the job runs"))
    elif is_json_dump(head):
        source.recording = read_recording(read_whole(blocks), name)
    elif _ARRAY.match(head) and _PYSPY_MARK.encode() in head:
        _add_pyspy_dumps(source, read_whole(blocks))
        if not source.logs:
            raise UserError("this py-spy dump is cut off or damaged", _DUMP_AGAIN)
    elif _RAS_JSON.match(head):
        _add_ras_replies(source, read_whole(blocks))
        if not source.ras:
            raise UserError("this RAS reply is cut off or damaged", _ASK_RAS_AGAIN)
    elif _is_our_report(head) or _END_RECORD.match(head):
        source.is_report = True
    elif not origin.named and is_table(name) and not holds_log_records(head.decode()):
        raise NoLog("it is a table of data", "pass the job's logs")  # A model's answers quote errors too.
    else:
        _add_log(source, restore_log(head.decode(), blocks, name), origin.end)
    return source


def _is_our_report(head: bytes) -> bool:
    return head.lstrip().startswith(b"{") and all(key.search(head) for key in _KEYS_OF_A_REPORT)


def _add_log(source: InputFile, log: RestoredLog, end: EndRecord | None) -> None:
    """Read a log, and the JSON dumps and RAS replies that were printed into it."""
    skimmer = Skimmer((_PYSPY_MARK, *ras.MARKS))
    blocks = _noting_progress(at_line_ends(log.blocks))
    source.logs = read_logs(log.placed(skimmer.lines(blocks, source.name)), end)
    source.gaps += log.gaps
    documents = bytes(skimmer.documents)
    if _PYSPY_MARK.encode() in documents:
        _add_pyspy_dumps(source, documents)
    _add_ras_replies(source, documents)
    if skimmer.skimmed:
        source.gaps.append(
            Gap(
                f"the middle of {source.name}",
                "a long log is searched for known errors and dumps, and only its two ends are read whole",
                "to have a stretch read whole, pass up to 384 KiB of it",
                SKIMMED,
            )
        )


def _add_pyspy_dumps(source: InputFile, data: bytes) -> None:
    """`data` may hold several dumps, and other text between them."""
    name, dumps = source.name, []
    unread = data.count(_PYSPY_MARK.encode())  # It is a key of every thread.
    for array in _ARRAYS.findall(data) or [data]:
        try:
            member = read_pyspy_json(array)
        except ValueError:
            continue
        unread -= array.count(_PYSPY_MARK.encode())
        speaker = Speaker(name, pid=member.pid)
        dumps.append(
            Dump(tool="py-spy json", speaker=speaker, citation=Citation(name), threads=member.threads)
        )
    if dumps:
        source.logs.append([LogPart(dumps=dumps, ending=LogEnding(dumped=True))])
    if unread:
        why = "its JSON is cut off or damaged"
        source.gaps.append(Gap(f"a py-spy dump in {name}", why, _DUMP_AGAIN, UNREAD))


def _add_ras_replies(source: InputFile, data: bytes) -> None:
    texts = ras.split_replies(data.decode())
    replies = [reply for text in texts if (reply := ras.read_ras(text))]
    for reply in replies:
        reply.citation = Citation(source.name)
    source.ras = replies
    if any(map(ras.is_damaged, texts)):
        why = "it is cut off or damaged"
        source.gaps.append(Gap(f"a RAS reply in {source.name}", why, _ASK_RAS_AGAIN, UNREAD))


def read_whole(blocks: Iterator[bytes]) -> bytes:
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
