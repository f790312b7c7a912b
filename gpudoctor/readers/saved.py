"""Our own saved evidence."""

import re

import msgspec

from gpudoctor.model.errors import UserError
from gpudoctor.model.evidence import FORMAT, VERSION, Evidence, SavedEvidence

_HEADER = re.compile(rb'"format"\s*:\s*"%s"\s*,\s*"version"\s*:\s*(\d{1,9})' % FORMAT.encode())
_HEADER_BYTES = 200
_DECODER = msgspec.json.Decoder(SavedEvidence)


def is_saved(head: bytes) -> bool:
    return bool(_HEADER.search(head, 0, _HEADER_BYTES))


def read_saved(data: bytes) -> list[Evidence]:
    """The evidence of each job in the file."""
    # The version is read first, as a later format may not decode at all.
    if (header := _HEADER.search(data, 0, _HEADER_BYTES)) and int(header[1]) > VERSION:
        raise UserError(
            f"the evidence is in format {int(header[1])} and this gpudoctor reads up to format {VERSION}",
            "upgrade gpudoctor",
        )
    try:
        return _DECODER.decode(data).jobs
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise UserError(f"the saved evidence is damaged ({error})", "copy the whole file again") from error
