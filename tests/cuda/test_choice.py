"""Which toolkit we choose, and which each build tool would."""

import pytest

from tests.support.toolkits import findings, installer, link, picked, runtime, script, wrapper, write


@pytest.fixture
def cuda(machine):
    return lambda version: installer(machine.root / f"usr/local/cuda-{version}", version)


def test_a_variable_beats_path_which_beats_the_default_which_beats_the_newest(machine, cuda):
    roots = {version: cuda(version) for version in ("11.8", "12.1", "12.9", "12.10")}
    assert machine.report().root == str(roots["12.10"])
    link(machine.root / "usr/local/cuda", roots["12.9"])
    assert machine.report().root == str(roots["12.9"])
    machine.first_on_path(roots["12.1"] / "bin")
    assert machine.report().root == str(roots["12.1"])
    machine.set(CUDAToolkit_ROOT=roots["11.8"])
    report = machine.report()
    assert (report.root, report.reason) == (str(roots["11.8"]), "CUDAToolkit_ROOT leads to it")


def test_among_the_rest_torchs_major_version_wins(machine, cuda):
    fitting, _ = cuda("12.4"), cuda("13.0")
    machine.torch("12.8")
    assert machine.report().root == machine.report(toolkits_only=True).root == str(fitting)


def test_cmake_ignores_cuda_home(machine, cuda):
    old, new = cuda("11.8"), cuda("12.4")
    machine.set(CUDA_HOME=old)
    machine.first_on_path(new / "bin")
    report = machine.report()
    assert (picked(report)["torch"].root, picked(report)["CMake"].root) == (str(old), str(new))
    assert findings(report) == [("cuda-picks-differ", "warning")]


@pytest.mark.parametrize(("release", "via"), [("14.0.1", "wheel"), ("13.6.0", "CUDA_PATH")])
def test_cupy_14_prefers_wheels_to_variables(machine, cuda, release, via):
    site = machine.python()
    write(site / "cupy/_version.py", f"__version__ = {release!r}")
    write(site / "nvidia/cu13/lib/libnvrtc.so.13")
    machine.set(CUDA_PATH=cuda("12.4"))
    report = machine.report()
    assert picked(report)["CuPy"].via == via
    assert findings(report) == ([("cuda-picks-differ", "warning")] if via == "wheel" else [])


@pytest.mark.parametrize("variable", ["CUDA_HOME", "CUDA_PATH", "CUDAToolkit_ROOT", "CUDACXX"])
@pytest.mark.parametrize("name", ["gone", "empty", "file", "loop", "it's"])
def test_a_variable_that_points_nowhere_is_one_finding(machine, cuda, variable, name):
    root = cuda("12.4")
    machine.first_on_path(root / "bin")
    (machine.root / "empty").mkdir()
    write(machine.root / "file")
    link(machine.root / "loop", "loop")
    machine.set(**{variable: machine.root / name})
    report = machine.report()
    assert (report.root, findings(report)) == (str(root), [("cuda-variable-invalid", "error")])
    assert variable in report.findings[0].summary


def test_an_empty_variable_and_clang_are_no_faults(machine, cuda):
    machine.first_on_path(cuda("12.4") / "bin")
    machine.set(CUDA_HOME="", CUDACXX="/usr/bin/clang++")
    assert machine.report().findings == []


def test_a_wrapper_that_outlived_its_toolkit_is_no_compiler(machine, cuda):
    root = cuda("12.4")
    wrapper(machine.root / "bin/nvcc", machine.root / "removed/nvcc")
    report = machine.report()
    assert report.root == str(root)
    assert "a working bin/nvcc" in picked(report)["torch"].problem


def test_an_nvcc_without_a_host_compiler_is_reported(machine):
    runtime(machine.root, "13.0")
    answer = 'test "$1" = --version || { echo "nvcc fatal   : Failed to preprocess host compiler"; exit 1; }'
    script(machine.root / "bin/nvcc", f"#!/bin/sh\n{answer}\n")
    assert findings(machine.report()) == [("nvcc-broken", "error")]


@pytest.mark.parametrize(("built_for", "installers"), [("12.8", ["conda"]), ("13.0", ["conda", "pip"])])
def test_with_no_toolkit_it_says_what_it_tried_and_how_to_get_torchs(machine, built_for, installers):
    machine.torch(built_for)
    report = machine.report()
    [finding] = report.findings
    assert (report.root, finding.code, report.exit_status) == (None, "cuda-root-missing", 1)
    assert "CUDA_HOME" in finding.evidence[0] and "usr/local/cuda*" in finding.evidence[0]
    assert [command.split()[0] for command in finding.commands] == installers
    assert all(built_for in command for command in finding.commands)


def test_an_nvcc_on_path_that_every_variable_overrules_is_still_flagged(machine, cuda):
    machine.set(CUDA_HOME=(root := cuda("12.4")), CUDAToolkit_ROOT=root)
    machine.first_on_path(cuda("11.8") / "bin")
    machine.python()
    [finding] = machine.report(python="python3").findings
    assert "11.8" in finding.evidence[-1]
    assert finding.commands == ['eval "$(gpudoctor cuda-root --export --python python3)"']


def test_cmake_finds_an_nvcc_in_its_own_prefixes_before_cuda_path(machine, cuda):
    old, new = cuda("11.8"), cuda("12.4")
    machine.set(CUDA_PATH=old)
    assert picked(machine.report())["CMake"].root == str(old)
    wrapper(machine.root / "usr/local/bin/nvcc", new / "bin/nvcc")
    assert picked(machine.report())["CMake"].root == str(new)
