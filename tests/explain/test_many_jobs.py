"""A folder may hold the logs of many jobs, or many logs of one."""

import pytest

from tests.support.cli import gpudoctor
from tests.support.logs import answer_of, explain

STEPS = "step 1 loss 2.0\nstep 2 loss 1.9\n"
CANCELLED = "slurmstepd: error: *** JOB {} ON n1 CANCELLED AT 2026-01-01T10:00:00 ***\n"
LOST_PEER = (
    "[rank0]: RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer [10.0.0.2]:55\n"
)


def dies_of(error, node="n7"):
    return (
        f'Traceback (most recent call last):\n  File "/w/a.py", line 3, in <module>\n{error}\n'
        f"srun: error: {node}: task 0: Exited with exit code 1\n"
    )


def steps_at(*times):
    return "".join(f"2026-03-{time} step {n} loss 1.{n}\n" for n, time in enumerate(times, 1))


def folder_of(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


def causes_by_job(report):
    return {one.job.rpartition("/")[2]: one.cause for one in (report, *report.other_jobs)}


def test_each_job_gets_a_line_and_repeats_are_counted(tmp_path):
    ecc = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
    files = {
        "slurm-98.out": STEPS + dies_of(ecc),
        "fit-1003.out": STEPS,
        "fit-1003.err": dies_of(ecc),
        "slurm-1010_2.out": dies_of("KeyError: 'lr'", node="n2"),
        "slurm-1011.out": STEPS + CANCELLED.format(1011),
        "fit.o1012": STEPS + "Training complete\n",
    }
    done = gpudoctor("explain", folder_of(tmp_path, files))
    rows = [line.split()[:4] for line in done.stdout.splitlines() if line[:2].isdecimal()]
    assert rows == [
        ["98", "FAILED", "gpu-hardware", "n7"],
        ["1003", "FAILED", "gpu-hardware", "n7"],
        ["1010_2", "FAILED", "user-exception", "n2"],
        ["1011", "STOPPED", "ended-from-outside", "-"],
        ["1012", "HEALTHY", "-", "-"],
    ]
    assert done.stdout.startswith("5 jobs, of which 3 went wrong")
    assert "gpu-hardware: 2 jobs" in done.stdout and "n7: 2 jobs" in done.stdout
    assert done.returncode == 1


def test_the_id_may_be_in_the_lines_of_one_stream(tmp_path):
    files = {
        "a.out": STEPS,
        "a.err": CANCELLED.format(7),
        "b.out": STEPS + CANCELLED.format(8).replace(" ***\n", " DUE TO TIME LIMIT ***\n"),
        "c.out": STEPS,
    }
    expected = {"7": "ended-from-outside", "8": "time-limit", "c": None}
    assert causes_by_job(explain(folder_of(tmp_path, files))) == expected


def test_without_ids_the_times_tell_jobs_apart(tmp_path):
    files = {
        "first.log": steps_at("01 10:00:00", "01 11:00:00") + dies_of("KeyError: 'lr'"),
        "second.log": steps_at("02 09:10:00", "02 12:00:00"),
    }
    expected = {"first.log": "user-exception", "second.log": None}
    assert causes_by_job(explain(folder_of(tmp_path, files))) == expected


@pytest.mark.parametrize(
    ("names", "start"),
    [
        (("worker-41001.out", "worker-41002.out"), "10"),
        (("slurm-55-0.out", "slurm-55-1.out"), "10"),
        (("gpu1041.out", "gpu1042.out"), "10"),
        (("east.log", "west.log"), "18"),  # Their clocks are in different time zones.
    ],
)
def test_the_files_of_one_job_stay_together(names, start, tmp_path):
    files = {
        names[0]: steps_at("01 10:00:00", "01 10:20:00") + LOST_PEER,
        names[1]: steps_at(f"01 {start}:00:01", f"01 {start}:20:01") + "[rank1]: ValueError: bad\n",
    }
    report = explain(folder_of(tmp_path, files))
    assert report.survey is None
    assert answer_of(report) == ("failed", "user-exception", [1])
