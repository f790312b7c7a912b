"""Build one executable that holds gpudoctor, a Python and py-spy.

A program runs on no older glibc than its parts were built for. So the Python comes from conda-forge, which
builds for old systems, the wheels are chosen by their glibc, and the result is checked.
"""

import argparse
import ast
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

OLDEST_GLIBC = 28  # 2.28: RHEL 8, Debian 10, Ubuntu 20.04.
PYTHON = "3.12"
PACKER = "pyinstaller>=6.10"
PROJECT = Path(__file__).parent.parent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the bundle goes")
    folder = parser.parse_args().folder.absolute()
    if not shutil.which("micromamba"):
        sys.exit("micromamba is not on PATH. Install it: it fetches the Python that goes into the bundle.")
    with tempfile.TemporaryDirectory(prefix="gpudoctor-bundle-") as scratch:
        work = Path(scratch)
        fetch_python(work / "python")
        install_packages(work)
        pack(work, folder)
        check_glibc(work / "build/bundle/PKG-00.toc", folder / "gpudoctor")
    print(f"{folder / 'gpudoctor'}: {(folder / 'gpudoctor').stat().st_size / 1e6:.0f} MB")


def fetch_python(prefix: Path) -> None:
    create = ["micromamba", "create", "--quiet", "--yes", "--override-channels", "--channel", "conda-forge"]
    environment = {**os.environ, "CONDA_OVERRIDE_GLIBC": f"2.{OLDEST_GLIBC}"}
    subprocess.run(
        [*create, "--prefix", prefix, f"python={PYTHON}", "pip", "libstdcxx"], env=environment, check=True
    )


def install_packages(work: Path) -> None:
    pip = [work / "python/bin/python", "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", work, PROJECT], check=True)
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(5, OLDEST_GLIBC + 1))]
    platforms = [f"--platform={tag}_{platform.machine()}" for tag in tags]
    options = ["--root-user-action=ignore", "--only-binary=:all:", "--target", work / "packages", *platforms]
    subprocess.run([*pip, "install", *options, PACKER, *work.glob("gpudoctor-*.whl")], check=True)


def pack(work: Path, folder: Path) -> None:
    environment = {
        **os.environ,
        "BUNDLE_PACKAGES": str(work / "packages"),
        "PYTHONPATH": str(work / "packages"),
        "LD_LIBRARY_PATH": str(
            work / "python/lib"
        ),  # So that its libstdc++ is packed, and not this machine's.
    }
    packer = [work / "python/bin/python", "-m", "PyInstaller", "--noconfirm", "--log-level=WARN"]
    options = ["--distpath", folder, "--workpath", work / "build"]
    spec = PROJECT / "scripts/templates/bundle.spec"
    subprocess.run([*packer, *options, spec], env=environment, cwd=work, check=True)


def check_glibc(contents: Path, bundle: Path) -> None:
    """Remove the bundle and fail if one of its libraries asks for a newer glibc."""
    entries = next(part for part in ast.literal_eval(contents.read_text()) if isinstance(part, list))
    for name, path, kind in entries:
        if kind not in ("BINARY", "EXTENSION"):
            continue
        needed = max(map(int, re.findall(rb"\0GLIBC_2\.(\d+)", Path(path).read_bytes())), default=0)
        if needed > OLDEST_GLIBC:
            bundle.unlink()
            sys.exit(f"{name} needs glibc 2.{needed}, and the bundle must run on 2.{OLDEST_GLIBC}.")


if __name__ == "__main__":
    main()
