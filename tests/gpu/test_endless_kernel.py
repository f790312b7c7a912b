"""One process waits for a kernel that does not end."""

import pytest

from tests.gpu import settings

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not settings.ON_CARD, reason="a kernel has no stand-in")]


def test_the_wait_is_named_and_is_not_taken_for_progress(lab):
    report, _ = lab.why_hang(lab.start(lab.python("long_kernel.py")).pid)
    assert report["cause"] == "gpu-sync-wait", report["headline"]
    assert report["verdict"] != "progressing"


def test_the_demo_reaches_its_answer(lab):
    done = lab.gpudoctor("demo", "endless-kernel")
    assert done.returncode == 0, done.stdout
