"""A real Jupyter kernel, stuck in a cell."""

import pytest

from tests.support.cli import gpudoctor, wait_until
from tests.support.sandbox import OFFLINE, sandboxed

# IPython drops the blank lines at the start of a cell, and its history drops the one at the end.
NOTEBOOK = r"""
    from jupyter_client.manager import start_new_kernel
    os.environ["IPYTHONDIR"] = os.getcwd()
    manager, kernel = start_new_kernel()
    kernel.execute_interactive("\n\nimport os  # caf\u00e9\ndef fetch():\n    return open('shard')\n")
    kernel.execute_interactive("os.mkfifo('shard')")
    kernel.execute("fetch()")
    open("kernel", "w").write(str(manager.provisioner.pid)); ready(); time.sleep(3600)
    """


@pytest.mark.compat
@sandboxed
def test_a_stuck_cell_is_named_and_quoted(start, python, tmp_path):
    start(NOTEBOOK, launcher=[*OFFLINE, python])
    kernel = (tmp_path / "job/kernel").read_text()
    shown = wait_until(lambda: "fetch" in (text := gpudoctor("why-hang", kernel).stdout) and text)
    assert "<notebook cell>:3 fetch" in shown
    assert "return open('shard')" in shown
    assert f"Jupyter kernel (pid {kernel})" in shown
