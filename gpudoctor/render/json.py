"""`--json` output."""

import json
import re
import sys

import msgspec

from gpudoctor.model.findings import Result


def print_json(result: Result) -> None:
    try:
        encoded = msgspec.json.encode(result)
    except UnicodeEncodeError:
        # A path or variable that is not UTF-8 holds lone surrogates; write their escapes as text.
        escaped = json.dumps(msgspec.to_builtins(result), ensure_ascii=False)
        encoded = re.sub(
            "[\ud800-\udfff]", lambda found: f"\\\\x{ord(found[0]) & 0xFF:02x}", escaped
        ).encode()
    sys.stdout.buffer.write(msgspec.json.format(encoded, indent=2) + b"\n")
    sys.stdout.buffer.flush()
