"""A site's file of causes: TOML, with a table for each code."""

import re
import sys

import msgspec

from gpudoctor.causes.site import BadEntry, cause_of
from gpudoctor.model.errors import UserError
from gpudoctor.model.site_causes import SiteCause

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_FIX = "correct it as docs/site-causes.md describes"
_KEY_IN_COMPLAINT = re.compile(r"`\$\.(\w+)|unknown field `(.*?)`")  # How msgspec says where it was.


def read_site_causes(text: str, file: str) -> dict[str, SiteCause]:
    """Raises UserError, with the line, for the first thing that is wrong."""
    try:
        tables = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UserError(f"{file} is not TOML: {error}", _FIX) from error
    entries = {}
    for code, table in tables.items():
        try:
            entries[code] = _entry_of(table)
            cause_of(code, entries[code])
        except BadEntry as error:
            raise UserError(f"{file}:{_line_of(text, code, error.key)}: {code}: {error}", _FIX) from error
    return entries


def _entry_of(table: object) -> SiteCause:
    if not isinstance(table, dict):
        raise BadEntry("", "each cause is a table under its own code, such as [scratch-quota]")
    try:
        return msgspec.convert(table, SiteCause)
    except msgspec.ValidationError as error:
        keys = [found[1] or found[2] for found in _KEY_IN_COMPLAINT.finditer(str(error))]
        raise BadEntry(keys[-1] if keys else "", str(error).replace("`$.", "`")) from error


def _line_of(text: str, code: str, key: str) -> int:
    """The line of an entry's key, or else of its heading. A TOML reader does not keep them."""
    position = 0
    for name in filter(None, (code, key)):
        pattern = re.compile(rf"""(?m)^[ \t\[]*(?:[\w-]+\.)?["']?{re.escape(name)}["']?[ \t]*[=\].]""")
        position = found.start() if (found := pattern.search(text, position)) else position
    return text.count("\n", 0, position) + 1
