import contextlib
import sys
import tempfile
import textwrap
import zlib
from importlib.util import find_spec
from pathlib import Path

import pytest

from gpudoctor.demo.launch import job
from tests.support.pretend_gpu.cache import cached, run

FRAMEWORKS = "lightning transformers accelerate datasets deepspeed ipykernel jax joblib ray setproctitle"
PRELUDE = "import os, sys, time, threading\ndef ready(name=''): open(f'ready-{name}', 'w').close()\n"


@pytest.fixture
def start(tmp_path):
    """Start a program that calls `ready()`, and return its pid."""
    with contextlib.ExitStack() as stack:
        # Programs put their sockets there, and a test's own folder has too long a name for one.
        scratch = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))

        def launch(source, *arguments, launcher=(sys.executable,), ready=1, name="job"):
            folder = tmp_path / name
            folder.mkdir(exist_ok=True)
            (folder / "train.py").write_text(PRELUDE + textwrap.dedent(source))
            command = ["env", f"TMPDIR={scratch}", *launcher, str(folder / "train.py"), *arguments]
            return stack.enter_context(job(command, folder, ready))

        yield launch


@pytest.fixture(scope="session")
def python():
    """An interpreter with the frameworks, which borrows our torch. All workers of a test run share it."""
    ours = str(Path(find_spec("torch").origin).parents[1])

    def install(folder):
        run(sys.executable, "-m", "venv", folder)
        next(folder.glob("lib/*/site-packages")).joinpath("ours.pth").write_text(ours)
        run(folder / "bin/pip", "install", *FRAMEWORKS.split())

    return str(cached(f"frameworks-{zlib.crc32((ours + FRAMEWORKS).encode()):x}", install) / "bin/python")
