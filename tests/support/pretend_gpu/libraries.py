"""Stand-ins for each of NVIDIA's libraries that a torch wheel links to.

One library, libcuda.so.1, holds the code in native/ and an empty body for every other function that the
wheel imports. The rest are empty: they have the names and symbol versions that the loader asks for, and
link to that one.
"""

import hashlib
import re
import shutil
from pathlib import Path

from tests.support.pretend_gpu.cache import Unavailable, cached, run
from tests.support.pretend_gpu.wheels import site_packages

_SOURCES = Path(__file__).with_name("native")
_CORE = "libcuda.so.1"
_NVIDIA_LIBRARY = re.compile(r"lib(cu|nccl|nv)")
_NVIDIA_FUNCTION = re.compile(
    r"__cuda|cu(da)?[A-Z]|cu(blas|dnn|fft|pti|rand|solver|sparse)|nccl|nv(Jit|ml|rtc|shmem|tx)"
)
_NCCL_INVALID_USAGE = 5


def check_tools():
    for tool in ("gcc", "readelf", "nm"):
        if not shutil.which(tool):
            raise Unavailable(f"no {tool} to build the pretend GPU with")


def stand_ins(environment):
    """Return the folder of libraries for this environment's torch. A change to their source gets a new one."""
    sources = [Path(__file__), *sorted(_SOURCES.iterdir())]
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
    return cached(
        f"{environment.name}-libraries-{digest[:12]}",
        lambda folder: _build(site_packages(environment), folder),
    )


def _build(packages, folder):
    binaries = sorted((packages / "torch/lib").glob("*.so"))
    imports = _imported_functions(binaries)
    (folder / "empty.c").write_text("".join(map(_empty_body, imports)))
    # Without optimisation every function keeps its frame, for py-spy to show.
    _link(
        folder / _CORE,
        *_SOURCES.glob("*.c"),
        folder / "empty.c",
        f"-DCUDA_VERSION={_cuda_version(packages)}",
        f"-DNCCL_VERSION={_nccl_version(packages)}",
        *("-O0", "-pthread", "-ldl", "-Wl,-Bsymbolic"),
    )
    versions = sorted(set(imports.values()) - {""})
    (folder / "versions.map").write_text("".join(f"{version} {{}};\n" for version in versions))
    for name in _needed_libraries(binaries) - {_CORE}:
        script = f"-Wl,--version-script={folder / 'versions.map'}"
        _link(folder / name, script, "-Wl,--no-as-needed", folder / _CORE)


def _link(library, *arguments):
    run("gcc", "-shared", "-fPIC", "-o", library, f"-Wl,-soname,{library.name}", *arguments)


def _imported_functions(binaries):
    """Return the symbol version of each NVIDIA function that these import, or "" where it has none."""
    table = run("nm", "--dynamic", "--undefined-only", *binaries)
    imports = re.findall(r" [Uw] (\w+)@*(\S*)", table)
    return {name: version for name, version in imports if _NVIDIA_FUNCTION.match(name)}


def _needed_libraries(binaries):
    needed = re.findall(r"\(NEEDED\).*\[(.+)\]", run("readelf", "--dynamic", "--wide", *binaries))
    return set(filter(_NVIDIA_LIBRARY.match, needed))


def _empty_body(function):
    """Return a weak definition, which gives way to one in native/."""
    # A collective that succeeded without meeting its peers would hide a hang, so NCCL's refuse.
    status = _NCCL_INVALID_USAGE if function.startswith("nccl") else 0
    return f"__attribute__((weak)) long {function}(void) {{ return {status}; }}\n"


def _cuda_version(packages):
    text = (packages / "torch/version.py").read_text()
    major, minor = re.search(r"(?m)^cuda\b.*'(\d+)\.(\d+)", text).groups()
    return int(major) * 1000 + int(minor) * 10


def _nccl_version(packages):
    text = next(packages.glob("torch-*.dist-info/METADATA")).read_text()
    major, minor, patch = re.search(r"nvidia-nccl-cu\d+\W+(\d+)\.(\d+)\.(\d+)", text).groups()
    return int(major) * 10000 + int(minor) * 100 + int(patch)
