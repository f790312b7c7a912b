"""Skimming a long log finds what reading all of it finds."""

import io

import pytest

from gpudoctor.collect.files.formats import read_source
from gpudoctor.diagnose.verdict.judge import judge
from gpudoctor.readers.logs.merge import fuse_logs
from gpudoctor.readers.logs.prefilter import _search
from gpudoctor.readers.text import streams
from gpudoctor.readers.text.ranks import RankBook
from gpudoctor.readers.text.signs import telling_literals
from tests.support.logs import CASES, answer_of, explain

SMALL_BLOCK = 8192  # It makes a log of 80 kB a long one.
FILLER = ("compiled module of the usual kind " * 15 + "\n") * 80


def read(text):
    return read_source(io.BufferedReader(io.BytesIO(text.encode())), "job.log", lambda _: None)


def findings(source):
    """Each attempt's answer, its events other than noise by line, and its stacks."""
    found = []
    for part in (part for log in source.logs for part in log):
        evidence, facts = fuse_logs([part], RankBook())
        evidence.ras = source.ras
        events = [(event.code, event.citation.line) for event in facts.events if event.weight != "noise"]
        found.append((answer_of(judge(evidence, facts)), events, [dump.threads for dump in part.dumps]))
    return found


@pytest.fixture
def skim_and_compare(monkeypatch):
    def compare(text):
        whole = read(FILLER + text + FILLER)
        monkeypatch.setattr(streams, "BLOCK_SIZE", SMALL_BLOCK)
        skimmed = read(FILLER + text + FILLER)
        assert [gap.what for gap in skimmed.gaps if gap not in whole.gaps] == ["the middle of job.log"]
        assert findings(skimmed) == findings(whole)
        return skimmed

    return compare


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_case_reads_the_same_deep_in_a_long_log(case, skim_and_compare):
    skim_and_compare(case.text)


def test_every_sign_is_searched_for():
    assert [literal for literal in telling_literals() if not _search(literal.encode(), ())[0]] == []


@pytest.mark.parametrize(
    ("header", "frame"),
    [
        ('Thread 7 (idle): "MainThread"', "    layer{0} (model.py:{0})"),
        ('Thread 7 (idle): "MainThread"', "    layer{0} (libtorch.so)"),
        ("Thread 0x00007f00 (most recent call first):", '  File "/w/model.py", line {0} in layer{0}'),
        ("Thread 1 (Thread 0x7f00 (LWP 7)):", "#{0}  layer{0} (x=1) at model.c:{0}"),
        ("* thread #1", "  frame #{0}: 0x00007f00 libtorch.so`layer{0} + 8"),
    ],
)
def test_a_stack_of_many_kilobytes_is_read_to_its_end(header, frame, skim_and_compare):
    text = "\n".join([header, *map(frame.format, range(1, 291)), ""])
    [[part]] = skim_and_compare(text).logs
    assert len(part.dumps[0].threads[0].frames) == 290


def test_a_harmless_line_does_not_hide_a_sign_that_differs_only_in_a_number(skim_and_compare):
    text = f"Caught signal 10 (x)\n{FILLER[:5110]}Caught signal 11 (x)\n"
    assert findings(skim_and_compare(text))[0][0][1] == "native-crash"


def test_the_report_says_when_a_log_was_skimmed(tmp_path):
    filler = FILLER * (3 * streams.BLOCK_SIZE // len(FILLER))
    (tmp_path / "job.log").write_text(f"{filler}slurmstepd: job killed: walltime\n{filler}")
    report = explain(tmp_path / "job.log")
    assert f"job.log:{len(filler.splitlines()) + 1}: " in report.findings[0].evidence[0]
    assert [gap.what for gap in report.gaps] == [f"the middle of {tmp_path}/job.log"]
