"""The cache of built environments, with builders that race or are killed."""

import sys

import pytest

from tests.support.cli import wait_until
from tests.support.jobs import PROJECT
from tests.support.pretend_gpu import Unavailable, pretend_torch
from tests.support.pretend_gpu.cache import cached

pytestmark = pytest.mark.compat

# Leaves a file named after its pid, and finishes when it is told to.
BUILDER = """
    from pathlib import Path
    from tests.support.pretend_gpu.cache import cached

    def build(folder):
        (folder / str(os.getpid())).touch()
        print("building", flush=True)
        while not Path("finish").exists():
            time.sleep(0.01)

    cached("thing", build)
"""


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def start_builder(jobs):
    script = jobs.script(BUILDER)
    return lambda: jobs.start(sys.executable, script, env={"PYTHONPATH": PROJECT})


def waits_for_a_lock(pid):
    with open("/proc/locks") as locks:
        return any("->" in line and str(pid) in line.split() for line in locks)


def contents(folder):
    return [path.name for path in folder.iterdir() if not path.name.startswith(".")]


def test_a_second_builder_waits_and_builds_nothing(jobs, start_builder):
    first = start_builder()
    assert first.stdout.readline() == "building\n"
    second = start_builder()
    wait_until(lambda: waits_for_a_lock(second.pid))
    (jobs.folder / "finish").touch()
    assert (first.wait(), second.wait(), second.stdout.read()) == (0, 0, "")
    assert contents(cached("thing", pytest.fail)) == [str(first.pid)]


def test_what_a_killed_builder_left_is_thrown_away(start_builder):
    builder = start_builder()
    assert builder.stdout.readline() == "building\n"
    builder.kill()
    assert contents(cached("thing", lambda folder: (folder / "whole").touch())) == ["whole"]


def test_a_python_that_cannot_be_had_is_named(monkeypatch):
    monkeypatch.setattr(
        "shutil.which", lambda name: None if name.startswith(("micromamba", "python")) else name
    )
    with pytest.raises(Unavailable, match=r"no Python 3\.99, and no micromamba"):
        pretend_torch("2.8", "3.99")
