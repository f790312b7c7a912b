"""What a report says about how a log ends, and what it quotes when it understands nothing."""

import pytest

from tests.support.cli import gpudoctor
from tests.support.logs import CASES, answer_of, explain

BY_NAME = {case.name: case.text for case in CASES}
STEPS = "2026-03-05 14:02:00 epoch 2 step 390 loss 1.0\n2026-03-05 14:02:10 epoch 2 step 400 loss 0.9\n"
OUR_HANG = """gpudoctor: the job has been hung for 16 s; saving the evidence and ending it

HUNG 18 s  ranks 1, 3 wait on a queue between threads; this is not a
           collective problem  [lock-wait]

  ranks 0, 2 wait in all_reduce #35                victims
  └ ranks 1, 3 wait on a queue between threads     fit.py:32 on_step_end

  Seen     saw 4 of 4 ranks

gpudoctor: attempt=0 end=stall cause=lock-wait ranks=1,3 -- ranks 1, 3 wait on a queue between threads
W0101 10:00:00.1 90 torch/distributed/elastic/agent/server/api.py:753] Received 15 death signal, shutting down workers
"""


@pytest.fixture
def report_on(tmp_path):
    def report(text):
        (tmp_path / "job.log").write_text(text, encoding="utf-8")
        return explain(tmp_path / "job.log")

    return report


def quoted(report):
    return [line.partition("job.log:")[2] for line in report.findings[0].evidence]


def test_a_silent_exit_is_quoted_after_the_likeliest_lines(report_on):
    chatter = "closing the reader\nflushing the cache\nreleasing the licence\ngoodbye\n"
    report = report_on(
        f"{STEPS}cannot reach the licence server\n{chatter}srun: error: n1: task 0: Exited with exit code 3\n"
    )
    assert answer_of(report) == ("failed", None, [])
    assert quoted(report)[0] == "3: cannot reach the licence server"
    assert quoted(report)[-2:] == ["7: goodbye", "8: srun: error: n1: task 0: Exited with exit code 3"]


def test_no_report_without_a_cause_is_without_a_quotation(report_on):
    for case in CASES:
        if case.answer[1] is None:
            report = report_on(case.text)
            assert report.last_lines or report.findings[0].evidence, case.name


def test_a_log_that_only_stops_does_not_vouch_for_the_job():
    done = gpudoctor("explain", "-", input=STEPS)
    assert " ".join(done.stdout.split()).startswith(
        "NO FAILURE the log stops after epoch 2, step 400 (last progress at Mar 5 14:02:10)"
    )
    assert "stdin:2: epoch 2 step 400 loss 0.9" in done.stdout
    assert (done.returncode, done.stdout.count("step 400 loss")) == (3, 1)


def test_a_cancelled_job_is_called_stopped():
    done = gpudoctor("explain", "-", input=BY_NAME["cancelled-without-a-reason"])
    assert (done.stdout.split()[0], done.returncode) == ("STOPPED", 1)


@pytest.mark.parametrize(("lines", "stage"), [(8, "starting"), (40, "working")])
def test_work_in_unknown_words_is_known_by_its_rhythm(lines, stage, report_on):
    assert report_on("".join(f"tick {n} kimg {n * 50.1:.1f}\n" for n in range(lines))).stage == stage


def test_a_line_from_each_of_many_ranks_has_no_rhythm(report_on):
    assert report_on("".join(f"joined the store as rank {n}\n" for n in range(64))).stage == "starting"


def test_appended_runs_are_listed(report_on):
    report = report_on(BY_NAME["a-rerun-is-appended-and-works"])
    assert [one.cause for one in report.attempts] == ["cuda-oom", None]


DIED = 'Traceback (most recent call last):\n  File "/w/a.py", line 3, in <module>\nKeyError: 1\n'


def steps(first, last, form="step {} loss 1.0\n"):
    return "".join(map(form.format, range(first, last + 1)))


@pytest.mark.parametrize(
    ("after", "attempts"),
    [
        (steps(1, 300), []),
        (steps(1, 600), ["user-exception", None]),
        (steps(1, 3, "INFO step {} loss 1.0\n"), []),
        (steps(1, 9, "INFO step {} loss 1.0\n"), ["user-exception", None]),
    ],
    ids=["a buffer", "more than a buffer", "a peer's lead", "a logger flushes"],
)
def test_only_a_new_attempt_follows_an_uncaught_exception(after, attempts, report_on):
    report = report_on(DIED + after + "Training complete\n")
    assert [one.cause for one in report.attempts] == attempts
    assert report.verdict == ("healthy" if attempts else "failed")


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        (steps(1, 40, "step {}/1000 loss 1.0\n"), "unclear"),
        (steps(1, 40, "step {}/1000 loss 1.0\n") + "Training finished\nJob finished at noon\n", "unclear"),
        (steps(1, 40, "step {}/1000 loss 1.0\n") + "Early stopping triggered\n", "healthy"),
        (steps(1, 40, "step {}/40 loss 1.0\n"), "healthy"),
        (steps(1, 40, "epoch 1 step {}/40 loss 1.0\n"), "unclear"),
        (steps(1, 40, "Epoch [1/3] step {}/40 loss 1.0\n"), "unclear"),
        (steps(1, 40, "Epoch [3/3] step {}/40 loss 1.0\n"), "healthy"),
        ("Epoch 3/3\n" + steps(1, 40), "unclear"),
        (steps(1, 9) + "Results saved to out.json\n", "healthy"),
        (steps(1, 9, "step {} loss 1.0\nResults saved to out.json\n"), "unclear"),
        (steps(1, 9) + "val accuracy: 0.5\n", "unclear"),
    ],
    ids=lambda value: value.splitlines()[-1],
)
def test_healthy_takes_a_finish(text, verdict, report_on):
    assert report_on(text).verdict == verdict


