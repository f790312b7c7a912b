"""Carry the bundle to a node that lacks gpudoctor, over the connection that then runs it."""

import hashlib
import shlex
from typing import NamedTuple

# One line of POSIX shell, with no `!`, so that any login shell passes it on. Its arguments are the size, the
# hash, and then gpudoctor's own. /tmp and /dev/shm are often mounted noexec, so each folder is tried out.
_RECEIVER = "; ".join(
    (
        "size=$1 hash=$2 dir=",
        "shift 2",
        'fail() { echo "--send: $1" >&2; exit 126; }',
        """trap 'rm -rf "$dir"' EXIT""",
        'trap "exit 1" HUP INT PIPE TERM',
        'for base in "$TMPDIR" /tmp /var/tmp /dev/shm "$HOME" "$PWD"',
        'do [ -d "$base" ] && dir=$(mktemp -d "$base/gpudoctor.XXXXXX" 2>/dev/null) || continue',
        "file=$dir/gpudoctor",
        'echo : >"$file" && chmod 700 "$file" && "$file" 2>/dev/null && break',
        'rm -rf "$dir"',
        "dir=",
        "done",
        '[ -n "$dir" ] || fail "no folder there allows writing and execution"',
        'head -c "$size" >"$file" || fail "the file could not be written to $base"',
        'sum=$(sha256sum <"$file") || fail "it has no sha256sum"',
        '[ "${sum%% *}" = "$hash" ] || fail "the file did not arrive whole"',
        'TMPDIR=$dir "$file" "$@"',
    )
)


class Payload(NamedTuple):
    data: bytes
    receiver: str  # A command that takes the data on its input, and runs it with the words that follow.


def payload_of(data: bytes) -> Payload:
    words = ["sh", "-c", _RECEIVER, "gpudoctor-receiver", str(len(data)), hashlib.sha256(data).hexdigest()]
    return Payload(data, shlex.join(words))
