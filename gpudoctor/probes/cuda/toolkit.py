"""Find the toolkit behind a directory or a compiler. Everything here can block: call it in a child."""

import contextlib
import os
import platform
import re
import shlex
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from gpudoctor.model.toolkit import Candidate, Layout, Source, Toolkit, cuda_release
from gpudoctor.probes.cuda.nvcc import Nvcc, ask_nvcc
from gpudoctor.readers.text.decoding import decode

_ARM_TARGETS = ("sbsa-linux", "aarch64-linux")  # Servers, then Jetson.
_HEADER = "cuda_runtime.h"
_VERSION_FILES = {
    "version.json": r'"cuda"\s*:\s*\{[^}]*"version"\s*:\s*"(\d+\.\d+)',
    "version.txt": r"CUDA Version (\d+\.\d+)",
}


def follow(source: Source, path: str, environment: Mapping[str, str]) -> tuple[Candidate, Toolkit | None]:
    if source in ("CUDACXX", "PATH", "later on PATH"):
        place = program = _program(path, environment)
        home = program.parent.parent
    else:
        place = home = Path(path)
        program = home / "bin/nvcc"
    nvcc = ask_nvcc(program, environment)
    toolkit = _toolkit(home.resolve(), nvcc, environment) if place.exists() else None
    includes = [home / "include", *_listed(environment, "CUDA_INC_PATH", "CPATH", "CPLUS_INCLUDE_PATH")]
    libraries = [*(home / name for name in _library_names()), *_listed(environment, "LIBRARY_PATH")]
    lead = Candidate(
        source=source,
        path=str(place),
        exists=place.exists(),
        has_nvcc=bool(nvcc),
        stranded=bool(nvcc and nvcc.stranded),
        has_headers=bool(_find(includes, _HEADER)),
        links_cudart=bool(_find(libraries, "libcudart.so")),
        root=toolkit.root if toolkit else None,
    )
    return lead, toolkit


def _program(command: str, environment: Mapping[str, str]) -> Path:
    """CUDACXX may be a bare name, and may carry flags."""
    if not os.path.exists(command):
        with contextlib.suppress(ValueError, IndexError):
            command = shlex.split(command)[0]
    return Path(shutil.which(command, path=environment.get("PATH", "")) or command)


def _toolkit(home: Path, nvcc: Nvcc | None, environment: Mapping[str, str]) -> Toolkit | None:
    if home.parent.name == "targets":
        home = home.parent.parent
        nvcc = nvcc or ask_nvcc(home / "bin/nvcc", environment)
    root = _root(home, nvcc)
    libraries = [base / name for base in _bases(root) for name in _library_names()]
    header = _find([base / "include" for base in _bases(root)], _HEADER)
    runtime = _find(libraries, "libcudart.so.*")
    nvrtc = _find(libraries, "libnvrtc.so.*")
    if not (nvcc or header or runtime or nvrtc):
        return None
    linkable = _find(libraries, "libcudart.so")
    cupti = _find(libraries, "libcupti.so*")
    return Toolkit(
        root=str(root),
        layout=_layout(root),
        version=(nvcc and nvcc.version) or _version(root, header, runtime),
        compiler=str(nvcc.path) if nvcc else None,
        headers=str(header.parent) if header else None,
        link_libraries=str(linkable.parent) if linkable else None,
        runtime=str(runtime) if runtime else None,
        cupti=str(cupti) if cupti else None,
        nvrtc=str(nvrtc) if nvrtc else None,
        architectures=nvcc.architectures if nvcc else [],
        complaint=nvcc.complaint if nvcc else None,
    )


def _root(home: Path, nvcc: Nvcc | None) -> Path:
    top = nvcc.top if nvcc else None
    for root in filter(None, [top, home]):
        if (root / "include" / _HEADER).exists():
            return root
        for target in _targets(root):
            if (target / "include" / _HEADER).exists() or (target / "lib").exists():
                # An installer keeps its root above `targets`; conda does not.
                return root if root == top or (root / "lib64").exists() else target
    return top or home


def _targets(root: Path) -> list[Path]:
    """This machine's own; a cross toolkit has others beside it."""
    machine = platform.machine()
    names = _ARM_TARGETS if machine == "aarch64" else (f"{machine}-linux",)
    return [root / "targets" / name for name in names]


def _bases(root: Path) -> list[Path]:
    """Directories that may have `include` and `lib` below them."""
    if _layout(root) == "wheel" and root.name == "nvidia":
        return sorted(root.glob("cuda_*"))  # CUDA 12 has a tree for each package.
    return [root, *_targets(root), root / "extras/CUPTI"]


def _library_names() -> tuple[str, ...]:
    return "lib64", "lib", f"lib/{platform.machine()}-linux-gnu"


def _layout(root: Path) -> Layout:
    if "nvidia" in (root.name, root.parent.name) and {"site-packages", "dist-packages"} & set(root.parts):
        return "wheel"
    if root.parent.name == "targets" or (root / "conda-meta").is_dir():
        return "conda"
    if "hpc_sdk" in root.parts:
        return "hpc-sdk"
    return "distribution" if root.name == "usr" else "installer"


def _find(directories: Iterable[Path], pattern: str) -> Path | None:
    found = (path for directory in directories for path in sorted(directory.glob(pattern)))
    return next((path for path in found if path.exists()), None)


def _version(root: Path, header: Path | None, runtime: Path | None) -> str | None:
    """For a toolkit without a compiler to ask."""
    for name, pattern in _VERSION_FILES.items():
        if found := _search(root / name, pattern):
            return found
    if header and (number := _search(header.with_name("cuda_runtime_api.h"), r"CUDART_VERSION\s+(\d+)")):
        return cuda_release(int(number))
    soname = re.search(r"\.so\.(\d+(\.\d+)?)", runtime.resolve().name) if runtime else None
    return soname[1] if soname else None


def _search(path: Path, pattern: str) -> str | None:
    found = re.search(pattern, decode(path.read_bytes())) if path.is_file() else None
    return found[1] if found else None


def _listed(environment: Mapping[str, str], *variables: str) -> list[Path]:
    return [Path(entry) for name in variables for entry in environment.get(name, "").split(":") if entry]
