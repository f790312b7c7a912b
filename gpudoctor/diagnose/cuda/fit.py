"""Do the toolkit, torch, the driver and the GPUs fit together?"""

import re
import shlex
from collections.abc import Iterator

from gpudoctor.causes import death_codes
from gpudoctor.causes.findings import all_remedies, make_finding
from gpudoctor.model.commands import ShellLine
from gpudoctor.model.findings import Finding, Severity
from gpudoctor.model.toolkit import CudaDriver, CudaSurvey, Libcuda, Toolkit, Torch, version_key
from gpudoctor.model.wording import listing

# The oldest driver branch that runs each major version of CUDA.
_OLDEST_DRIVER = {10: 410, 11: 450, 12: 525, 13: 580}
# Jetson's GPUs run no code that was compiled for their larger siblings.
_INTEGRATED = {53, 62, 72, 87, 101}


def fit_findings(survey: CudaSurvey, toolkit: Toolkit | None) -> Iterator[Finding]:
    """A finding for each pair of parts that does not fit."""
    torch, driver = survey.cuda_torch, survey.driver
    if toolkit and torch:
        yield from _toolkit_against_torch(survey, toolkit, torch)
    if survey.libcuda:
        yield from _shadowed(survey.libcuda, driver)
    yield from _unversioned_stub(survey)
    if driver and driver.state == "mismatch":
        yield make_finding(
            death_codes.DRIVER_MISMATCH,
            "error",
            "the driver's libraries are not the version of its loaded kernel module",
            remedy="Reboot, or reload the nvidia kernel modules.",
        )
    if driver and torch:
        yield from _against_driver("torch", torch.cuda, driver, survey.libcuda)
        yield from _against_gpus(f"torch {torch.version}", torch.architectures, driver, "error")
    if driver and toolkit:
        yield from _against_driver("the toolkit", toolkit.version, driver, survey.libcuda)
        yield from _against_gpus("the toolkit's nvcc", toolkit.architectures, driver, "warning")


def export_command(survey: CudaSurvey, root: str | None = None) -> ShellLine:
    """The command that points every build tool at the chosen toolkit, or at the one in `root`."""
    choice = f"CUDA_HOME={shlex.quote(root)} " if root else ""
    python = f" --python {shlex.quote(survey.python_option)}" if survey.python_option else ""
    return ShellLine(f'eval "$({choice}gpudoctor cuda-root --export{python})"')


def same_major(one: str | None, other: str | None) -> bool:
    return version_key(one)[:1] == version_key(other)[:1]


def runs_on(code: str, gpu: str) -> bool:
    """Whether code built for `sm_80`, `sm_90a` or `compute_75` runs on a GPU such as `sm_86`."""
    parsed = re.fullmatch(r"(sm|compute)_(\d+)([a-z]?)", code)
    if not parsed:
        return False
    form, built, suffix = parsed[1], int(parsed[2]), parsed[3]
    [device] = version_key(gpu)
    if built == device:
        return True
    if built > device or suffix == "a":  # Code with that suffix is for one architecture alone.
        return False
    if form == "compute" and not suffix:
        return True  # The driver compiles PTX for any later GPU.
    if built in _INTEGRATED or device in _INTEGRATED:
        return False
    return built // 10 == device // 10  # The same major version.


def _toolkit_against_torch(survey: CudaSurvey, toolkit: Toolkit, torch: Torch) -> Iterator[Finding]:
    if not toolkit.version or version_key(toolkit.version)[:2] == version_key(torch.cuda)[:2]:
        return
    summary = f"the toolkit is CUDA {toolkit.version}, but torch was built for {torch.cuda}"
    code = "cuda-torch-mismatch"
    if same_major(toolkit.version, torch.cuda):
        remedy = "Nothing: torch warns about a minor difference, and builds."
        yield make_finding(code, "info", summary, remedy=remedy)
        return
    fitting = [other for other in survey.toolkits if other.usable and same_major(other.version, torch.cuda)]
    yield make_finding(
        code,
        "error",
        summary,
        evidence=[f"{each.root} is CUDA {each.version}" for each in [toolkit, *fitting[:1]]],
        inferred=["torch will refuse to build extensions"],
        commands=[export_command(survey, other.root) for other in fitting[:1]],
    )


