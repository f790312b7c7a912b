"""Make the user's search paths safe to walk, and to hand to the programs that we start."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpudoctor.model.findings import Gap
from gpudoctor.probes.deadline import map_in_children

_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH")
_SECONDS = 2.0


class SearchPaths(NamedTuple):
    environment: dict[str, str]
    programs: list[str]  # In PATH's order.
    gaps: list[Gap]

    def find(self, *names: str) -> list[str]:
        return [path for path in self.programs if os.path.basename(path) in names]


def screen_search_paths(environment: Mapping[str, str], programs: Sequence[str]) -> SearchPaths:
    """Look for `programs` on PATH, and drop from each search path the entries that must not be used.

    An empty or relative entry means the current directory. A stalled one would hang every child.
    """
    entries = [
        (variable, entry)
        for variable in _VARIABLES
        for entry in dict.fromkeys(
            environment.get(variable, os.defpath if variable == "PATH" else "").split(":")
        )
        if os.path.isabs(entry)
    ]
    answers = map_in_children(lambda entry: _executables(entry[1], programs), entries, _SECONDS, width=4)
    paths = SearchPaths({key: value for key, value in environment.items() if key not in _VARIABLES}, [], [])
    kept: dict[str, list[str]] = {}
    for (variable, entry), answer in zip(entries, answers, strict=True):
        if isinstance(answer, Exception):
            paths.gaps.append(
                Gap(f"{entry} ({variable})", str(answer), f"check its mount, or take it off {variable}")
            )
            continue
        kept.setdefault(variable, []).append(entry)
        if variable == "PATH":
            paths.programs.extend(answer)
    paths.environment.update({variable: ":".join(directories) for variable, directories in kept.items()})
    return paths


def _executables(directory: str, names: Sequence[str]) -> list[str]:
    paths = [os.path.join(directory, name) for name in dict.fromkeys(names) if "/" not in name]
    return [os.path.normpath(path) for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)]
