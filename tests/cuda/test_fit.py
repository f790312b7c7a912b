"""The toolkit and torch against each other, the driver and the GPUs."""

import pytest

from gpudoctor.diagnose.cuda.fit import runs_on
from gpudoctor.model.findings import Gap
from gpudoctor.model.gpus import Driver, Gpu
from tests.support.toolkits import findings, installer, link, write


def set_up(machine, toolkit="12.4", driver="550.54.15", supports=12040, capability=(9, 0)):
    machine.first_on_path(installer(machine.root / "cuda", toolkit) / "bin")
    gpus = [Gpu(index=index, name="NVIDIA X", capability=capability) for index in range(8)]
    machine.driver = Driver(state="ok", version=driver, cuda_version=supports, gpus=gpus)


def libcuda(machine, directory, name):
    real = write(machine.root / directory / name)
    return link(real.with_name("libcuda.so.1"), real).parent


@pytest.mark.parametrize(
    ("toolkit", "torch", "expected"),
    [
        ("12.4", "12.4", []),
        ("12.4", None, []),
        ("12.4", "12.1", [("cuda-torch-mismatch", "info")]),
        ("12.4", "11.8", [("cuda-torch-mismatch", "error")]),
        ("12.8", None, [("driver-mismatch", "info")]),
        ("13.0", None, [("driver-mismatch", "error")]),
        ("12.4", "13.0", [("cuda-torch-mismatch", "error"), ("driver-mismatch", "error")]),
    ],
)
def test_only_a_major_gap_is_an_error(machine, toolkit, torch, expected):
    set_up(machine, toolkit)
    machine.torch(torch)
    assert findings(machine.report()) == expected


def test_torch_without_code_for_the_gpus_is_one_error(machine):
    set_up(machine, capability=(12, 0))
    machine.torch("12.4", "sm_80 sm_90")
    [finding] = machine.report().findings
    assert (finding.code, finding.summary) == (
        "arch-mismatch",
        "torch 2.9.0 has no code for NVIDIA X (sm_120)",
    )


def test_a_toolkit_that_dropped_an_old_gpu_is_a_warning(machine):
    set_up(machine, capability=(7, 0))
    assert findings(machine.report()) == [("arch-mismatch", "warning")]


@pytest.mark.parametrize(
    ("code", "gpu", "runs"),
    [
        ("sm_80", "sm_89", True), ("sm_86", "sm_80", False), ("sm_80", "sm_90", False),
        ("sm_80", "sm_87", False), ("sm_90a", "sm_90", True), ("sm_100a", "sm_103", False),
        ("sm_100f", "sm_103", True), ("compute_90", "sm_120", True), ("compute_90", "sm_80", False),
        ("compute_90a", "sm_100", False), ("compute_100f", "sm_120", False), ("gfx90a", "sm_90", False),
    ],
)  # fmt: skip
def test_which_code_runs_on_which_gpu(code, gpu, runs):
    assert runs_on(code, gpu) is runs


@pytest.mark.parametrize(
    ("directory", "name", "shadows"),
    [
        ("cuda/lib64/stubs", "libcuda.so", True),
        ("copied", "libcuda.so", True),
        ("old", "libcuda.so.535.104.05", True),
        ("cuda/compat", "libcuda.so.535.104.05", True),
        ("cuda/compat", "libcuda.so.580.65.06", False),
        ("driver", "libcuda.so.550.54.15", False),
    ],
)
def test_a_stub_or_stale_libcuda_ahead_of_the_drivers(machine, directory, name, shadows):
    set_up(machine)
    libcuda(machine, "usr/lib64", "libcuda.so.550.54.15")
    machine.set(LD_LIBRARY_PATH=libcuda(machine, directory, name))
    assert findings(machine.report()) == ([("libcuda-shadowed", "error")] if shadows else [])


def test_a_stub_behind_the_drivers_library_matters_only_when_preloaded(machine):
    set_up(machine)
    real, stubs = libcuda(machine, "driver", "libcuda.so.550.54.15"), libcuda(machine, "stubs", "libcuda.so")
    link(real / "libcuda.so", "libcuda.so.1")
    machine.set(LD_LIBRARY_PATH=f"{real}:{stubs}")
    assert machine.report().findings == []
    machine.set(LD_PRELOAD=stubs / "libcuda.so")
    assert "LD_PRELOAD" in machine.report().findings[0].evidence[0]


def test_forward_compatibility_lets_an_old_driver_run_a_new_major(machine):
    set_up(machine, toolkit="13.0")
    machine.set(LD_LIBRARY_PATH=libcuda(machine, "cuda/compat", "libcuda.so.580.65.06"))
    assert machine.report().findings == []


def test_the_kernel_names_the_driver_when_nvml_cannot(machine):
    set_up(machine, toolkit="13.0")
    machine.driver = Driver(state="no-answer", gaps=[Gap("GPU memory", "NVML failed", "see dmesg")])
    write(
        machine.root / "proc/driver/nvidia/version",
        "NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.54.15",
    )
    report = machine.report()
    assert "driver 550.54.15 cannot run" in report.findings[0].summary
    assert [gap.why for gap in report.gaps] == ["NVML failed"]


def test_a_driver_upgraded_while_loaded_is_an_error(machine):
    set_up(machine)
    machine.driver = Driver(state="mismatch")
    assert findings(machine.report()) == [("driver-mismatch", "error")]


def test_a_stubs_directory_as_installed_is_a_warning(machine):
    set_up(machine)
    libcuda(machine, "usr/lib64", "libcuda.so.550.54.15")
    machine.set(LD_LIBRARY_PATH=write(machine.root / "cuda/lib64/stubs/libcuda.so").parent)
    assert findings(machine.report()) == [("libcuda-shadowed", "warning")]
