"""CUDA toolkits: what is installed, who would build with which, and what it has to fit."""

import re
from typing import Literal

from msgspec import Struct

from gpudoctor.model.findings import Exit, Gap, Result
from gpudoctor.model.gpus import DriverState

Layout = Literal["installer", "conda", "wheel", "distribution", "hpc-sdk"]
Source = Literal[
    "CUDA_HOME", "CUDA_PATH", "CUDAToolkit_ROOT", "CUDACXX", "PATH",
    "conda", "wheel", "default", "system", "later on PATH", "loader",
]  # fmt: skip

# In the order in which we trust them.
VARIABLES: tuple[Source, ...] = ("CUDA_HOME", "CUDA_PATH", "CUDAToolkit_ROOT", "CUDACXX")


def version_key(version: str | None) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version or ""))


def cuda_release(number: int) -> str:
    """`12.4` for the 12040 of CUDART_VERSION and NVML."""
    return f"{number // 1000}.{number % 1000 // 10}"


class Toolkit(Struct, kw_only=True):
    """One installation. Each part is the path where it is, or None if it is missing."""

    root: str
    layout: Layout
    found_by: list[Source] = []
    version: str | None = None
    compiler: str | None = None  # The nvcc to run. In conda it is outside the root.
    headers: str | None = None
    link_libraries: str | None = None  # The directory where `-lcudart` succeeds.
    runtime: str | None = None  # libcudart.so.N
    cupti: str | None = None
    nvrtc: str | None = None
    architectures: list[str] = []  # What nvcc can compile for.
    complaint: str | None = None  # Why nvcc gave up before it came to its input.

    @property
    def usable(self) -> bool:
        return bool(self.compiler and self.headers)


class Candidate(Struct, kw_only=True):
    """A place where a toolkit may be, and what we found there."""

    source: Source
    path: str  # A directory; for CUDACXX and PATH, a compiler.
    seen: bool = True  # False when looking there failed or timed out.
    exists: bool = False
    root: str | None = None  # Of the toolkit that it leads to.

    # What a tool finds that takes the place literally, without asking nvcc for its root.
    has_nvcc: bool = False
    stranded: bool = False  # Its nvcc is a symlink, through which nvcc cannot compile.
    has_headers: bool = False  # If only through CPATH.
    links_cudart: bool = False  # If only through LIBRARY_PATH.


class Torch(Struct, kw_only=True):
    version: str
    cuda: str | None = None  # None for a CPU or ROCm build.
    architectures: list[str] = []


class Python(Struct, kw_only=True):
    path: str
    prefix: str | None = None
    wheel_directories: list[str] = []  # Each `site-packages/nvidia`.
    torch: Torch | None = None
    cupy: str | None = None  # Its version.


class CudaDriver(Struct, kw_only=True):
    state: DriverState = "ok"  # Of NVML.
    version: str | None = None
    cuda: str | None = None  # The newest CUDA that it supports.
    architectures: dict[str, str] = {}  # Each kind of GPU: {"NVIDIA H100": "sm_90"}.


class Libcuda(Struct, kw_only=True):
    """The file that the loader gives a program that asks for the driver's library."""

    path: str
    via: str
    version: str | None = None
    stub: bool = False
    forward_compatible: bool = False  # From a cuda-compat package.


class CudaSurvey(Struct, kw_only=True):
    leads: list[Candidate] = []  # In our order of preference.
    toolkits: list[Toolkit] = []
    tried: list[str] = []
    python: Python | None = None
    python_option: str | None = None  # The commands that we suggest must repeat it.
    driver: CudaDriver | None = None
    libcuda: Libcuda | None = None
    unversioned_libcuda: Libcuda | None = None  # What `dlopen("libcuda.so")` gets.
    gaps: list[Gap] = []
    complete: bool = True  # Every place where a toolkit may be has answered.

    @property
    def cuda_torch(self) -> Torch | None:
        torch = self.python.torch if self.python else None
        return torch if torch and torch.cuda else None

    def toolkit_at(self, root: str | None) -> Toolkit | None:
        return next((toolkit for toolkit in self.toolkits if toolkit.root == root), None)


class Pick(Struct, kw_only=True):
    """Where one build tool's own search ends."""

    tool: Literal["torch", "CMake", "CuPy"]
    path: str | None = None
    via: Source | None = None
    root: str | None = None  # Of the toolkit behind `path`.
    problem: str | None = None
    matters: bool = True  # False for a CuPy that is not installed.


class CudaReport(Result, kw_only=True):
    root: str | None
    reason: str | None
    candidates: list[Toolkit]
    picks: list[Pick]
    tried: list[str]
    python: Python | None
    driver: CudaDriver | None
    libcuda: Libcuda | None

    @property
    def chosen(self) -> Toolkit | None:
        return next((toolkit for toolkit in self.candidates if toolkit.root == self.root), None)

    @property
    def exit_status(self) -> Exit:
        if any(finding.severity == "error" for finding in self.findings):
            return Exit.PROBLEM
        return Exit.UNCLEAR if self.gaps else Exit.OK


class BuildEnvironment(Struct):
    variables: dict[str, str]
    first_on_path: str | None
