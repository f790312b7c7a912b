"""Why a rank's collectives could not be read in full, and what to do about it on that version of torch."""

from typing import NamedTuple

from gpudoctor.probes.job.collectives.torch_build import GLOO, NCCL2, TorchBuild

_NEWEST_TESTED = (2, 16)
_FIRST_WITH_READABLE_RING = (2, 5)
_FIRST_WITH_GLOO_RING = (2, 8)
_FIRST_WITH_NEW_VARIABLE = (2, 8)
_USE_DUMPS = "give `gpudoctor explain` the job's flight-recorder dumps"


class Shortfall(NamedTuple):
    why: str
    fix: str


REPLACED = Shortfall("torch has been removed or upgraded on disk since the job started", _USE_DUMPS)


def is_tested(build: TorchBuild) -> bool:
    return build.version is not None and build.version <= _NEWEST_TESTED


def unknown_layout(build: TorchBuild, detail: str) -> Shortfall:
    why = f"{_name(build)} lays its flight recorder out in a way that we do not know ({detail})"
    return Shortfall(why, _for_unknown(build))


def unknown_backend(build: TorchBuild) -> Shortfall:
    why = f"{_name(build)} keeps its process groups in a way that we do not know, or has no symbols"
    return Shortfall(why, _for_unknown(build))


def not_recorded(build: TorchBuild, backend: str, is_off: bool) -> Shortfall:
    """For a backend whose recorder is off or absent, and whose own counters cannot stand in for it."""
    needed = _FIRST_WITH_GLOO_RING if backend == GLOO else _FIRST_WITH_READABLE_RING
    if build.version and build.version < needed:
        return Shortfall(
            f"{_name(build)} has no flight recorder for {backend} that can be read",
            f"use torch {needed[0]}.{needed[1]} or later, with TORCH_NCCL_TRACE_BUFFER_SIZE=2000",
        )
    turn_on = f"start the job with {_variable(build)}=2000"
    if is_off:
        return Shortfall("the flight recorder is off", turn_on)
    if backend == NCCL2:  # Its recorder can be told from other memory only while it is on.
        return Shortfall("the flight recorder is off, or cannot be found", f"{turn_on}, or {_USE_DUMPS}")
    return Shortfall(f"{_name(build)} has no flight recorder that we can find", _for_unknown(build))


def _for_unknown(build: TorchBuild) -> str:
    if build.version and build.version < _FIRST_WITH_READABLE_RING:
        return f"use torch 2.5 or later, or {_USE_DUMPS}"
    return f"upgrade gpudoctor, or {_USE_DUMPS}"


def _variable(build: TorchBuild) -> str:
    if build.version and build.version >= _FIRST_WITH_NEW_VARIABLE:
        return "TORCH_FR_BUFFER_SIZE"
    return "TORCH_NCCL_TRACE_BUFFER_SIZE"  # Every version knows this one.


def _name(build: TorchBuild) -> str:
    return f"torch {build.version[0]}.{build.version[1]}" if build.version else "this build of torch"
