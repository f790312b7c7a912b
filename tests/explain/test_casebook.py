"""Model-written logs for every cause, and for the traps that surround each."""

import pytest

from gpudoctor.causes import deaths
from gpudoctor.readers.streams import BLOCK_SIZE
from tests.support.logs import CASES, answer_of, explain

BY_NAME = {case.name: case for case in CASES}


@pytest.fixture
def report_on(tmp_path):
    def report(text):
        (tmp_path / "job.log").write_text(text, encoding="utf-8")
        return explain(tmp_path / "job.log")

    return report


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_answer(case, report_on):
    assert answer_of(report_on(case.text)) == case.answer


def test_every_cause_of_death_has_a_case():
    only_notes = {"harmless-noise", "ended-from-outside"}
    assert {cause.code for cause in deaths.CAUSES} - only_notes <= {case.answer[1] for case in CASES}


def test_the_proof_is_cited_by_file_and_line(report_on, tmp_path):
    report = report_on(BY_NAME["ecc-error-on-one-rank"].text)
    proof = f"{tmp_path}/job.log:5: RuntimeError: CUDA error: uncorrectable ECC error encountered"
    assert report.findings[0].evidence == [proof]
    assert (report.chain[-1].file, report.chain[-1].line) == ("/w/pretrain.py", 90)
    assert report.restart_helps is False


def test_attempts_are_kept_apart(report_on):
    report = report_on(BY_NAME["requeued-then-out-of-memory"].text)
    assert [attempt.cause for attempt in report.attempts] == ["preempted", "cuda-oom"]


def test_results_stand_when_the_driver_unloads_after_the_work(report_on):
    report = report_on(BY_NAME["driver-unloads-after-the-work"].text)
    assert "results stand" in report.findings[0].inferred[0]


def test_noise_is_listed_as_harmless(report_on):
    [finding] = report_on(BY_NAME["second-agent-loses-the-port-harmlessly"].text).findings
    assert (finding.code, finding.severity) == ("harmless-noise", "info")
    assert "job.log:1:" in finding.evidence[0]


def test_an_error_that_the_job_got_over_is_quoted(report_on):
    [finding] = report_on("CUDA out of memory; retrying\nstep 1 loss 2.0\nstep 2 loss 1.9\n").findings
    assert finding.summary == 'harmless: line 1 ("CUDA out of memory; retrying": the job went on afterwards)'


def test_a_listed_rank_is_not_described_as_waiting(report_on):
    report = report_on(BY_NAME["jax-barrier-lists-the-missing-task"].text)
    assert report.headline.startswith("rank 3 did not arrive")


def test_a_hardware_fault_of_another_day_is_still_mentioned(report_on):
    report = report_on(BY_NAME["old-xid-beside-a-new-oom"].text)
    assert [finding.code for finding in report.findings] == ["cuda-oom", "gpu-hardware"]


def test_a_long_silence_before_the_time_limit_is_pointed_out(report_on):
    report = report_on(
        "2026-01-16 21:00:00 step 5 loss 1.0\n"
        "slurmstepd: error: *** JOB 5 ON n1 CANCELLED AT 2026-01-17T06:00:00 DUE TO TIME LIMIT ***\n"
    )
    assert "no progress for 9 h" in report.findings[0].inferred[0]


def test_secrets_in_errors_are_masked(report_on):
    report = report_on("[rank1]: ValueError: 401 for https://example.com/?token=abc123\n")
    assert report.cause == "user-exception"
    assert "abc123" not in repr(report)


@pytest.mark.parametrize(
    "name",
    [
        "ecc-error-on-one-rank",
        "oom-in-old-torch-ranked-by-torchrun",
        "old-driver-and-silent-cpu-run",
        "old-watchdog-and-a-silent-rank",
        "one-rank-in-a-barrier",
        "slurm-proves-the-oom-kill",
    ],
)
def test_a_failure_deep_in_a_long_log_is_found_on_its_own_line(name, report_on):
    case = BY_NAME[name]
    line = "compiled module of the usual kind " * 30 + "\n"
    filler = line * (4 * BLOCK_SIZE // len(line))
    short, long = report_on(case.text), report_on(filler + case.text + filler)
    assert answer_of(long) == case.answer
    numbers = [int(report.findings[0].evidence[0].split(":")[1]) for report in (short, long)]
    assert numbers[1] - numbers[0] == filler.count("\n")
