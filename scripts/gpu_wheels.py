"""Download all that `make test-gpu` needs on a machine that has Python and torch, but no network."""

import argparse
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from scripts.gpu_tests import PROJECT, TEST_TOOLS

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PYTHONS = ("3.10", "3.11", "3.12", "3.13")
MOST_BYTES = 40 * 10**6
# pip judges a requirement's markers by the Python that it runs in, so it would leave these out.
NEEDED_BY_OLDER_PYTHONS = ("exceptiongroup", "tomli", "typing-extensions")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--machine", default="x86_64", help="the GPU machine's `uname -m`")
    options = parser.parse_args()

    options.folder.mkdir(parents=True, exist_ok=True)
    for stale in options.folder.glob("*.whl"):
        stale.unlink()
    download(options.folder, PYTHONS[0], options.machine, ["pip"])
    requirements = [*dependencies(), *TEST_TOOLS, *NEEDED_BY_OLDER_PYTHONS]
    for python in PYTHONS:
        download(options.folder, python, options.machine, requirements)
    copy_fuser(options.folder, options.machine)

    size = sum(file.stat().st_size for file in options.folder.iterdir())
    print(f"{options.folder}: {size / 10**6:.1f} MB, for Python {PYTHONS[0]} to {PYTHONS[-1]}")
    if size > MOST_BYTES:
        sys.exit(f"That is over {MOST_BYTES // 10**6} MB. Drop a version from PYTHONS in {__file__}.")


def dependencies() -> list[str]:
    """Return what is needed to build gpudoctor and to run it."""
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())
    return [*project["build-system"]["requires"], *project["project"]["dependencies"]]


def download(folder: Path, python: str, machine: str, requirements: list[str]) -> None:
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check"]
    command += ["--only-binary=:all:", f"--python-version={python}", f"--dest={folder}"]
    command += [f"--platform={tag}_{machine}" for tag in ("manylinux2014", "manylinux_2_28")]
    if subprocess.run([*command, *requirements]).returncode:
        sys.exit(f"pip could not download the wheels for Python {python}.")


def copy_fuser(folder: Path, machine: str) -> None:
    """Add psmisc's fuser, which GPU images seldom have. It needs no library but libc."""
    fuser = shutil.which("fuser")
    if fuser and platform.machine() == machine:
        shutil.copy(fuser, folder)
    else:
        print(f"No fuser for {machine} here. The GPU machine needs psmisc, or a fuser in {folder}.")


if __name__ == "__main__":
    main()
