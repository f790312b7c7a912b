import contextlib
import subprocess
import sys
import sysconfig
import textwrap

import pytest

from gpudoctor.demo.launch import job

PRELUDE = "import os, sys, time, threading\ndef ready(name=''): open(f'ready-{name}', 'w').close()\n"


@pytest.fixture
def start(tmp_path):
    """Start a program that calls `ready()`, and return its pid."""
    with contextlib.ExitStack() as stack:

        def launch(source, *arguments, launcher=(sys.executable,), ready=1, name="job"):
            folder = tmp_path / name
            folder.mkdir(exist_ok=True)
            (folder / "train.py").write_text(PRELUDE + textwrap.dedent(source))
            return stack.enter_context(job([*launcher, str(folder / "train.py"), *arguments], folder, ready))

        yield launch


@pytest.fixture(scope="session")
def python(tmp_path_factory):
    """An interpreter with the frameworks, which borrows our torch."""
    folder = tmp_path_factory.mktemp("frameworks")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    next(folder.glob("lib/*/site-packages")).joinpath("ours.pth").write_text(sysconfig.get_path("purelib"))
    packages = [
        "lightning",
        "transformers",
        "accelerate",
        "datasets",
        "deepspeed",
        "ipykernel",
        "jax",
        "joblib",
        "ray",
        "setproctitle",
    ]
    subprocess.run([folder / "bin/pip", "install", "--quiet", *packages], check=True)
    return str(folder / "bin/python")
