"""Ask NVML about the GPUs. No NVML call takes a timeout and a sick GPU blocks any, so all run in a child."""

import ctypes
import mmap

from gpudoctor.model.findings import Gap
from gpudoctor.model.gpus import Driver, DriverState, Gpu
from gpudoctor.probes.deadline import NoAnswer, map_in_children

SECONDS = 4.0

_MOST_GPUS = 64
_PROBLEMS = {
    "not-loaded": "the driver is not loaded",
    "mismatch": "its version is not that of the loaded kernel module",
}
_FIXES = {
    "not-loaded": "load the driver with `sudo modprobe nvidia`",
    "mismatch": "reload the nvidia kernel modules, or reboot",
    "no-answer": "look for Xid lines in `sudo dmesg`",
    "failed": "see whether `nvidia-smi` works here",
}


def read_driver(seconds: float = SECONDS) -> Driver:
    """The driver, and each GPU with its memory, processes and health. Never raises."""
    return _ask(seconds, in_full=True)


def read_load(seconds: float = SECONDS) -> Driver:
    """The same, more cheaply: each GPU has only its numbers, UUID, utilisation and memory in use."""
    return _ask(seconds, in_full=False)


def _ask(seconds: float, in_full: bool) -> Driver:
    """Ask about the driver and then each GPU in turn, so that one which hangs costs only its own answer."""
    starting = mmap.mmap(-1, 1)  # Shared, so that no second child walks into an nvmlInit that hangs.

    def answer(index: int | None) -> Driver | Gpu | None:
        if starting[0]:
            return None
        starting[0] = 1
        if not _installed():
            return Driver(state="absent")
        from gpudoctor.probes import nvml_calls

        driver = nvml_calls.start()
        starting[0] = 0
        if index is None:
            return driver
        return nvml_calls.read_gpu(index, in_full) if index < len(driver.gpus) else None

    driver, *answers = map_in_children(answer, [None, *range(_MOST_GPUS)], seconds, total_seconds=2 * seconds)
    if not isinstance(driver, Driver):
        return _unavailable("no-answer" if isinstance(driver, NoAnswer) else "failed", str(driver))
    if driver.state in _PROBLEMS:
        return _unavailable(driver.state, _PROBLEMS[driver.state])
    driver.gpus = [
        gpu
        if isinstance(gpu, Gpu)
        else Gpu(index=blank.index, fault="no-answer" if isinstance(gpu, NoAnswer) else "unreadable")
        for blank, gpu in zip(driver.gpus, answers, strict=False)
    ]
    driver.gaps = [
        Gap(f"GPU {gpu.index}", f"NVML could not read it ({gpu.fault})", _FIXES["no-answer"])
        for gpu in driver.gpus
        if gpu.fault
    ]
    return driver


def _installed() -> bool:
    """Found out here, because importing pynvml takes longer than all the rest."""
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    return True


def _unavailable(state: DriverState, why: str) -> Driver:
    return Driver(state=state, gaps=[Gap("GPU memory and health", f"NVML failed ({why})", _FIXES[state])])
