import contextlib
import sys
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
