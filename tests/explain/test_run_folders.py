"""The folders that `run` writes say how each attempt ended: in a record, or in the last line of old ones."""

import json
import shutil
import sys

import pytest

from gpudoctor.model.report import Report
from gpudoctor.model.run_end import EndRecord, end_line
from gpudoctor.readers.logs.own_notices import end_in_notice
from tests.support.cli import DATA, gpudoctor, gpudoctor_json
from tests.support.logs import answer_of, explain

OLD_FOLDER = DATA / "evidence/run-0.1"
KILLS_ITSELF = "import os; print('step 1 loss 2', end='', flush=True); os.kill(os.getpid(), 9)"


def test_the_record_and_not_the_sentence_says_how_it_ended(tmp_path):
    done = gpudoctor(
        "run", "--max-restarts", "0", "--evidence", tmp_path, "--", sys.executable, "-c", KILLS_ITSELF
    )
    [line] = [line for line in done.stderr.splitlines() if line.startswith("gpudoctor: attempt=")]
    assert line.startswith("gpudoctor: attempt=0 end=signal:9 cause=sigkill ranks=- -- ")
    assert end_in_notice(line) == EndRecord(returncode=-9)  # A scheduler's log has only this.
    log = tmp_path / "attempt-0/output.log"
    log.write_text("step 1 loss 2\ngpudoctor: other words\n")
    report = explain(tmp_path)
    assert answer_of(report) == ("failed", "sigkill", [])
    assert report.findings[0].evidence == [f"{log}:2: gpudoctor: other words"]


@pytest.mark.parametrize(
    ("release", "causes"),
    [
        ("0.1", ["sigkill", "user-exception", "sleep", None, None]),
        ("0.2", ["sigkill", "user-exception", "lock-wait", "native-crash", None]),
        ("0.3", ["sigkill", "user-exception", "lock-wait", "native-crash", None]),
    ],
)
def test_the_folder_of_each_release_gives_the_answers_that_it_recorded(release, causes):
    folder = DATA / f"evidence/run-{release}"
    recorded = json.loads((folder / "attempts.json").read_text())["attempts"]
    report = explain(folder)
    assert [(one.verdict, one.cause) for one in report.attempts] == [
        (row["verdict"], row["cause"]) for row in recorded
    ]
    assert [one.cause for one in report.attempts] == causes
    assert not [gap for gap in report.gaps if str(folder) in gap.what]


@pytest.mark.parametrize(
    "end",
    [
        EndRecord(returncode=0),
        EndRecord(returncode=3),
        EndRecord(ended_by_supervisor=True),
        EndRecord(stop_signal="stop"),
    ],
)
def test_the_line_that_ends_an_attempt_is_read_back(end):
    report = Report(verdict="failed", headline="the job exited with status 9", culprit_ranks=[1, 3])
    assert end_in_notice(f"gpudoctor: {end_line(2, end, report)}") == end


@pytest.mark.parametrize("record", ["", '{"returncode": ', '{"loss": 1}', "[]"])
def test_a_damaged_or_foreign_record_loses_nothing(record, tmp_path):
    shutil.copy(OLD_FOLDER / "attempt-0/output.log", tmp_path)
    (tmp_path / "end.json").write_text(record)
    assert explain(tmp_path / "output.log").cause == "sigkill"


@pytest.mark.parametrize(
    ("sentence", "record"),
    [
        ("the job exited with status 3", EndRecord(returncode=3)),
        (
            "attempt 1 failed: the job was killed by signal 11 (SIGSEGV); restarting",
            EndRecord(returncode=-11),
        ),
        ("the job was told to stop by signal 15 (SIGTERM)", EndRecord(stop_signal="signal 15 (SIGTERM)")),
        ("the job was ended by the supervisor", EndRecord(ended_by_supervisor=True)),
        ("the job is making progress again", None),
    ],
)
def test_the_sentences_of_the_first_release(sentence, record):
    assert end_in_notice(f"gpudoctor: {sentence}") == record


def test_a_late_rank_that_the_watchdog_aborts_first_did_not_crash(tmp_path):
    timeout = "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=2, OpType=ALLREDUCE, NumelIn=3, "
    timeout += "NumelOut=3, Timeout(ms)=5000) ran for 5071 milliseconds before timing out."
    ending = (
        "Terminating the process after attempting to dump debug info, due to collective timeout or exception."
    )
    lines = [f"[rank{rank}]: [Rank {rank}] {timeout}" for rank in (0, 2)] + [f"[rank1]: {ending}"]
    (tmp_path / "output.log").write_text("\n".join(lines) + "\n")
    crash = 'Fatal Python error: Aborted\n\nThread 0x7f40 (most recent call first):\n  File "/j/t.py", line 5 in f\n'
    (tmp_path / "a-rank1.txt").write_text(crash)
    assert gpudoctor_json("explain", tmp_path)["cause"] == "collective-timeout"
