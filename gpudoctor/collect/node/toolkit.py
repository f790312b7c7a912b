"""Gather everything that bears on CUDA here: toolkits, the user's Python, the driver and its library.

Any path in the environment may be on a stalled mount, so this process itself touches none of them.
"""

import glob
import os
import platform
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from gpudoctor.model.errors import UserError
from gpudoctor.model.findings import Gap
from gpudoctor.model.gpus import Driver
from gpudoctor.model.toolkit import (
    VARIABLES,
    Candidate,
    CudaDriver,
    CudaSurvey,
    Python,
    Source,
    cuda_release,
    version_key,
)
from gpudoctor.probes.cuda.loader import find_libcuda, find_library, loaded_module_version
from gpudoctor.probes.cuda.python_environment import describe_python
from gpudoctor.probes.cuda.search_paths import SearchPaths, screen_search_paths
from gpudoctor.probes.cuda.toolkit import follow
from gpudoctor.probes.deadline import NoAnswer, leftover_gaps, map_in_children
from gpudoctor.probes.gpu.nvml import read_driver

Item = TypeVar("Item")
Answer = TypeVar("Answer")
Place = tuple[Source, str]

_SYSTEM_PLACES: tuple[Place, ...] = (
    ("default", "usr/local/cuda"),
    ("system", "usr/local/cuda*"),
    ("system", "opt/cuda*"),
    ("system", f"opt/nvidia/hpc_sdk/Linux_{platform.machine()}/*/cuda/[0-9]*"),
    ("system", "usr/local"),
    ("system", "usr"),
)
_LISTING_SECONDS = 3.0
_INSPECTION_SECONDS = 6.0


def survey_cuda(
    python: str | None = None,
    *,
    toolkits_only: bool = False,
    driver: Driver | None = None,
    python_seconds: float = 30.0,
    environment: Mapping[str, str] = os.environ,
    system: Path = Path("/"),
) -> CudaSurvey:
    """`toolkits_only` gathers just what the choice of a toolkit needs, and so imports no torch.

    A caller that has already asked NVML passes its answer as `driver`.
    """
    paths = screen_search_paths(environment, ["nvcc", "python", "python3", *filter(None, [python])])
    survey = CudaSurvey(gaps=list(paths.gaps), complete=not paths.gaps, python_option=python)
    survey.python = _python(survey, python, paths, python_seconds, import_torch=not toolkits_only)
    _inspect(survey, _places(survey, paths, system), paths.environment)
    if not toolkits_only:
        _add_driver(survey, driver or read_driver(), system)
        _add_libcuda(survey, paths.environment, system)
    survey.gaps += leftover_gaps()
    return survey


def _python(
    survey: CudaSurvey, asked: str | None, paths: SearchPaths, seconds: float, import_torch: bool
) -> Python | None:
    if asked and "/" in asked:
        found = [os.path.abspath(asked)]  # Not resolved: a virtual environment's python is a symlink.
    else:
        found = paths.find(asked) if asked else paths.find("python", "python3")
    if not found and not asked:
        return None
    [answer] = _apart(
        lambda path: describe_python(path, paths.environment, seconds, import_torch=import_torch),
        found[:1],
        seconds + 1,
    ) or [FileNotFoundError("it is not on PATH")]
    if asked and isinstance(answer, OSError):
        problem = f"cannot run {asked}: {answer.strerror or answer}"
        raise UserError(problem, "give --python an interpreter, such as .venv/bin/python")
    if isinstance(answer, Exception):
        answer = (
            None,
            [Gap(f"the packages of {found[0]}", str(answer), "name a working Python with --python")],
        )
    survey.gaps += answer[1]
    return answer[0]


def _places(survey: CudaSurvey, paths: SearchPaths, system: Path) -> list[Place]:
    """Where to look, in our order of preference."""
    environment = paths.environment
    places = _named_by_variables(environment)
    compilers = paths.find("nvcc")
    places += [("later on PATH" if number else "PATH", path) for number, path in enumerate(compilers)]
    patterns = _patterns(survey.python, environment, system)
    listings = _apart(lambda place: _expand(place, environment, system), patterns, _LISTING_SECONDS)
    for (source, pattern), listing in zip(patterns, listings, strict=True):
        if isinstance(listing, Exception):
            _note_unseen(survey, pattern, listing)
        else:
            places += [(source, path) for path in listing if ("default", path) not in places]
    survey.tried = [*VARIABLES, "nvcc on PATH", "the conda environment", "NVIDIA's wheels"]
    survey.tried += [str(system / pattern) for source, pattern in _SYSTEM_PLACES if source != "default"]
    return sorted(dict.fromkeys(places), key=lambda place: place[0] == "later on PATH")


