"""Virtual environments that hold a CUDA wheel of torch, without NVIDIA's gigabytes of libraries."""

import os
import re
import shutil
import sys
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from tests.support import jobs
from tests.support.pretend_gpu.cache import Unavailable, cached, run

_GPU_PACKAGES = ("nvidia-", "cuda-", "triton")
# torch does not ask for numpy, but its object collectives need it.
_EXTRAS = ["numpy"]


def torch_environment(torch_version, python_version):
    """Return the folder of an environment with this torch, which is installed on first use."""

    def install(folder):
        run(_find_python(python_version), "-m", "venv", "--without-pip", folder)
        _pip_install(folder, "--no-deps", f"torch=={torch_version}")
        _pip_install(folder, *_python_dependencies(folder, python_version), *_EXTRAS)

    return cached(f"torch-{torch_version}-python-{python_version}", install)


def newest_release(python_version):
    """Return the newest torch that the package index has for this Python."""
    wheels = ["--python-version", python_version, "--only-binary", ":all:"]
    listing = run(sys.executable, "-m", "pip", "index", "versions", "torch", *wheels)
    return re.search(r"torch \(([^)]+)\)", listing)[1]


def site_packages(environment):
    return next(environment.glob("lib/python3*/site-packages"))


def _find_python(version):
    """Return an installed interpreter of this version, or else one from conda-forge."""
    try:
        return jobs.python(version)
    except pytest.skip.Exception:
        return cached(f"python-{version}", lambda folder: _fetch_python(version, folder)) / "env/bin/python"


def _fetch_python(version, folder):
    if not shutil.which("micromamba"):
        raise Unavailable(f"no Python {version}, and no micromamba on PATH to fetch one")
    create = ["micromamba", "create", "--yes", "--override-channels", "--channel", "conda-forge"]
    try:
        run(*create, "--prefix", folder / "env", f"python={version}")
    except RuntimeError as error:
        raise Unavailable(f"no Python {version}: {error}") from None


def _pip_install(environment, *arguments):
    pip = [sys.executable, "-m", "pip", "--python", environment / "bin/python"]
    options = ["--no-cache-dir", "--no-compile", "--only-binary", ":all:"]
    # A constraint that holds torch to one release is meant for other environments than these.
    run(*pip, "install", *options, *arguments, PIP_CONSTRAINT=os.devnull)


def _python_dependencies(environment, python_version):
    """Return what the installed torch requires, less the packages that hold GPU code."""
    [torch] = metadata.distributions(name="torch", path=[str(site_packages(environment))])
    target = {"python_version": python_version, "extra": ""}
    return [
        f"{requirement.name}{requirement.specifier}"
        for requirement in map(Requirement, torch.requires)
        if not requirement.name.startswith(_GPU_PACKAGES)
        if requirement.marker is None or requirement.marker.evaluate(target)
    ]
