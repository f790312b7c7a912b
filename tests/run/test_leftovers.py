"""What `run` does with the processes that a successful job leaves behind."""

import os
import re
import subprocess
import sys

import pytest

from gpudoctor.act.remote_agent import _sweep
from gpudoctor.injob.arming import SUPERVISOR
from gpudoctor.model.cluster import Sweep
from tests.support.cli import GPUDOCTOR, wait_until
from tests.support.holders import alive, orphans, program, start
from tests.support.sandbox import sandboxed

# The limits are minutes and seconds long, so they are shortened in the supervisor's own process.
WITH_SHORT_LIMITS = """
from gpudoctor.act.supervise import leftovers
from gpudoctor.cli.main import main
leftovers.QUIET_SECONDS, leftovers.LONGEST_WAIT, leftovers._SECONDS_BETWEEN_READINGS = {}, {}, 1
main()
"""


def supervisor(quiet=0, longest=0):
    return [sys.executable, "-c", WITH_SHORT_LIMITS.format(quiet, longest), "run", "--"]


def leave_behind(jobs, command, under, **variables):
    done = jobs.run(*under, "sh", "-c", f"{command} >/dev/null 2>&1 &", env={"COLUMNS": "1000", **variables})
    assert done.returncode == 0
    return done.stderr


def test_an_upload_is_waited_for(jobs):
    upload = "for part in 1 2 3; do sleep 1; echo $part >> uploaded; done"
    said = leave_behind(jobs, upload, [GPUDOCTOR, "run", "--"])
    assert (jobs.folder / "uploaded").read_text().split() == ["1", "2", "3"]
    assert "waiting up to 10 min" in said and "leaving" not in said


def test_an_upload_that_pauses_is_named_and_goes_on(jobs):
    os.mkfifo(jobs.folder / "server")
    said = leave_behind(
        jobs, "(exec >/dev/null 2>&1; read reply <server; touch uploaded)", supervisor(longest=600)
    )
    assert "leaving sh (pid" in said
    (jobs.folder / "server").write_text("go on\n")
    wait_until((jobs.folder / "uploaded").exists)


@pytest.mark.parametrize(("ours", "its"), [("", ""), ("2>&1", ""), ("", "exec >/dev/null;")])
def test_a_process_that_is_left_running_may_print_but_keeps_no_pipe_open(jobs, ours, its):
    os.mkfifo(jobs.folder / "server")
    job = f"({its} read reply <server; echo late && echo late >&2 && touch uploaded) & echo last words"
    done = jobs.run("sh", "-c", f'exec "$@" {ours}', "-", *supervisor(), "sh", "-c", job)
    assert (done.returncode, "last words" in done.stdout) == (0, True)
    (jobs.folder / "server").write_text("go on\n")
    wait_until((jobs.folder / "uploaded").exists)


def test_work_that_outlasts_the_wait_goes_on(jobs):
    said = leave_behind(
        jobs, "while :; do head -c 400000 /dev/zero > part; sleep .1; done", supervisor(quiet=600)
    )
    assert alive(int(re.search(r"leaving sh \(pid (\d+)", said)[1]))


def test_a_rank_that_is_left_running_keeps_the_folder_for_its_pipe(jobs):
    rank = jobs.script("open('started', 'w'); time.sleep(999)")
    job = f"{sys.executable} {rank} >/dev/null 2>&1 & until [ -e started ]; do sleep .1; done; true"
    leave_behind(jobs, job, supervisor(), RANK="0")
    assert os.path.isdir(jobs.alive()[0].environ()["GPUDOCTOR_TRIGGER_FOLDER"])


@sandboxed
def test_of_the_gpus_holders_only_the_jobs_own_orphans_are_ended(tmp_path):
    _, strangers = orphans()
    job = """
        gpu()
        os.dup2(os.open("pids", os.O_WRONLY | os.O_CREAT), 1), os.dup2(1, 2)
        ready(fork("pt_data_worker"), fork("uploader"))
        os._exit(0)
    """
    done = subprocess.run(
        [*supervisor(), sys.executable, "-S", "-c", program(job)],
        cwd=tmp_path,
        env=os.environ | {"COLUMNS": "1000"},
        capture_output=True,
        text=True,
    )
    _, worker, uploader = map(int, (tmp_path / "pids").read_text().split())
    assert (done.returncode, alive(worker), all(map(alive, [uploader, *strangers]))) == (0, False, True)
    assert f"ended pt_data_worker (pid {worker})" in done.stderr
    assert f"`gpudoctor reap {uploader}`" in done.stderr


@sandboxed
def test_after_a_success_the_other_nodes_end_only_orphans_too():
    variables = {SUPERVISOR: "10 500", "SLURM_JOB_ID": "7"}
    [upload], (_, workers) = start("ready()", env=variables), orphans(env=variables)
    swept = _sweep(Sweep("7", "10 500", only_orphans=True))
    assert (swept.ended, swept.spared, alive(upload)) == (workers, [upload], True)
