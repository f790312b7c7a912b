"""Constructed CUDA installations, whose nvcc answers questions as the real one does."""

import os
import platform
import shlex
import venv

from gpudoctor.collect.node.toolkit import survey_cuda
from gpudoctor.diagnose.cuda.choose import judge_cuda
from gpudoctor.model.gpus import Driver

TARGET = "targets/" + {"aarch64": "sbsa"}.get(platform.machine(), platform.machine()) + "-linux"

_NVCC = """#!/bin/sh
here=${{0%/*}}
case $1 in
--version) echo "Cuda compilation tools, release {version}, V{version}.88"; exit ;;
--list-gpu-arch) echo compute_75; echo compute_90; exit ;;
esac
printf '#$ _HERE_=%s\\n' "$here" >&2
[ -f "$here/nvcc.profile" ] && printf '#$ TOP=%s\\n' "$here/{top}" >&2
echo "nvcc fatal   : Don't know what to do with '$2'" >&2
exit 1
"""


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)
    return path


def script(path, text):
    write(path, text).chmod(0o755)
    return path


def wrapper(path, program):
    return script(path, f'#!/bin/sh\nexec {shlex.quote(str(program))} "$@"\n')


def nvcc(directory, version, top=".."):
    if top:
        write(directory / "nvcc.profile")
    return script(directory / "nvcc", _NVCC.format(version=version, top=top))


def runtime(base, version, lib="lib", linkable=True):
    major, minor = map(int, version.split("."))
    write(base / "include/cuda_runtime.h")
    write(base / "include/cuda_runtime_api.h", f"#define CUDART_VERSION  {major * 1000 + minor * 10}\n")
    write(base / lib / f"libcudart.so.{major}")
    if linkable:
        link(base / lib / "libcudart.so", f"libcudart.so.{major}")


def installer(root, version, target=TARGET):
    nvcc(root / "bin", version)
    runtime(root / target, version)
    link(root / "include", f"{target}/include")
    link(root / "lib64", f"{target}/lib")
    write(root / "extras/CUPTI/lib64/libcupti.so")
    write(root / "lib64/libnvrtc.so.12")
    return root


def conda(prefix, version):
    root = prefix / TARGET
    write(prefix / "conda-meta/history")
    link(root / "bin/nvcc", nvcc(prefix / "bin", version, top=f"../{TARGET}"))
    runtime(root, version)
    link(prefix / "lib/libcudart.so", root / "lib/libcudart.so")
    return root


class Machine:
    """A root directory and an environment that have no CUDA but what a test puts there."""

    def __init__(self, root):
        self.root = root
        self.environment = {"PATH": str(root / "bin")}
        self.driver = Driver(state="absent")

    def set(self, **variables):
        self.environment.update({name: str(value) for name, value in variables.items()})

    def first_on_path(self, directory):
        self.set(PATH=f"{directory}{os.pathsep}{self.environment['PATH']}")

    def python(self):
        """Put a real, empty virtual environment on PATH, and return its site-packages."""
        venv.create(self.root / "venv", symlinks=True)
        self.first_on_path(self.root / "venv/bin")
        return next(self.root.glob("venv/lib/python*/site-packages"))

    def torch(self, cuda, architectures="sm_80 sm_90", on_import=""):
        site = self.python()
        write(site / "torch/version.py", f"__version__ = '2.9.0'\ncuda = {cuda!r}\n")
        write(site / "torch/_C.py", f"def _cuda_getArchFlags(): return {architectures!r}\n")
        write(
            site / "torch/__init__.py", f"{on_import}\nfrom . import _C\nfrom .version import __version__\n"
        )
        return site

    def report(self, **options):
        return judge_cuda(
            survey_cuda(environment=self.environment, system=self.root, driver=self.driver, **options)
        )


def findings(report):
    return [(finding.code, finding.severity) for finding in report.findings]


def picked(report):
    return {pick.tool: pick for pick in report.picks}
