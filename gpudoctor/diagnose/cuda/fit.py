"""Do the toolkit, torch, the driver and the GPUs fit together?"""

import re
import shlex
from collections.abc import Iterator

from gpudoctor.causes import death_codes
from gpudoctor.causes.catalogue import CATALOGUE
from gpudoctor.model.findings import Finding, Severity
from gpudoctor.model.toolkit import CudaDriver, CudaSurvey, Libcuda, Toolkit, Torch, version_key
from gpudoctor.model.wording import listing

# The oldest driver branch that runs each major version of CUDA.
_OLDEST_DRIVER = {10: 410, 11: 450, 12: 525, 13: 580}
# Jetson's GPUs run no code that was compiled for their larger siblings.
_INTEGRATED = {53, 62, 72, 87, 101}


def fit_findings(survey: CudaSurvey, toolkit: Toolkit | None) -> Iterator[Finding]:
    torch, driver = survey.cuda_torch, survey.driver
    if toolkit and torch:
        yield from _toolkit_against_torch(survey, toolkit, torch)
    if survey.libcuda:
        yield from _shadowed(survey.libcuda, driver)
    yield from _unversioned_stub(survey)
    if driver and driver.state == "mismatch":
        yield Finding(
            code=death_codes.DRIVER_MISMATCH,
            severity="error",
            summary="the driver's libraries are not the version of its loaded kernel module",
            remedy="Reboot, or reload the nvidia kernel modules.",
        )
    if driver and torch:
        yield from _against_driver("torch", torch.cuda, driver, survey.libcuda)
        yield from _against_gpus(f"torch {torch.version}", torch.architectures, driver, "error")
    if driver and toolkit:
        yield from _against_driver("the toolkit", toolkit.version, driver, survey.libcuda)
        yield from _against_gpus("the toolkit's nvcc", toolkit.architectures, driver, "warning")


def export_command(survey: CudaSurvey, root: str | None = None) -> str:
    choice = f"CUDA_HOME={shlex.quote(root)} " if root else ""
    python = f" --python {shlex.quote(survey.python_option)}" if survey.python_option else ""
    return f'eval "$({choice}gpudoctor cuda-root --export{python})"'


def same_major(one: str | None, other: str | None) -> bool:
    return version_key(one)[:1] == version_key(other)[:1]


def runs_on(code: str, gpu: str) -> bool:
    """Whether code built for `sm_80`, `sm_90a` or `compute_75` runs on a GPU such as `sm_86`."""
    parsed = re.fullmatch(r"(sm|compute)_(\d+)([a-z]?)", code)
    if not parsed:
        return False
    built, [device] = int(parsed[2]), version_key(gpu)
    if built == device or parsed[3] == "a":
        return built == device
    if parsed[1] == "compute" and not parsed[3]:
        return built < device  # The driver compiles PTX for any later GPU.
    return built // 10 == device // 10 and built < device and not {built, device} & _INTEGRATED


def _toolkit_against_torch(survey: CudaSurvey, toolkit: Toolkit, torch: Torch) -> Iterator[Finding]:
    if not toolkit.version or version_key(toolkit.version)[:2] == version_key(torch.cuda)[:2]:
        return
    summary = f"the toolkit is CUDA {toolkit.version}, but torch was built for {torch.cuda}"
    code = "cuda-torch-mismatch"
    if same_major(toolkit.version, torch.cuda):
        remedy = "Nothing: torch warns about a minor difference, and builds."
        yield Finding(code=code, severity="info", summary=summary, remedy=remedy)
        return
    fitting = [other for other in survey.toolkits if other.usable and same_major(other.version, torch.cuda)]
    yield Finding(
        code=code,
        severity="error",
        summary=summary,
        evidence=[f"{each.root} is CUDA {each.version}" for each in [toolkit, *fitting[:1]]],
        inferred=["torch will refuse to build extensions"],
        remedy=CATALOGUE[code].remedies[0],
        commands=[export_command(survey, other.root) for other in fitting[:1]],
    )


