"""Ask the user's Python about its torch, CuPy and NVIDIA wheels. Starting it can block."""

import json
import re
import shlex
from collections.abc import Mapping
from importlib.resources import files

import msgspec

from gpudoctor.model.findings import Gap
from gpudoctor.model.toolkit import Python
from gpudoctor.probes.programs import run_program
from gpudoctor.readers.text.decoding import decode


def describe_python(
    path: str, environment: Mapping[str, str], seconds: float, *, import_torch: bool
) -> tuple[Python | None, list[Gap]]:
    """None if `path` said nothing that a Python would. Raises OSError if it cannot be started."""
    script = files("gpudoctor.injob").joinpath("describe_environment.py").read_text()
    flags = ["--import-torch"] if import_torch else []
    # -B: root must not leave its own .pyc files in somebody's environment.
    output = run_program([path, "-B", "-c", script, *flags], seconds, environment)
    facts: dict[str, object] = {}
    for line in re.findall(rb"^gpudoctor-environment (\{.*\})$", output.stdout, re.MULTILINE):
        facts.update(json.loads(line))
    python = msgspec.convert({**facts, "path": path}, Python) if facts else None
    if python and output.status == 0:
        return python, []
    if output.status is None:
        why = f"no answer within {seconds:g} s"
    else:
        last_words = decode(output.stderr).strip().rpartition("\n")[2]
        why = last_words[:300] or f"it ended with status {output.status} and no answer"
    if python:
        fix = f"see what {shlex.quote(path)} -c 'import torch' does"
        return python, [Gap("the architectures that torch was built for", why, fix)]
    return None, [Gap(f"the packages of {path}", why, "name a working Python with --python")]
