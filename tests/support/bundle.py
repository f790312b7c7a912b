"""The one-file bundle, built once for each state of the source."""

import hashlib
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.jobs import PROJECT
from tests.support.pretend_gpu.cache import cached, run


def built_bundle():
    if not shutil.which("micromamba"):
        pytest.skip("no micromamba")
    digest = hashlib.sha256(Path(PROJECT, "pyproject.toml").read_bytes())
    for path in sorted([*Path(PROJECT, "gpudoctor").rglob("*"), *Path(PROJECT, "scripts").rglob("bundle*")]):
        if path.is_file() and path.suffix != ".pyc":
            digest.update(path.read_bytes())

    def build(folder):
        run(sys.executable, Path(PROJECT, "scripts/bundle.py"), folder)

    return cached(f"bundle-{digest.hexdigest()[:16]}", build) / "gpudoctor"
