"""Read a file, or each file in a zip or tar archive. Nothing is unpacked to disk."""

import io
import re
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import IO

from gpudoctor.collect.files.formats import InputFile, read_blocks, read_source, read_whole
from gpudoctor.model.errors import UserError
from gpudoctor.model.findings import Gap
from gpudoctor.model.run_end import EndRecord
from gpudoctor.readers.text.streams import DAMAGE_ERRORS, BlockStream, Unpacked, check_expansion

MAX_FILES = 50_000

# A job's folder also holds its code and settings, which mention errors without having had any.
_NOT_OUTPUT = re.compile(
    r"^\.(?!\.?$)|^__MACOSX$|\.(?:py[ci]?|ipynb|sh|sbatch|ya?ml|toml|c|cc|cpp|cu|h|html|safetensors|pth?|ckpt|npy)$"
)
_ZIP_MAGIC = b"PK\x03\x04"
_TAR_MAGIC, _TAR_MAGIC_AT = b"ustar", 257
# Checkpoints and office documents are zip archives too.
_NOT_AN_ARCHIVE = re.compile(r"(?:^|/)data\.pkl$|^\[Content_Types\]\.xml$|^mimetype$")
_COPY_AGAIN = "copy it again"

Opener = Callable[[], IO[bytes] | None]


def may_be_output(name: str) -> bool:
    """Whether a file or folder of this name is read, where the user has not named it."""
    return not _NOT_OUTPUT.search(name)


def read_file(
    stream: io.BufferedReader, name: str, on_read: Callable[[int], None], end: EndRecord | None
) -> list[InputFile | Gap]:
    """An archive is read like a folder of the same name."""
    if stream.seekable() and stream.peek(4).startswith(_ZIP_MAGIC):
        return _read_members(_zip_members(stream), name)
    unpacked = Unpacked(stream, on_read)
    blocks = iter(unpacked)
    head = next(blocks, b"")
    blocks = chain([head], blocks)
    if head.startswith(_ZIP_MAGIC):
        return _read_members(_zip_members(io.BytesIO(read_whole(blocks))), name)
    if head.startswith(_TAR_MAGIC, _TAR_MAGIC_AT) and b"\0" in head[:_TAR_MAGIC_AT]:
        return _read_members(_tar_members(blocks, unpacked), name)
    return [read_blocks(blocks, unpacked, name, end)]


def _read_members(members: Iterator[tuple[str, Opener]], archive: str) -> list[InputFile | Gap]:
    found: list[InputFile | Gap] = []
    try:
        for count, (path, open_member) in enumerate(members):
            if count >= MAX_FILES:
                raise UserError(f"it holds over {MAX_FILES:,} files", "pass only the job's logs and dumps")
            if all(map(may_be_output, path.split("/"))):
                found.append(_read_member(open_member, f"{archive}/{path.removeprefix('./')}"))
    except (*DAMAGE_ERRORS, NotImplementedError, ValueError):
        what = f"the rest of {archive}" if found else archive
        found.append(Gap(what, "the archive is cut off or damaged", _COPY_AGAIN))
    return found or [Gap(archive, "the archive holds no logs or dumps", "pass what the job wrote")]


def _read_member(open_member: Opener, name: str) -> InputFile | Gap:
    try:
        member = open_member()
    except (RuntimeError, zipfile.BadZipFile):
        return Gap(name, "it is encrypted, damaged or packed in a rare way", "unpack the archive yourself")
    assert isinstance(member, io.BufferedIOBase)
    try:
        return read_source(member, name, lambda _: None)
    except UserError as error:
        return Gap(name, error.problem, error.fix)


def _zip_members(stream: IO[bytes]) -> Iterator[tuple[str, Opener]]:
    size = stream.seek(0, io.SEEK_END)
    with zipfile.ZipFile(stream) as archive:
        members = [member for member in archive.infolist() if not member.is_dir()]
        if any(_NOT_AN_ARCHIVE.search(member.filename) for member in members):
            raise UserError("it is a checkpoint or an office document", "pass logs, or a table saved as CSV")
        check_expansion(size, sum(member.file_size for member in members))
        for member in members:
            yield member.filename, partial(archive.open, member)


def _tar_members(blocks: Iterator[bytes], unpacked: Unpacked) -> Iterator[tuple[str, Opener]]:
    with tarfile.open(fileobj=BlockStream(blocks), mode="r|") as archive:
        for member in archive:
            if member.isfile() and not member.issparse():
                yield member.name, partial(archive.extractfile, member)
    if unpacked.damaged:
        raise EOFError
