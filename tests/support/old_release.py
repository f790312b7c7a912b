"""Version 0.1, from this repository's history."""

import subprocess
import sys

import pytest

from tests.support.jobs import PROJECT

_COMMIT = "0658d49"


def old_gpudoctor(folder):
    """The path of a script that runs it."""
    archive = subprocess.run(["git", "-C", PROJECT, "archive", _COMMIT, "gpudoctor"], capture_output=True)
    if archive.returncode:
        pytest.skip("the repository's history is not here")
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    script = folder / "gpudoctor-0.1"  # A script's own folder comes first on the module path.
    script.write_text(f"#!{sys.executable}\nfrom gpudoctor.cli.main import main\nmain()\n")
    script.chmod(0o755)
    return script
