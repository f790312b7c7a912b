"""Prove the answer by building with it, in real shells."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.support.cli import GPUDOCTOR, gpudoctor_json
from tests.support.toolkits import wrapper, write

KERNEL = "__global__ void one(int *x) { *x = 1; }\nvoid launch(int *x) { one<<<1, 1>>>(x); }\n"
MAIN = r"""
#include <cuda_runtime.h>
#include <cstdio>
int main() { printf("built with %d\n", CUDART_VERSION); }
"""
CMAKE = """
cmake_minimum_required(VERSION 3.18)
set(CMAKE_CUDA_ARCHITECTURES 80)
project(proof CXX CUDA)
find_package(CUDAToolkit REQUIRED)
add_executable(proof kernel.cu main.cpp)
set_target_properties(proof PROPERTIES CUDA_RUNTIME_LIBRARY Shared)
target_link_libraries(proof CUDA::cudart)
"""
# A CPU build of torch links no extension for CUDA, so this takes the builder's paths and runs its steps.
TORCH = """
import subprocess
from torch.utils import cpp_extension as builder

builder.CUDA_HOME = builder._find_cuda_home()
includes = [f"-I{path}" for path in builder.include_paths("cuda")]
libraries = [f"-L{path}" for path in builder.library_paths("cuda")]
subprocess.run([builder._join_cuda_home("bin", "nvcc"), *includes, "-c", "kernel.cu"], check=True)
subprocess.run(["c++", *includes, "main.cpp", "kernel.o", *libraries, "-lcudart", "-o", "proof"], check=True)
"""
BUILDS = {
    "nvcc": "nvcc kernel.cu main.cpp -o proof && ./proof",
    "cmake": "cmake -S . -B build && cmake --build build && ldd build/proof && build/proof",
    # A real extension finds libcudart already loaded by torch.
    "torch": f"{shlex.quote(sys.executable)} build.py && env LD_PRELOAD=$RUNTIME ./proof",
}


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")


def prove(directory, shell, build, env):
    """Build and run a program after --export, and return the toolkit that it was built with."""
    need(shell, "c++", *(["cmake", "make"] if build == "cmake" else []))
    for name, text in {
        "kernel.cu": KERNEL,
        "main.cpp": MAIN,
        "CMakeLists.txt": CMAKE,
        "build.py": TORCH,
    }.items():
        write(directory / name, text)
    report = gpudoctor_json("cuda-root", env=env)
    [toolkit] = [each for each in report["candidates"] if each["root"] == report["root"]]
    export = f"{shlex.quote(GPUDOCTOR)} cuda-root --export"
    select = f"{export} | source" if shell == "fish" else f'eval "$({export})"'
    done = subprocess.run(
        [shell, "-c", f"{select} && {BUILDS[build]}"],
        cwd=directory,
        env={**os.environ, **env, "RUNTIME": toolkit["runtime"]},
        capture_output=True,
        text=True,
    )
    major, minor = map(int, toolkit["version"].split("."))
    assert done.stdout.endswith(f"built with {major * 1000 + minor * 10}\n"), done.stdout + done.stderr
    for loaded in re.findall(r"libcudart\S* => (\S+)", done.stdout):
        assert os.path.samefile(loaded, toolkit["runtime"])
    return toolkit


@pytest.mark.parametrize(("shell", "build"), [("fish", "nvcc"), ("zsh", "cmake"), ("bash", "torch")])
def test_the_installed_nvcc_behind_a_wrapper(tmp_path, shell, build):
    need("nvcc")
    wrapper(tmp_path / "wrappers/bin/nvcc", shutil.which("nvcc"))
    env = {"PATH": f"{tmp_path}/wrappers/bin:{os.environ['PATH']}"}
    assert "PATH" in prove(tmp_path, shell, build, env)["found_by"]


def test_a_wrapper_is_seen_through_with_no_gcc_on_path(machine):
    need("nvcc", "/usr/bin/gcc")
    wrapper(machine.root / "bin/nvcc", shutil.which("nvcc"))
    report = machine.report()
    assert report.chosen.headers and report.findings[0].code == "nvcc-broken"


@pytest.fixture(scope="module", params=["conda", "wheel"])
def installed(request, tmp_path_factory):
    prefix = tmp_path_factory.mktemp(request.param) / "env"
    if request.param == "conda":
        need("micromamba")
        channel = ["--override-channels", "-c", "conda-forge"]
        subprocess.run(["micromamba", "create", "-qy", "-p", prefix, *channel, "cuda-nvcc=12.9"], check=True)
        env = {"PATH": f"{prefix}/bin:{os.environ['PATH']}"}
    else:
        pytest.importorskip("ensurepip")
        subprocess.run([sys.executable, "-m", "venv", prefix], check=True)
        subprocess.run(
            [prefix / "bin/pip", "install", "-q", "cuda-toolkit[nvcc,cudart,cccl]==13.1.*"], check=True
        )
        env = {"CUDA_HOME": str(next(prefix.glob("lib/*/site-packages/nvidia/cu13")))}
    yield request.param, env
    shutil.rmtree(prefix)


@pytest.mark.compat
@pytest.mark.parametrize(("shell", "build"), [("zsh", "nvcc"), ("bash", "cmake"), ("fish", "torch")])
def test_a_freshly_installed_toolkit(tmp_path, installed, shell, build):
    layout, env = installed
    assert prove(tmp_path, shell, build, env)["layout"] == layout
