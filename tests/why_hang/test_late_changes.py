"""Work that ends during a look leaves nothing to measure, and is no hang."""

import socket
import sys

import psutil
import pytest

from gpudoctor.collect.live import observe
from gpudoctor.collect.live.observe import Look
from gpudoctor.diagnose.verdict.judge import judge
from tests.support.cli import wait_until


@pytest.fixture
def start_rank(start):
    """A rank of its own. A plain child would count as part of this process, once a test has loaded torch here."""
    return lambda source: start(source, launcher=("env", "RANK=0", "WORLD_SIZE=1", sys.executable))


def verdict(pid):
    [evidence] = observe.observe(pid, Look(window=1))
    return judge(evidence).verdict


def test_a_child_that_ends_between_two_polls(start_rank):
    pid = start_rank(
        "import subprocess; child = subprocess.Popen(['sleep', '3600']); ready(); time.sleep(3600)"
    )
    [child] = psutil.Process(pid).children()
    watch = observe._adopt_newcomers

    def end_the_child(sampler):
        child.kill()
        wait_until(lambda: child.status() == psutil.STATUS_ZOMBIE)
        watch(sampler)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(observe, "_adopt_newcomers", end_the_child)
        assert verdict(pid) == "unclear"
    assert verdict(pid) == "hung"


def test_an_answer_that_comes_while_we_search_for_the_server(start_rank, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        pid = start_rank(f"""
            import socket
            link = socket.create_connection({server.getsockname()}); ready()
            link.recv(1); ready("answered"); time.sleep(3600)
            """)
        wait_until(lambda: verdict(pid) == "hung")
        follow = observe.follow_waits

        def answer_meanwhile(*arguments):
            gaps = follow(*arguments)
            server.accept()[0].close()
            wait_until((tmp_path / "job/ready-answered").exists)
            return gaps

        monkeypatch.setattr(observe, "follow_waits", answer_meanwhile)
        assert verdict(pid) == "unclear"
