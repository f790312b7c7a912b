"""Ask an nvcc about itself. It knows its toolkit even when it is reached through a wrapper script."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from gpudoctor.probes.deadline import NoAnswer
from gpudoctor.probes.programs import run_program

SECONDS = 4.0
_NO_SUCH_INPUT = "gpudoctor_no_such_input"


class Nvcc(NamedTuple):
    path: Path
    top: Path | None  # Debian's nvcc names none.
    version: str | None
    architectures: list[str]
    complaint: str | None
    stranded: bool = False  # We reached it through a symlink, through which it cannot compile.


def ask_nvcc(path: Path, environment: Mapping[str, str]) -> Nvcc | None:
    """None if `path` is not a compiler that runs."""
    try:
        nvcc = _interview(path, environment)
        # Without gcc it stops before it names its root, and there may be one off the user's PATH.
        if nvcc and nvcc.complaint and not nvcc.top:
            retried = _interview(path, {**environment, "PATH": os.defpath})
            nvcc = (retried or nvcc)._replace(complaint=nvcc.complaint)
        # nvcc looks for its profile beside the name that it was called by.
        if nvcc and not nvcc.top and path.is_symlink():
            real = _interview(path.resolve(), environment)
            if real and real.top:
                return real._replace(stranded=True)
    except OSError:
        return None
    return nvcc


def _interview(path: Path, environment: Mapping[str, str]) -> Nvcc | None:
    def run(*arguments: str) -> tuple[bool, str]:
        output = run_program([str(path), *arguments], SECONDS, environment)
        if output.status is None:
            raise NoAnswer(f"{path} gave no answer within {SECONDS:g} s")
        return output.status == 0, os.fsdecode(output.stdout + output.stderr)

    runs, banner = run("--version")
    # It prints its settings first, and only then rejects the input.
    _, trace = run("-v", _NO_SUCH_INPUT)
    settings = dict(re.findall(r"^#\$ (\w+)=(.+)$", trace, re.MULTILINE))
    if not runs and not settings:
        return None
    top = Path(settings["TOP"]).resolve() if "TOP" in settings else None
    if top and "_HERE_" in settings:
        path = Path(settings["_HERE_"], "nvcc")
    version = re.search(r"release (\d+\.\d+)", banner)
    fatal = re.search(r"^nvcc fatal\s*: (.+)", trace, re.MULTILINE)
    return Nvcc(
        path=path.parent.resolve() / path.name,
        top=top,
        version=version[1] if version else None,
        architectures=re.findall(r"^compute_\d+$", run("--list-gpu-arch")[1], re.MULTILINE),
        complaint=fatal[1] if fatal and _NO_SUCH_INPUT not in fatal[1] else None,
    )
