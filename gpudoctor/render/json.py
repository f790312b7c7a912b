"""`--json` output."""

import sys

import msgspec

from gpudoctor.model.findings import Result


def print_json(result: Result) -> None:
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(result), indent=2) + b"\n")
    sys.stdout.buffer.flush()
