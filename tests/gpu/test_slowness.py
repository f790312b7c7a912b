"""Two NCCL ranks on one card, slowed down in two ways. One job serves both, to save its start."""

import pytest

from tests.gpu import settings

pytestmark = pytest.mark.gpu

WINDOW = 5 * min(2, settings.SLOWNESS)


def why_slow(lab, launcher, fault):
    (lab.folder / "fault").write_text(fault)
    report = lab.report("why-slow", launcher, "--window", WINDOW, "--save", f"{fault}.json")
    lab.gpudoctor("explain", f"{fault}.json")
    return report


def answer(report):
    functions = [spot["function"].rpartition(".")[2] for spot in report["hot_spots"][:1]]
    return report["verdict"], report["cause"], report["culprit_ranks"], functions


def test_a_slow_rank_and_slow_input(lab):
    (lab.folder / "fault").write_text("rank")
    launcher = lab.start(lab.torchrun(2, "slow.py"), ready=2).pid
    slow_rank, slow_input = why_slow(lab, launcher, "rank"), why_slow(lab, launcher, "input")

    assert answer(slow_rank) == ("slow", "slow-rank", [1], ["augment"]), slow_rank["headline"]
    assert slow_rank["lost_share"] * slow_rank["step_seconds"] == pytest.approx(0.4, abs=0.1)
    assert answer(slow_input) == ("slow", "input-bound", [], ["__getitem__"]), slow_input["headline"]