def _against_driver(
    who: str, cuda: str | None, driver: CudaDriver, libcuda: Libcuda | None
) -> Iterator[Finding]:
    """A finding if something that was built for `cuda` needs a newer driver."""
    needed = version_key(cuda)[:2]
    if not needed:
        return
    version, supported = driver.version, version_key(driver.cuda)[:2]
    # A cuda-compat package brings a newer libcuda, and that is what decides.
    if libcuda and _is_forward_compatible(libcuda, driver):
        version, supported = libcuda.version, ()
    oldest = _OLDEST_DRIVER.get(needed[0])
    if _is_too_old(version, supported, needed[0]):
        wanted = f"driver {oldest} or newer" if oldest else "a newer driver"
        yield make_finding(
            death_codes.DRIVER_MISMATCH,
            "error",
            f"{who} is for CUDA {cuda}, which driver {version} cannot run",
            evidence=[f"the driver supports CUDA up to {driver.cuda}"] if supported else [],
            remedy=f"Install {wanted}, or use a build for an older major version of CUDA.",
        )
    elif supported and needed > supported:
        yield make_finding(
            death_codes.DRIVER_MISMATCH,
            "info",
            f"{who} is for CUDA {cuda}, a minor version ahead of the driver's {driver.cuda}",
            remedy="Nothing, unless a program ships only PTX for these GPUs (error 222).",
        )


def _is_too_old(driver_version: str | None, supported_cuda: tuple[int, ...], major: int) -> bool:
    """Whether a driver cannot run a major version of CUDA, by its own word or else by its number."""
    if supported_cuda:
        return major > supported_cuda[0]
    if not driver_version or major not in _OLDEST_DRIVER:
        return False
    return version_key(driver_version) < (_OLDEST_DRIVER[major],)


def _against_gpus(who: str, built: list[str], driver: CudaDriver, severity: Severity) -> Iterator[Finding]:
    left_out = [
        f"{name} ({gpu})"
        for name, gpu in driver.architectures.items()
        if built and not any(runs_on(code, gpu) for code in built)
    ]
    if left_out:
        yield make_finding(
            death_codes.ARCH_MISMATCH,
            severity,
            f"{who} has no code for {listing(left_out)}",
            evidence=[f"it supports {' '.join(built)}"],
            remedy="Install a build that covers this GPU: new GPUs need a newer CUDA, old ones an older.",
        )


def _shadowed(libcuda: Libcuda, driver: CudaDriver | None) -> Iterator[Finding]:
    """A finding if the libcuda that programs load is not the running driver's."""
    if libcuda.stub:
        summary = "programs would load a stub in place of the driver's libcuda"
    elif driver and _is_another_drivers(libcuda, driver):
        summary = (
            f"programs would load the libcuda of driver {libcuda.version}, but {driver.version} is running"
        )
    else:
        return
    # On a build machine without a driver, a stub is how programs get to start at all.
    severity: Severity = "error" if driver else "warning"
    evidence = [f"{libcuda.path} comes first, through {libcuda.via}"]
    finding = make_finding("libcuda-shadowed", severity, summary, evidence=evidence)
    if not libcuda.stub and not libcuda.via.startswith("LD_"):  # The driver may have been upgraded.
        finding.remedy = all_remedies(finding.code)
    yield finding


def _is_another_drivers(libcuda: Libcuda, driver: CudaDriver) -> bool:
    if not driver.version or not libcuda.version:
        return False
    if _is_forward_compatible(libcuda, driver):
        return False
    return version_key(libcuda.version) != version_key(driver.version)


def _unversioned_stub(survey: CudaSurvey) -> Iterator[Finding]:
    found = survey.unversioned_libcuda
    if not found or not found.stub or found.via != "LD_LIBRARY_PATH":
        return
    if survey.libcuda and survey.libcuda.stub:
        return  # That has a finding of its own.
    yield make_finding(
        "libcuda-shadowed",
        "warning",
        "programs that open libcuda.so, without the .1, would get a stub",
        evidence=[f"{found.path} comes first, through LD_LIBRARY_PATH"],
        remedy="Move that directory from LD_LIBRARY_PATH to LIBRARY_PATH: stubs are only for linking.",
    )


def _is_forward_compatible(libcuda: Libcuda, driver: CudaDriver) -> bool:
    return libcuda.forward_compatible and version_key(libcuda.version) > version_key(driver.version)
