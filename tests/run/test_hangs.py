"""What `run` does about a job that stands still."""

import os
import signal
import subprocess

from tests.support.cli import gpudoctor_json
from tests.support.sandbox import as_nobody, sandboxed

HANG = "threading.Event().wait()\n"


def read_until(stream, words):
    for line in stream:
        if words in line:
            return line
    raise AssertionError(f"{words!r} never came")


def test_a_hang_is_explained_ended_and_restarted(supervised, jobs):
    source = """
import fcntl
if not attempt:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    first, second = open("lock", "w"), open("lock", "w")
    fcntl.flock(first, fcntl.LOCK_EX)
    fcntl.flock(second, fcntl.LOCK_EX)
"""
    done = supervised.run(source, "--hang-after", 2)
    assert done.returncode == 0
    assert supervised.column("cause") == ["file-lock", None]
    assert "fcntl.flock(second" in done.stderr
    attempts = gpudoctor_json("explain", supervised.evidence)["attempts"]
    assert [(one["verdict"], one["cause"]) for one in attempts] == [("hung", "file-lock"), ("healthy", None)]
    assert jobs.alive() == []


@sandboxed
def test_without_ptrace_the_stacks_come_by_signal(supervised, jobs):
    jobs.folder.chmod(0o777)
    closed = "import ctypes; ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # PR_SET_DUMPABLE\n"
    source = closed + "def stuck_here(): " + HANG + "stuck_here()"
    done = jobs.run(*as_nobody(), *supervised.command(source, "--hang-after", 3, "--max-restarts", 0))
    assert done.returncode == 143
    assert "stuck_here" in done.stderr


def test_a_hang_below_fork_and_monitor_is_the_childs(supervised):
    source = (
        "import torch, gpudoctor; gpudoctor.fork_and_monitor()\ndef stuck_here(): " + HANG + "stuck_here()"
    )
    done = supervised.run(source, "--hang-after", 2, "--max-restarts", 0)
    assert (done.returncode, supervised.column("cause")) == (143, ["lock-wait"])
    assert "stuck_here" in done.stderr


def test_giving_up_is_never_a_success(supervised):
    source = "signal.signal(signal.SIGTERM, lambda *_: os._exit(0))\n" + HANG
    assert supervised.run(source, "--hang-after", 1).returncode == 1
    assert supervised.column("action") == ["restart", "stop"]


def test_steps_slower_than_a_look_are_not_a_hang(supervised):
    source = "for step in range(4):\n    time.sleep(3)\n    print('step', step, flush=True)"
    assert supervised.run(source, "--hang-after", 5).returncode == 0
    assert supervised.column("action") == ["done"]


def test_a_suspended_job_is_reported_and_left_alone(supervised):
    child = supervised.start(
        "print(os.getpid(), flush=True); os.kill(os.getpid(), signal.SIGSTOP)", "--hang-after", 1
    )
    pid = int(child.stdout.readline())
    assert "left running" in read_until(child.stderr, "suspended")
    os.kill(pid, signal.SIGCONT)
    assert child.wait() == 0
    assert supervised.column("action") == ["done"]


def test_a_busy_job_is_ended_only_with_a_stall_limit(supervised):
    done = supervised.run("while True: pass", "--hang-after", 1, "--stall-limit", 3, "--max-restarts", 0)
    assert done.returncode == 143
    assert "no clear progress" in done.stderr
    assert supervised.column("verdict") == ["unclear"]
    assert supervised.column("seconds")[0] > 3


def test_a_job_blocked_on_our_own_full_stderr_is_still_ended(supervised):
    child = supervised.start(
        "while True: os.write(2, b'x' * 999 + b'\\n')", "--hang-after", 1, "--max-restarts", 0
    )
    assert child.wait(120) == 143
    assert supervised.column("cause") == ["stdout-blocked"]


def test_several_hung_attempts_are_one_job_and_the_latest_is_explained(supervised):
    source = f"def first(): {HANG}def second(): {HANG}[first, second][attempt]()"
    supervised.run(source, "--hang-after", 1, "--max-restarts", 1)
    report = gpudoctor_json("explain", supervised.evidence)
    assert report["chain"][-1]["function"] == "second"
    assert ([one["verdict"] for one in report["attempts"]], report["other_jobs"]) == (["hung"] * 2, [])


def test_a_job_that_prints_new_steps_outlasts_the_stall_limit(supervised):
    job = ["sh", "-c", "for n in $(seq 30); do echo step $n; sleep 0.2; done"]
    command = supervised.command("", "--stall-limit", 3, "--max-restarts", 0)[:-2]
    assert subprocess.run([*map(str, command), *job], capture_output=True).returncode == 0


def test_explain_keeps_a_silent_failure_that_followed_a_hang(supervised):
    supervised.run(
        "sys.exit(7) if attempt else threading.Event().wait()", "--hang-after", 1, "--max-restarts", 1
    )
    attempts = gpudoctor_json("explain", supervised.evidence)["attempts"]
    assert [one["verdict"] for one in attempts] == ["hung", "failed"]