def _named_by_variables(environment: Mapping[str, str]) -> list[Place]:
    places: list[Place] = []
    for name in filter(environment.get, VARIABLES):
        value = environment[name]
        if name == "CUDACXX" and os.path.basename(value).startswith("clang"):
            continue  # CMake then looks for the toolkit as if the variable were unset.
        on_path = name == "CUDACXX" and "/" not in value
        places.append((name, value if on_path else os.path.abspath(value)))
    return places


def _patterns(python: Python | None, environment: Mapping[str, str], system: Path) -> list[Place]:
    patterns: list[Place] = []
    if python and python.prefix:
        patterns.append(("conda", f"{glob.escape(python.prefix)}/conda-meta/.."))
    if os.path.isabs(prefix := environment.get("CONDA_PREFIX", "")):
        patterns.append(("conda", glob.escape(prefix)))
    for directory in map(glob.escape, python.wheel_directories if python else []):
        patterns += [("wheel", f"{directory}/cu[0-9]*"), ("wheel", directory)]
    patterns += [(source, os.path.join(glob.escape(str(system)), name)) for source, name in _SYSTEM_PLACES]
    return [*patterns, ("loader", "libnvrtc.so.*")]


def _expand(place: Place, environment: Mapping[str, str], system: Path) -> list[str]:
    source, pattern = place
    if source == "loader":
        library = next((path for path, _ in find_library(pattern, environment, system)), None)
        return [str(library.resolve().parent.parent)] if library else []
    return sorted(map(os.path.normpath, glob.glob(pattern)), key=version_key, reverse=True)


def _inspect(survey: CudaSurvey, places: list[Place], environment: Mapping[str, str]) -> None:
    answers = _apart(lambda place: follow(*place, environment), places, _INSPECTION_SECONDS)
    for (source, path), answer in zip(places, answers, strict=True):
        if isinstance(answer, Exception):
            survey.leads.append(Candidate(source=source, path=path, seen=False))
            _note_unseen(survey, f"{path} ({source})", answer)
            continue
        lead, toolkit = answer
        survey.leads.append(lead)
        if not toolkit:
            continue
        if not (known := survey.toolkit_at(toolkit.root)):
            survey.toolkits.append(known := toolkit)
        if source not in known.found_by and not (source == "later on PATH" and "PATH" in known.found_by):
            known.found_by.append(source)


def _add_driver(survey: CudaSurvey, driver: Driver, system: Path) -> None:
    version = driver.version
    if not version:
        [loaded] = _apart(lambda _: loaded_module_version(system), [None], _LISTING_SECONDS)
        version = None if isinstance(loaded, Exception) else loaded
    if driver.state == "absent" and not version:
        return
    cuda = driver.cuda_version
    survey.driver = CudaDriver(
        state=driver.state,
        version=version,
        cuda=cuda_release(cuda) if cuda else None,
        architectures={
            gpu.name or f"GPU {gpu.index}": "sm_{}{}".format(*gpu.capability)
            for gpu in driver.gpus
            if gpu.capability
        },
    )
    what = "the GPUs' architectures"
    survey.gaps += dict.fromkeys(Gap(what, gap.why, gap.fix) for gap in driver.gaps)
    if driver.state == "absent":
        survey.gaps.append(Gap(what, "NVML is not installed", "install the driver's libnvidia-ml"))


def _add_libcuda(survey: CudaSurvey, environment: Mapping[str, str], system: Path) -> None:
    names = ("libcuda.so.1", "libcuda.so")
    [found] = _apart(
        lambda _: [find_libcuda(name, environment, system) for name in names], [None], _LISTING_SECONDS
    )
    if isinstance(found, Exception):
        survey.gaps.append(Gap("which libcuda programs load", str(found), "check LD_LIBRARY_PATH"))
    else:
        survey.libcuda, survey.unversioned_libcuda = found


def _note_unseen(survey: CudaSurvey, what: str, error: Exception) -> None:
    if not isinstance(error, NoAnswer | OSError):
        raise error
    survey.complete = False
    survey.gaps.append(Gap(what, str(error), "check that path and its mount"))


def _apart(work: Callable[[Item], Answer], items: Sequence[Item], seconds: float) -> list[Answer | Exception]:
    def away_from_here(item: Item) -> Answer:
        # Launchers such as pyenv's shims obey files in the current directory, which may be anybody's.
        if os.geteuid() == 0:
            os.chdir("/")
        return work(item)

    return map_in_children(away_from_here, items, seconds, width=4)
