"""Judge the driver, the GPUs and the node's limits, for `check`."""

from collections.abc import Iterator, Sequence

from gpudoctor.causes import death_codes
from gpudoctor.causes.catalogue import CATALOGUE
from gpudoctor.model.checkup import Check, Measure, OpenFiles
from gpudoctor.model.findings import Finding, Gap, Severity
from gpudoctor.model.gpus import NO_NVML, Driver, Gpu
from gpudoctor.model.wording import count, listing, size

_NEARLY_FULL = 0.9
_DOCKERS_SHM = 64 << 20
_DRIVER_PROBLEMS = {
    "mismatch": (death_codes.DRIVER_MISMATCH, "NVML's version is not that of the loaded kernel module"),
    "not-loaded": ("driver-unavailable", "the NVIDIA kernel module is not loaded"),
}
_GPU_FAULTS = {
    "lost": "is lost: it has fallen off the bus, or cannot be reached",
    "reset-required": "needs a reset",
}


def finding(code: str, severity: Severity, summary: str, *commands: str) -> Finding:
    remedy = CATALOGUE[code].remedies[0]
    return Finding(code=code, severity=severity, summary=summary, remedy=remedy, commands=[*commands])


def judge_driver(driver: Driver, has_devices: bool, left_out: Sequence[str] = ()) -> Check:
    """The `driver` line. `left_out` has the PCI addresses of GPUs that the kernel has and NVML did not name."""
    if driver.state in ("absent", "not-loaded") and not has_devices:
        return Check.of("driver", "no NVIDIA GPU on this machine")
    findings = [problem for gpu in driver.gpus for problem in _gpu_problems(gpu)]
    findings += _missing_gpus(driver, left_out)
    findings += _fabric_problems(driver.gpus)
    if driver.state in _DRIVER_PROBLEMS:
        code, summary = _DRIVER_PROBLEMS[driver.state]
        findings.append(finding(code, "error", summary, "sudo dmesg | grep NVRM"))
    measures = [
        Measure("gpu_uncorrectable_ecc_errors", gpu.uncorrectable_errors, {"gpu": str(gpu.index)})
        for gpu in driver.gpus
        if gpu.uncorrectable_errors is not None
    ]
    gaps = [NO_NVML] if driver.state == "absent" else driver.gaps + _fabric_gaps(driver.gpus)
    fine = f"driver {driver.version}, {count(len(driver.gpus), 'GPU')} without faults"
    return Check.of("driver", fine, findings, gaps, measures=measures)


def judge_shm(used: int, total: int) -> Check:
    state = f"{size(used)} of {size(total)} in use"
    findings = []
    if total and used >= _NEARLY_FULL * total:
        findings = [
            finding("shm-pressure", "warning", f"/dev/shm is nearly full: {state}", "ls -lhS /dev/shm")
        ]
    elif 0 < total <= _DOCKERS_SHM:
        findings = [
            finding("shm-pressure", "info", f"/dev/shm has only {size(total)}, too little for DataLoaders")
        ]
    return Check.of(
        "shm", state, findings, measures=[Measure("shm_used_ratio", used / total)] if total else []
    )


def judge_open_files(uses: Sequence[OpenFiles], gaps: Sequence[Gap]) -> Check:
    findings = [
        finding(
            "descriptor-pressure",
            "warning",
            f"{f'pid {use.pid} ({use.name})' if use.pid else use.name} has {use.count:,} of {use.limit:,} files open",
            f"ls -l /proc/{use.pid}/fd" if use.pid else "sysctl fs.file-nr",
        )
        for use in uses
        if use.count >= _NEARLY_FULL * use.limit
    ]
    worst = max((use.count / use.limit for use in uses if use.limit), default=0.0)
    measures = [Measure("open_files_highest_ratio", worst)]
    return Check.of(
        "descriptors", "no process is near its limit of open files", findings, gaps, measures=measures
    )


def awaits_fabric(gpu: Gpu) -> bool:
    """Whether it has yet to join its fabric. A CUDA process on it shows that it does not need to."""
    return gpu.fabric == "waiting" and not gpu.clients


def _fabric_problems(gpus: Sequence[Gpu]) -> list[Finding]:
    outside = [gpu.index for gpu in gpus if gpu.fabric == "failed" or (awaits_fabric(gpu) and gpu.persistent)]
    if not outside:
        return []
    summary = f"GPU {listing(outside)} did not join the NVSwitch fabric"
    return [finding("fabric-unavailable", "error", summary, "systemctl status nvidia-fabricmanager")]


def _fabric_gaps(gpus: Sequence[Gpu]) -> list[Gap]:
    """Without persistence mode our own look may have started the GPU, which then joins anew."""
    waiting = [gpu.index for gpu in gpus if awaits_fabric(gpu) and not gpu.persistent]
    if not waiting:
        return []
    why = "it has not joined yet, but without persistence mode it may have only just started"
    fix = "see that nvidia-fabricmanager and nvidia-persistenced are running"
    return [Gap(f"the NVSwitch fabric of GPU {listing(waiting)}", why, fix)]


def _missing_gpus(driver: Driver, left_out: Sequence[str]) -> list[Finding]:
    # A GPU that NVML counts but cannot read is among those left out, and is reported by its index.
    nameless = sum(gpu.minor is None and gpu.fault != "denied" for gpu in driver.gpus)
    missing = len(left_out) - nameless
    if missing <= 0:
        return []
    summary = f"NVML lacks {count(missing, 'GPU')} that the kernel module has (see {listing(left_out)})"
    return [finding(death_codes.GPU_HARDWARE, "error", summary, "sudo dmesg | grep NVRM")]


def _gpu_problems(gpu: Gpu) -> Iterator[Finding]:
    errors = gpu.uncorrectable_errors
    problems = (
        _GPU_FAULTS.get(gpu.fault or ""),
        errors and f"has had {count(errors, 'uncorrectable ECC error')}",
        gpu.recovery and f"awaits recovery: {gpu.recovery}",
    )
    for problem in filter(None, problems):
        yield finding(
            death_codes.GPU_HARDWARE, "error", f"GPU {gpu.index} {problem}", f"nvidia-smi -q -i {gpu.index}"
        )