@pytest.mark.parametrize(
    "line",
    [
        'print("Training complete")', "    logger.info(f'Training finished in {hours} h')", "+ echo Training complete",
        "python train.py && echo Training finished", 'echo "Results saved to $OUT"', "# training done, so clean up",
        'echo "exit code 0"', 'print(metrics["train_runtime"])', "Namespace(farewell='Training complete', lr=3)",
        "early_stopping:", '  "early_stopping": {', "Training complete: False", "Training finished? Checking",
        "Training completed: 45%", "Training completed 3 of 10 epochs", "Results will be saved to out.json",
        "You will get a mail when your training is complete", "No results saved", "Could not mark training finished",
        "Estimated total time: 3 h",
    ],
)  # fmt: skip
def test_words_that_only_mention_an_ending_are_no_finish(line, report_on):
    assert report_on(f"{steps(1, 9)}{line}\n").verdict == "unclear"


@pytest.mark.parametrize(
    "line",
    [
        "#### Training complete ####", "No improvement for 5 epochs, stopping early", "=== Early stopping ===",
        'level=info msg="Training complete"', "Model 'base' training complete; it's saved",
        "+ echo Training complete\nTraining complete", "Training completed: 95% accuracy",
    ],
)  # fmt: skip
def test_words_that_state_an_ending_are_a_finish(line, report_on):
    assert report_on(f"{steps(1, 9)}{line}\n").verdict == "healthy"


@pytest.mark.parametrize("name", ["train.py", "fit.sh", "submit", "fit.pbs"])
def test_a_script_beside_a_log_is_no_log(name, tmp_path):
    (tmp_path / name).write_text(
        "#!/bin/sh\ncat <<END\nRuntimeError: CUDA out of memory\nTraining complete\nEND\n"
    )
    (tmp_path / "fit.log").write_text(steps(1, 9))
    for paths in ([tmp_path], [tmp_path / name, tmp_path / "fit.log"]):
        report = explain(*paths)
        assert (report.verdict, report.stage, report.other_jobs) == ("unclear", "working", [])


def test_a_log_that_begins_with_its_script_is_read(report_on):
    assert report_on(f"#!/bin/sh\npython train.py\necho Training complete\n{DIED}").verdict == "failed"


@pytest.mark.parametrize(
    ("ending", "answer"),
    [
        ("Successfully completed.", ("healthy", None, [])),
        ("Exited with exit code 1.", ("failed", None, [])),
        ("TERM_RUNLIMIT: job killed after reaching LSF run time limit.", ("failed", "time-limit", [])),
    ],
)
def test_a_report_of_lsf_counts_though_it_stands_above_the_output(ending, answer, report_on):
    script = f"{'-' * 60}\n# LSBATCH: User input\necho 'CUDA out of memory'\n{'-' * 60}\n"
    head = f"Sender: LSF System <lsfadmin@n1>\n{script}{ending}\n\nThe output (if any) follows:\n"
    assert answer_of(report_on(head + steps(1, 600))) == answer


def test_our_own_verdict_stands_for_the_attempt_that_we_ended(report_on):
    report = report_on(STEPS + OUR_HANG)
    assert answer_of(report) == ("hung", "lock-wait", [1, 3])
    assert report.headline == "ranks 1, 3 wait on a queue between threads"


def test_the_attempt_that_finished_is_the_subject(report_on):
    report = report_on(f"{STEPS}{OUR_HANG}gpudoctor: starting attempt 1\n{STEPS}Training complete\n")
    assert report.verdict == "healthy"
    assert [one.cause for one in report.attempts] == ["lock-wait", None]


def uncaught(error, entry="<module>"):
    return f'Traceback (most recent call last):\n  File "/w/fit.py", line 3, in {entry}\n    go()\n{error}\n'


@pytest.mark.parametrize(
    ("name", "second", "deciding"),
    [
        ("workerlog.1", uncaught("KeyError: 'b'"), "KeyError: 'b'"),
        ("workerlog.1", uncaught("KeyError: 'b'", "_bootstrap"), "IndexError: a"),
        ("all-ranks.log", uncaught("KeyError: 'b'"), "IndexError: a"),
    ],
    ids=["the program ran again", "its child died too", "another rank died too"],
)
def test_a_second_death_in_one_process_s_file_is_a_later_attempt(name, second, deciding, tmp_path):
    (tmp_path / name).write_text(uncaught("IndexError: a") + second)
    assert deciding in explain(tmp_path / name).findings[0].evidence[0]
