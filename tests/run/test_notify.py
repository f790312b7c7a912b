"""`--notify` on `run` and `why-hang --watch`."""

import http.client
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cli import GPUDOCTOR, gpudoctor, wait_until
from tests.support.holders import alive
from tests.support.jobs import PROJECT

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


def test_a_delivery_in_the_background_outlives_the_restart_and_the_run(supervised, tmp_path):
    deliver = f"until [ -e {tmp_path}/go ]; do sleep 0.1; done; echo sending >&2; cat <&3 >>{tmp_path}/sent"
    command = shlex.join(["sh", "-c", f"exec 3<&0; ({deliver}) &"])
    done = supervised.run("if not attempt: os.kill(os.getpid(), 9)", "--notify", command)
    assert (done.returncode, "--notify" in done.stderr) == (0, False)
    sent = tmp_path / "sent"
    sent.touch()
    (tmp_path / "go").touch()
    wait_until(lambda: sent.read_text().count("\n") == 2)
    assert sorted(alert["event"] for alert in alerts(sent)) == ["finished", "restarted"]


def test_only_the_end_of_a_flood_of_complaints_is_kept(supervised, tmp_path):
    flood = f"yes retrying | head -n 12000000 >&2; grep VmHWM /proc/$PPID/status >{tmp_path}/peak"
    done = supervised.run("pass", "--notify", shlex.join(["sh", "-c", f"{flood}; echo gave up >&2; exit 1"]))
    assert "status 1 (gave up)" in done.stderr
    assert int((tmp_path / "peak").read_text().split()[1]) < 100_000  # Kilobytes, which the flood exceeds.


def test_a_command_that_hangs_is_ended_though_run_was_killed(jobs, tmp_path):
    noted = tmp_path / "pid"
    command = shlex.join(["sh", "-c", f"sleep 999 & echo $! >{noted}; wait"])
    run = jobs.start(GPUDOCTOR, "run", "--notify", command, "--", "true")
    wait_until(lambda: noted.exists() and noted.read_text())
    os.killpg(run.pid, signal.SIGKILL)
    wait_until(lambda: not alive(int(noted.read_text())))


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


@pytest.mark.skipif(not (shutil.which("jq") and shutil.which("curl")), reason="needs jq and curl")
def test_the_manuals_slack_script_delivers_and_shows_its_webhook_in_no_command_line(jobs):
    manual = (Path(PROJECT) / "docs/alerts.md").read_text()
    script = re.search(r"## Slack.*?#!/bin/sh\n(.*?)```", manual, re.DOTALL)[1]
    with socket.create_server(("127.0.0.1", 0)) as server:
        webhook = f"http://127.0.0.1:{server.getsockname()[1]}/hunter2"
        variables = {"SLACK_WEBHOOK": webhook, "no_proxy": "*"}
        sender = jobs.start("sh", "-c", f"""echo '{{"text": "a < b"}}' | {script}""", env=variables)
        server.settimeout(60)
        with server.accept()[0] as caller, caller.makefile("rb") as request:
            assert request.readline().startswith(b"POST /hunter2 ")
            length = int(http.client.parse_headers(request)["Content-Length"])
            assert json.loads(request.read(length)) == {"text": "a &lt; b"}
            assert "hunter2" not in subprocess.check_output(
                ["ps", "-C", "curl", "-ww", "-o", "args"], text=True
            )
            caller.sendall(b"HTTP/1.0 200 OK\r\n\r\n")
    assert sender.wait() == 0
