"""The environment in which nvcc, torch's extension builder and CMake all use one toolkit."""

import hashlib
import os
import re
from collections.abc import Mapping
from pathlib import Path

from gpudoctor.model.errors import UserError
from gpudoctor.model.toolkit import BuildEnvironment, Toolkit
from gpudoctor.probes.deadline import NoAnswer, in_child

_SECONDS = 5.0


def prepare_environment(toolkit: Toolkit, environment: Mapping[str, str]) -> BuildEnvironment:
    """For a wheel, or a toolkit without libcudart.so, this makes a directory of links in the user's cache."""
    assert toolkit.compiler and toolkit.headers
    bin_directory = Path(toolkit.compiler).parent
    # torch runs $CUDA_HOME/bin/nvcc. Below conda's root that is a symlink through which nvcc cannot
    # compile, so there CUDA_HOME is the prefix, and CPATH supplies the headers.
    home = bin_directory.parent if toolkit.layout == "conda" else Path(toolkit.root)
    variables = {
        "CUDA_HOME": str(home),
        "CUDA_PATH": toolkit.root,
        "CUDAToolkit_ROOT": toolkit.root,
        "CUDACXX": toolkit.compiler,
    }
    searches = {}
    if Path(toolkit.headers).parent != home:
        searches["CPATH"] = toolkit.headers
    if toolkit.runtime and (toolkit.layout == "wheel" or not toolkit.link_libraries):
        searches["LIBRARY_PATH"] = searches["CMAKE_LIBRARY_PATH"] = _links_to(toolkit.runtime, environment)
        # CMake gives a program no run path for a directory that is on LIBRARY_PATH.
        searches["LD_RUN_PATH"] = os.path.dirname(toolkit.runtime)
    for name, first in searches.items():
        # An empty entry would mean the current directory.
        variables[name] = ":".join(
            dict.fromkeys(filter(None, [first, *environment.get(name, "").split(":")]))
        )
    # Moving a shared bin directory forward would change which python runs, so do it only when needed.
    in_place = toolkit.layout in ("conda", "distribution") and "PATH" in toolkit.found_by
    in_place = in_place and str(bin_directory) in environment.get("PATH", "").split(":")
    return BuildEnvironment(variables, None if in_place else str(bin_directory))


def _links_to(runtime: str, environment: Mapping[str, str]) -> str:
    """Wheels have no libcudart.so, and some have an nvcc that looks for libraries in a missing lib64."""
    libraries = Path(runtime).parent
    cache = environment.get("XDG_CACHE_HOME", "")
    base = Path(cache) if os.path.isabs(cache) else Path(environment.get("HOME") or Path.home(), ".cache")
    directory = base / "gpudoctor/cuda-links" / hashlib.sha256(bytes(libraries)).hexdigest()[:16]
    try:
        in_child(lambda: _link(libraries, directory), _SECONDS)
    except (OSError, NoAnswer) as error:
        problem = f"cannot make the links that this toolkit needs in {directory}: {error}"
        raise UserError(problem, "set XDG_CACHE_HOME to a directory of your own") from error
    return str(directory)


def _link(libraries: Path, directory: Path) -> None:
    for step in (directory, *directory.parents):
        # Its owner could swap the libraries that we are about to link into the user's programs.
        if os.path.lexists(step) and step.lstat().st_uid not in (0, os.geteuid()):
            raise PermissionError(f"{step} belongs to another user")
    directory.mkdir(mode=0o755, parents=True, exist_ok=True)
    for library in sorted(libraries.glob("lib*")):
        for name in {library.name, re.sub(r"\.so\..*", ".so", library.name)}:
            # Several ranks may be here at once, and one may already be linking.
            draft = directory / f".{name}.{os.urandom(4).hex()}"
            draft.symlink_to(library)
            draft.replace(directory / name)
