"""Write evidence and reports to files."""

import contextlib
import os
import stat
import tempfile
from collections.abc import Sequence

import msgspec

from gpudoctor.model.errors import UserError
from gpudoctor.model.evidence import FORMAT, VERSION, Evidence, SavedEvidence
from gpudoctor.probes.deadline import NoAnswer, in_child

_SECONDS_TO_WRITE = 20.0


def encode_evidence(jobs: Sequence[Evidence]) -> bytes:
    return msgspec.json.encode(SavedEvidence(FORMAT, VERSION, list(jobs))) + b"\n"


def save_evidence(path: str | os.PathLike[str], jobs: Sequence[Evidence]) -> None:
    write_private(path, encode_evidence(jobs))


def write_private(path: str | os.PathLike[str], data: bytes) -> None:
    """Replace `path` whole or not at all, with mode 0600. A symlink there is replaced, not followed."""
    try:
        in_child(lambda: _replace(os.fspath(path), data), _SECONDS_TO_WRITE)
    except (OSError, NoAnswer) as error:
        why = error.strerror if isinstance(error, OSError) else error
        raise UserError(f"cannot write {path} ({why})", "name a file on a disk that is writable") from error


def _replace(path: str, data: bytes) -> None:
    with contextlib.suppress(FileNotFoundError):
        # As root, renaming onto /dev/null or /dev/stdout would destroy it.
        if not stat.S_ISREG(os.stat(path).st_mode) or os.path.dirname(os.path.abspath(path)) == "/dev":
            raise OSError(0, "not a regular file")
    fd, temporary = tempfile.mkstemp(prefix=".gpudoctor-", dir=os.path.dirname(path) or ".")
    try:
        with open(fd, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(fd)
        os.replace(temporary, path)
    except BaseException:
        os.unlink(temporary)
        raise