def _against_driver(
    who: str, cuda: str | None, driver: CudaDriver, libcuda: Libcuda | None
) -> Iterator[Finding]:
    needed = version_key(cuda)[:2]
    if not needed:
        return
    # A cuda-compat package brings a newer libcuda, and that is what decides.
    newer = libcuda.version if libcuda and _is_forward_compatible(libcuda, driver) else None
    version, supported = (newer, ()) if newer else (driver.version, version_key(driver.cuda)[:2])
    oldest = _OLDEST_DRIVER.get(needed[0])
    too_old = needed[0] > supported[0] if supported else version and version_key(version) < (oldest or 0,)
    if too_old:
        wanted = f"driver {oldest} or newer" if oldest else "a newer driver"
        yield Finding(
            code=death_codes.DRIVER_MISMATCH,
            severity="error",
            summary=f"{who} is for CUDA {cuda}, which driver {version} cannot run",
            evidence=[f"the driver supports CUDA up to {driver.cuda}"] if supported else [],
            remedy=f"Install {wanted}, or use a build for an older major version of CUDA.",
        )
    elif supported and needed > supported:
        yield Finding(
            code=death_codes.DRIVER_MISMATCH,
            severity="info",
            summary=f"{who} is for CUDA {cuda}, a minor version ahead of the driver's {driver.cuda}",
            remedy="Nothing, unless a program ships only PTX for these GPUs (error 222).",
        )


def _against_gpus(who: str, built: list[str], driver: CudaDriver, severity: Severity) -> Iterator[Finding]:
    left_out = [
        f"{name} ({gpu})"
        for name, gpu in driver.architectures.items()
        if built and not any(runs_on(code, gpu) for code in built)
    ]
    if left_out:
        yield Finding(
            code=death_codes.ARCH_MISMATCH,
            severity=severity,
            summary=f"{who} has no code for {listing(left_out)}",
            evidence=[f"it supports {' '.join(built)}"],
            remedy="Install a build that covers this GPU: new GPUs need a newer CUDA, old ones an older.",
        )


def _shadowed(libcuda: Libcuda, driver: CudaDriver | None) -> Iterator[Finding]:
    loaded = driver.version if driver else None
    if libcuda.stub:
        summary = "programs would load a stub in place of the driver's libcuda"
    elif driver and loaded and libcuda.version and not _is_forward_compatible(libcuda, driver):
        if version_key(libcuda.version) == version_key(loaded):
            return
        summary = f"programs would load the libcuda of driver {libcuda.version}, but {loaded} is running"
    else:
        return
    remedies = CATALOGUE["libcuda-shadowed"].remedies
    yield Finding(
        code="libcuda-shadowed",
        # On a build machine without a driver, a stub is how programs get to start at all.
        severity="error" if driver else "warning",
        summary=summary,
        evidence=[f"{libcuda.path} comes first, through {libcuda.via}"],
        remedy=remedies[0] if libcuda.stub or libcuda.via.startswith("LD_") else " ".join(remedies),
    )


def _unversioned_stub(survey: CudaSurvey) -> Iterator[Finding]:
    found = survey.unversioned_libcuda
    if (
        found
        and found.stub
        and found.via == "LD_LIBRARY_PATH"
        and not (survey.libcuda and survey.libcuda.stub)
    ):
        yield Finding(
            code="libcuda-shadowed",
            severity="warning",
            summary="programs that open libcuda.so, without the .1, would get a stub",
            evidence=[f"{found.path} comes first, through LD_LIBRARY_PATH"],
            remedy="Move that directory from LD_LIBRARY_PATH to LIBRARY_PATH: stubs are only for linking.",
        )


def _is_forward_compatible(libcuda: Libcuda, driver: CudaDriver) -> bool:
    return libcuda.forward_compatible and version_key(libcuda.version) > version_key(driver.version)
