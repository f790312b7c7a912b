"""`--notify` on `run` and `why-hang --watch`."""

import json
import shlex
import sys

import pytest

from tests.support.cli import gpudoctor, wait_until

HANG = "threading.Event().wait()\n"


@pytest.fixture
def inbox(tmp_path):
    return tmp_path / "in box; $(x)"


def into(inbox):
    return shlex.join(["tee", "-a", str(inbox)])


def alerts(inbox):
    return [json.loads(line) for line in inbox.read_text().splitlines()]


def test_a_stall_a_restart_and_the_finish_are_told_once_each(supervised, inbox):
    done = supervised.run("if not attempt: " + HANG, "--hang-after", 2, "--notify", into(inbox))
    assert (done.returncode, done.stdout) == (0, "")
    told = [(one["event"], one["attempt"], one["report"]["cause"]) for one in alerts(inbox)]
    assert told == [("stalled", 0, "lock-wait"), ("restarted", 0, "lock-wait"), ("finished", 1, None)]
    assert alerts(inbox)[0]["evidence"] == str(supervised.evidence)


def test_giving_up_is_told_with_its_reason(supervised, inbox):
    assert supervised.run("sys.exit(3)", "--max-restarts", 0, "--notify", into(inbox)).returncode == 3
    [alert] = alerts(inbox)
    assert (alert["event"], "limit of 0 restarts" in alert["text"]) == ("gave-up", True)


@pytest.mark.parametrize(
    ("command", "words"),
    [("sh -c 'echo no route >&2; exit 7'", "status 7 (no route)"), ("sleep 999", "was ended")],
)
def test_a_command_that_fails_or_hangs_changes_nothing(supervised, jobs, command, words):
    done = supervised.run("pass", "--notify", command)
    assert (done.returncode, words in done.stderr) == (0, True)
    wait_until(lambda: not jobs.alive())


def test_a_command_that_cannot_run_is_refused_before_the_job_starts(supervised, tmp_path):
    done = supervised.run("open('started', 'w')", "--notify", "no-such-program now")
    assert (done.returncode, (tmp_path / "started").exists()) == (2, False)
    assert "no-such-program" in done.stderr


def test_a_watch_tells_of_the_hang_and_where_its_evidence_is(jobs, inbox, tmp_path):
    job = jobs.start(sys.executable, jobs.script("print(flush=True)\n" + HANG))
    job.stdout.readline()
    assert gpudoctor("why-hang", job.pid, "--notify", into(inbox)).returncode == 2
    options = ["--watch", "--hang-after", 1, "--save", tmp_path / "saved", "--notify", into(inbox)]
    assert gpudoctor("why-hang", job.pid, *options).returncode == 1
    [alert] = alerts(inbox)
    assert (alert["event"], alert["evidence"]) == ("stalled", str(tmp_path / "saved"))
