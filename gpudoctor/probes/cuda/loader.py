"""Which file would the dynamic loader pick? We never load it. Everything here can block."""

import os
import platform
import re
import shutil
from collections.abc import Iterator, Mapping
from fnmatch import fnmatch
from pathlib import Path

from gpudoctor.model.toolkit import Libcuda
from gpudoctor.probes.programs import run_program

# A stub is about 70 kB. The smallest real libcuda, WSL's relay to Windows, is over twice that.
_LARGEST_STUB = 128 * 1024


def find_libcuda(name: str, environment: Mapping[str, str], system: Path) -> Libcuda | None:
    for path, via in find_library(name, environment, system):
        real = path.resolve()
        version = re.fullmatch(r"libcuda\.so\.(\d{3,}[\d.]+)", real.name)
        return Libcuda(
            path=str(path),
            via=via,
            version=version[1] if version else None,
            stub=real.parent.name == "stubs" or (not version and real.stat().st_size < _LARGEST_STUB),
            forward_compatible=any(part in ("compat", "cuda-compat") for part in real.parts),
        )
    return None


def loaded_module_version(system: Path) -> str | None:
    """The version that libcuda must match. The kernel still tells it when NVML refuses to start."""
    found = re.search(r"\d+(\.\d+)+", (system / "proc/driver/nvidia/version").read_text())
    return found[0] if found else None


def find_library(pattern: str, environment: Mapping[str, str], system: Path) -> Iterator[tuple[Path, str]]:
    """Each match with the reason that the loader would look at it, in the loader's order."""
    for path, via in _search_order(pattern, environment, system):
        if path.is_file() and not _is_32_bit(path):
            yield path, via


def _search_order(pattern: str, environment: Mapping[str, str], system: Path) -> Iterator[tuple[Path, str]]:
    # A preloaded file answers to its soname, whatever version its own name ends in.
    stem = pattern.partition(".so")[0]
    for entry in re.split("[: ]", environment.get("LD_PRELOAD", "")):
        if os.path.isabs(entry) and Path(entry).name.startswith(f"{stem}.so"):
            yield Path(entry), "LD_PRELOAD"
    for entry in filter(None, environment.get("LD_LIBRARY_PATH", "").split(":")):
        yield from ((path, "LD_LIBRARY_PATH") for path in sorted(Path(entry).glob(pattern)))
    yield from ((path, "ld.so.cache") for name, path in _cached(system) if fnmatch(name, pattern))
    for name in (f"usr/lib/{platform.machine()}-linux-gnu", "usr/lib64", "usr/lib"):
        yield from ((path, "the system's libraries") for path in sorted((system / name).glob(pattern)))


def _cached(system: Path) -> list[tuple[str, Path]]:
    ldconfig = shutil.which("ldconfig", path="/sbin:/usr/sbin:/usr/bin")
    if not ldconfig:
        return []
    listing = run_program([ldconfig, "-p", "-C", str(system / "etc/ld.so.cache")], 2.0, {}).stdout
    entries = re.findall(r"^\t(\S+) \(.*\) => (.+)$", os.fsdecode(listing), re.MULTILINE)
    return [(name, Path(path)) for name, path in entries]


def _is_32_bit(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(5) == b"\x7fELF\x01"
