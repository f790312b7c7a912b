"""Each way of installing CUDA leads to its root and its parts."""

import platform

import msgspec
import pytest

from gpudoctor.model.toolkit import CudaReport
from tests.support.toolkits import (
    TARGET,
    conda,
    findings,
    installer,
    link,
    nvcc,
    picked,
    runtime,
    script,
    wrapper,
    write,
)


def test_an_installer_tree_is_listed_once_with_every_way_to_it(machine):
    root = installer(machine.root / "usr/local/cuda-12.4", "12.4")
    default = link(machine.root / "usr/local/cuda", root)
    machine.first_on_path(default / "bin")
    machine.set(CUDA_HOME=f"{default}/", CUDA_PATH=root / TARGET, CUDACXX="nvcc -O2")
    report = machine.report()
    [toolkit] = report.candidates
    assert (report.root, toolkit.version, toolkit.layout) == (str(root), "12.4", "installer")
    assert toolkit.found_by == ["CUDA_HOME", "CUDA_PATH", "CUDACXX", "PATH", "default", "system"]
    assert toolkit.link_libraries == f"{root}/lib64"
    assert toolkit.cupti == f"{root}/extras/CUPTI/lib64/libcupti.so"
    assert (report.findings, report.gaps, report.exit_status) == ([], [], 0)
    assert msgspec.json.decode(msgspec.json.encode(report), type=CudaReport) == report


def test_a_wrapper_script_is_seen_through_but_misleads_torch(machine):
    root = installer(machine.root / "apps/cuda", "13.0")
    wrapper(machine.root / "bin/nvcc", root / "bin/nvcc")
    report = machine.report()
    assert (report.root, report.chosen.compiler) == (str(root), f"{root}/bin/nvcc")
    assert picked(report)["torch"].path == str(machine.root)
    assert "cuda_runtime.h" in picked(report)["torch"].problem
    assert (picked(report)["CMake"].path, picked(report)["CMake"].problem) == (str(root), None)
    assert findings(report) == [("cuda-pick-broken", "warning")]


def test_a_symlink_to_nvcc_leads_to_the_toolkit_but_cannot_compile(machine):
    root = installer(machine.root / "apps/cuda", "13.0")
    link(machine.root / "bin/nvcc", root / "bin/nvcc")
    report = machine.report()
    assert report.chosen.compiler == f"{root}/bin/nvcc"
    assert "symlink" in picked(report)["CMake"].problem


@pytest.mark.parametrize(
    ("variable", "below"), [("PATH", "bin"), ("CONDA_PREFIX", ""), ("CUDA_HOME", ""), ("CUDA_HOME", TARGET)]
)
def test_conda_keeps_its_root_in_targets_and_its_compiler_outside(machine, variable, below):
    prefix = machine.root / "env"
    root = conda(prefix, "12.9")
    machine.set(**{variable: prefix / below})
    report = machine.report()
    assert (report.root, report.chosen.layout) == (str(root), "conda")
    assert report.chosen.compiler == f"{prefix}/bin/nvcc"
    assert picked(report)["torch"].problem


def test_the_conda_environment_of_the_python_counts_without_activation(machine):
    machine.python()
    root = conda(machine.root / "venv", "12.9")
    machine.set(PATH="")
    assert machine.report(python=f"{machine.root}/venv/bin/python").root == str(root)


def test_cuda_13_wheels_share_a_root_without_link_libraries(machine):
    root = machine.python() / "nvidia/cu13"
    nvcc(root / "bin", "13.0")
    runtime(root, "13.0", linkable=False)
    report = machine.report()
    [toolkit] = report.candidates
    assert (report.root, toolkit.layout, toolkit.link_libraries) == (str(root), "wheel", None)


def test_cuda_12_wheels_are_listed_but_have_no_compiler(machine):
    wheels = machine.python() / "nvidia"
    runtime(wheels / "cuda_runtime", "12.8", linkable=False)
    write(wheels / "cuda_cupti/lib/libcupti.so.12")
    script(wheels / "cuda_nvcc/bin/ptxas", "")
    report = machine.report()
    [toolkit] = report.candidates
    assert (toolkit.root, toolkit.version, toolkit.compiler) == (str(wheels), "12.8", None)
    assert toolkit.headers and toolkit.cupti
    assert (report.root, findings(report)) == (None, [("cuda-root-missing", "error")])


def test_debian_spreads_its_toolkit_over_usr(machine):
    usr = machine.root / "usr"
    wrapper(usr / "bin/nvcc", nvcc(usr / "lib/nvidia-cuda-toolkit/bin", "11.8", top=None))
    runtime(usr, "11.8", lib=f"lib/{platform.machine()}-linux-gnu")
    machine.first_on_path(usr / "bin")
    report = machine.report()
    assert (report.root, report.chosen.layout, report.findings) == (str(usr), "distribution", [])


def test_the_hpc_sdk_is_found_with_and_without_its_front_end(machine):
    release = machine.root / f"opt/nvidia/hpc_sdk/Linux_{platform.machine()}/25.3"
    old, new = installer(release / "cuda/11.8", "11.8"), installer(release / "cuda/12.8", "12.8")
    assert (machine.report().root, machine.report().chosen.layout) == (str(new), "hpc-sdk")
    machine.first_on_path(wrapper(release / "compilers/bin/nvcc", old / "bin/nvcc").parent)
    assert machine.report().root == str(old)


@pytest.mark.parametrize("target", ["sbsa-linux", "aarch64-linux"])
def test_arm_takes_its_own_target(machine, monkeypatch, target):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    root = machine.root / "opt/cuda"
    nvcc(root / "bin", "12.6")
    for name in ("x86_64-linux", target):
        runtime(root / "targets" / name, "12.6")
    assert machine.report().chosen.headers == f"{root}/targets/{target}/include"


@pytest.mark.parametrize(
    ("name", "text", "version"),
    [
        ("version.json", '{"cuda" : {"name" : "CUDA SDK", "version" : "12.6.3"}}', "12.6"),
        ("version.txt", "CUDA Version 10.2.89\r\n", "10.2"),
        ("version.json", "{cut off", "12"),
    ],
)
def test_a_runtime_image_has_a_version_but_is_no_toolkit(machine, name, text, version):
    root = machine.root / "usr/local/cuda"
    write(root / "lib64/libcudart.so.12")
    write(root / name, text)
    report = machine.report()
    assert (report.root, report.candidates[0].version) == (None, version)
