"""Judge the driver, the GPUs and the node's limits, for `check`."""

from collections.abc import Iterator, Sequence

from gpudoctor.causes.catalogue import CATALOGUE
from gpudoctor.model.checkup import Check, Measure, OpenFiles
from gpudoctor.model.findings import Finding, Gap, Severity
from gpudoctor.model.gpus import NO_NVML, Driver, Gpu
from gpudoctor.model.wording import count, size

_NEARLY_FULL = 0.9
_DOCKERS_SHM = 64 << 20
_DRIVER_PROBLEMS = {
    "mismatch": ("driver-mismatch", "NVML's version is not that of the loaded kernel module"),
    "not-loaded": ("driver-unavailable", "the NVIDIA kernel module is not loaded"),
}
_GPU_FAULTS = {"lost": "has fallen off the bus", "reset-required": "needs a reset"}


def finding(code: str, severity: Severity, summary: str, *commands: str) -> Finding:
    remedy = CATALOGUE[code].remedies[0]
    return Finding(code=code, severity=severity, summary=summary, remedy=remedy, commands=[*commands])


def judge_driver(driver: Driver, has_devices: bool) -> Check:
    if driver.state in ("absent", "not-loaded") and not has_devices:
        return Check.of("driver", "no NVIDIA GPU on this machine")
    findings = [problem for gpu in driver.gpus for problem in _gpu_problems(gpu)]
    if driver.state in _DRIVER_PROBLEMS:
        code, summary = _DRIVER_PROBLEMS[driver.state]
        findings.append(finding(code, "error", summary, "sudo dmesg | grep NVRM"))
    measures = [
        Measure("gpu_uncorrectable_ecc_errors", gpu.uncorrectable_errors, {"gpu": str(gpu.index)})
        for gpu in driver.gpus
        if gpu.uncorrectable_errors is not None
    ]
    gaps = [NO_NVML] if driver.state == "absent" else driver.gaps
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


def _gpu_problems(gpu: Gpu) -> Iterator[Finding]:
    errors = gpu.uncorrectable_errors
    problems = (
        _GPU_FAULTS.get(gpu.fault or ""),
        errors and f"has had {count(errors, 'uncorrectable ECC error')}",
        gpu.recovery and f"awaits recovery: {gpu.recovery}",
    )
    for problem in filter(None, problems):
        yield finding("gpu-hardware", "error", f"GPU {gpu.index} {problem}", f"nvidia-smi -q -i {gpu.index}")
