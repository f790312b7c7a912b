"""A log as people really have it gives the answer of a clean one, and no damage breaks a reader."""

import bz2
import gzip
import io
import json
import lzma
import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gpudoctor.collect.files.formats import read_source
from gpudoctor.diagnose.verdict.judge import judge
from gpudoctor.model.errors import UserError
from gpudoctor.readers.logs.merge import fuse_logs
from gpudoctor.readers.text.ranks import RankBook
from gpudoctor.readers.text.streams import zstd
from tests.support.cli import DATA
from tests.support.logs import CASES, answer_of, explain

RECORDED = DATA / "recorded-logs"
REAL_LOGS = [path.read_text(encoding="utf-8") for path in sorted(RECORDED.glob("*/*.log"))]
PLAIN_LOGS = [case.text for case in CASES if not re.match("{|==>|pid", case.text)] + REAL_LOGS
PREFIXES = [
    "2026-05-19T08:31:07.100Z ",
    "2026-05-19T08:31:07.123456789Z stderr F ",
    "train-1  | ",
    "Apr 19 17:26:17 box bash[77]: ",
    "train\tRun job\t2026-05-19T08:31:07.1234567Z ",
    "[pod/trainer-0/main] ",
    "> ",
]
COLOURS = [("", ""), ("\x1b[1;31m", "\x1b[0m"), ("[36m", "[0m"), ("^[[33m", "^[[0m")]


def each_line(text, change):
    return "".join(change(number, line) + "\n" for number, line in enumerate(text.splitlines(), 1700))


def wrapped(width):
    def wrap(_, line):
        return "\n".join(line[start : start + width] for start in range(0, len(line) or 1, width))

    return lambda text: each_line(text, wrap)


FORMS = {
    "utf-8 with a BOM": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "big-endian utf-16": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "invalid bytes and NULs": lambda text: b"\0" * 300 + text.encode().replace(b"\n", b"\xff\0\n"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "zstd": lambda text: zstd.compress(text.encode()),
    "old Mac line ends": lambda text: text.replace("\n", "\r"),
    "fenced": lambda text: f"My log:\n\n```text\n{text}```\n",
    "indented": lambda text: each_line(text, lambda _, line: f"    {line}"),
    "indentation lost": lambda text: each_line(text, lambda _, line: line.strip()),
    "numbered": lambda text: each_line(text, lambda number, line: f"{number}: {line}"),
    "container JSON": lambda text: each_line(text, lambda _, line: json.dumps({"log": line + "\n"})),
    "behind progress bars": lambda text: text.replace(
        "\n[rank", "\n\r 4%| | 4/99 [00:04<01:31, 1.03it/s][rank"
    ),
    "wrapped at 80": wrapped(80),
    "wrapped at 132": wrapped(132),
    "on one line": lambda text: text.replace("\n", " "),
    "newest line first": lambda text: "\n".join(reversed(text.splitlines())),
    "cut off": lambda text: text[: text.rindex("closing signal") + 400],
}


def answer_to(data, folder):
    (folder / "job.log").write_bytes(data if isinstance(data, bytes) else data.encode())
    return answer_of(explain(folder / "job.log"))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("log", ["nccl-mismatch/job.log", "gloo/full.log"])
def test_the_form_of_a_file_does_not_matter(log, form, tmp_path):
    text = (RECORDED / log).read_text(encoding="utf-8")
    assert answer_to(FORMS[form](text), tmp_path) == answer_to(text, tmp_path)


def judge_in_process(data):
    source = read_source(io.BufferedReader(io.BytesIO(data)), "job.log", lambda _: None)
    return [answer_of(judge(*fuse_logs([part], RankBook()))) for log in source.logs for part in log]


@settings(max_examples=150)
@given(
    st.sampled_from(PLAIN_LOGS),
    st.lists(st.sampled_from(PREFIXES), max_size=3, unique=True),
    st.sampled_from(COLOURS),
    st.sampled_from(["\n", "\r\n", "\r\r\n"]),
)
def test_prefixes_colours_and_line_ends_never_change_a_verdict(text, prefixes, colour, line_end):
    dressed = each_line(text, lambda _, line: "".join([*prefixes, colour[0], line, colour[1]]))
    assert judge_in_process(dressed.replace("\n", line_end).encode()) == judge_in_process(text.encode())


@st.composite
def damaged_logs(draw):
    data = draw(st.sampled_from(PLAIN_LOGS)).encode()
    for _ in range(draw(st.integers(1, 8))):
        start = draw(st.integers(0, len(data)))
        other = draw(st.sampled_from(PLAIN_LOGS)).encode()
        graft = other[draw(st.integers(0, len(other))) :][:300]
        insert = draw(st.sampled_from([b"", b"\n", b"9" * 30, graft]) | st.binary(max_size=8))
        data = data[:start] + insert + data[start + draw(st.integers(0, 200)) :]
    return data


@settings(max_examples=250)
@given(damaged_logs())
@example(b"BZh is not how every bzip2 file starts\n")
@example(b"[Rank 1] last enqueued work: 6, last completed work: 5\n")
@example(b"srun: error: n1: task " + b"9" * 5000 + b": Killed\n")
def test_damage_never_breaks_a_reader(data):
    try:
        answers = judge_in_process(data)
    except UserError as refusal:
        is_a_bad_archive = data.startswith((b"\xfd7zXZ", b"\x1f\x8b")) and "damaged" in refusal.problem
        assert "empty" in refusal.problem or "binary" in refusal.problem or is_a_bad_archive
    else:
        assert all(verdict in ("failed", "hung", "healthy", "unclear") for verdict, _, _ in answers)


@pytest.mark.parametrize(
    "unit", ["a", " ", "1", "a.", "[", "(", "#1 (", 'File "', "[rank1]:", "Error: ", "\x1b["]
)
def test_a_huge_line_of_one_repeated_shape_does_not_stall_a_reader(unit, tmp_path):
    """A pattern that backtracks would take hours here, and the reader's deadline would make it a gap."""
    text = unit * (200_000 // len(unit)) + "\n[rank3]: KeyError: 'label'\n"
    assert answer_to(text, tmp_path) == ("failed", "user-exception", [3])
