"""What a glance makes of saved and constructed looks, and how reports read at 80 columns."""

import io

import pytest

from gpudoctor.diagnose.verdict.glance import Scope, judge_glance
from gpudoctor.diagnose.verdict.judge import judge
from gpudoctor.model.checkup import Check, Checkup
from gpudoctor.model.findings import NO_JOB_THERE, Finding, Gap
from gpudoctor.model.glance import Sighting
from gpudoctor.model.profile import RankGpu
from gpudoctor.render.glance import print_glance
from gpudoctor.render.report import print_report
from gpudoctor.render.terminal import Screen
from tests.corpus.changes import without_rank
from tests.corpus.looks import read_answers
from tests.support.memory_looks import CARD, MIB, look, on_gpu, on_host, pool, training

ANSWERS = read_answers()
HEALTHY = "faults/gloo_ddp_06_released"
RANK = 11  # A pid in that look.


def glance(*jobs, checks=(), gaps=(), scope=None):
    return judge_glance(Sighting(list(jobs), Checkup(checks=list(checks)), list(gaps)), scope or Scope())


def healthy_with(*pools):
    job = ANSWERS[HEALTHY].evidence()
    job.nodes[0].memory = look(*pools).nodes[0].memory
    return job


def shown(print_it, *arguments):
    screen = Screen(io.StringIO())
    screen.width = 80
    print_it(screen, *arguments)
    return screen.file.getvalue()


def problem(name, host):
    finding = Finding(
        code="gpu-hardware", severity="error", summary="GPU 3 is lost", remedy="Reboot.", host=host
    )
    check = Check.of(name, "", [finding])
    check.host = host
    return check


def test_it_agrees_with_why_hang_and_fits_on_a_screen():
    for answer in list(ANSWERS.values())[::4]:
        job = answer.evidence()
        verdict, result = judge(job).verdict, glance(job)
        fair = {
            "hung": ("problem", "unclear"),
            "unclear": ("unclear",),
            "progressing": ("nothing-found", "unclear"),
        }
        assert result.verdict in fair[verdict], answer.look
        lines = shown(print_glance, result, False).splitlines()
        assert len(lines) <= 23 and max(map(len, lines)) <= 80, answer.look


@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("plain/lock_taken_twice", "problem"),
        ("plain/http_never_answered", "unclear"),
        ("plain/polls_for_next_checkpoint", "unclear"),
        ("plain/queued_rotating_training_log", "unclear"),
    ],
)
def test_a_standstill_is_a_problem_only_with_proof(name, verdict):
    result = glance(ANSWERS[name].evidence())
    [finding] = result.findings
    assert result.verdict == verdict and ", at " in finding.evidence[0]
    assert finding.command.endswith("--window 30") == (verdict == "unclear")


def test_no_longer_look_is_advised_for_a_standstill_that_is_already_long():
    job = ANSWERS["plain/http_never_answered"].evidence()
    job.window = 300.0
    [finding] = glance(job).findings
    assert (finding.severity, "--window" in finding.command) == ("warning", False)


def test_a_suspended_job_is_no_problem_and_is_told_how_to_go_on():
    job = ANSWERS["plain/lock_taken_twice"].evidence()
    job.members[0].state = "T"
    result = glance(job)
    assert result.verdict == "unclear" and result.findings[0].commands[0].startswith("kill -CONT")


def test_a_crowded_node_still_fits_with_the_worst_first():
    names = [HEALTHY] * 20 + [name for name in ANSWERS if name.startswith("demo/")]
    checks = [problem("driver", f"n{number}") for number in range(30)]
    result = glance(*(ANSWERS[name].evidence() for name in names), checks=checks)
    text = shown(print_glance, result, True)
    assert len(text.splitlines()) <= 23 and "more jobs" in text
    assert result.jobs[0].report.verdict == "hung"
    assert [one.code for one in result.findings].count("gpu-hardware") == 1
    assert result.findings[0].summary == "GPU 3 is lost; the like on n[1-29] (29 nodes)"


def test_a_job_that_moves_is_not_cleared_of_slowness_or_a_leak():
    result = glance(healthy_with(pool("gpu", CARD, on_gpu(RANK, 60_000), gpu=2)))
    assert (result.verdict, result.findings) == ("nothing-found", [])
    commands = [one.command for one in result.questions]
    assert commands == [f"gpudoctor why-slow {RANK}", f"gpudoctor why-oom {RANK}", "gpudoctor check"]
    fullest = result.jobs[0].headroom[0]
    assert (fullest.gpu, round(fullest.free / MIB)) == (2, CARD - 60_700)


def test_a_full_pool_is_a_problem_and_growth_only_a_suspicion():
    tight = glance(healthy_with(pool("host", 1400, on_host(RANK, 1390))))
    growing = glance(healthy_with(pool("host", 4000, on_host(RANK, training(leak=20)))))
    assert (tight.verdict, tight.findings[0].code) == ("problem", "tight-fit")
    assert (growing.verdict, growing.findings[0].code) == ("unclear", "memory-leak")
    assert tight.findings[0].command == growing.findings[0].command == f"gpudoctor why-oom {RANK}"


@pytest.mark.parametrize(
    ("load", "shared", "verdict"),
    [(95, False, "nothing-found"), (20, False, "unclear"), (20, True, "nothing-found")],
)
def test_idle_gpus_are_a_suspicion_if_the_figure_is_the_jobs_own(load, shared, verdict):
    job = ANSWERS[HEALTHY].evidence()
    job.nodes[0].rank_gpus = [RankGpu(pid=RANK, index=0, shared=shared, loads=[(0, load), (3, load)])]
    result = glance(job)
    assert (result.verdict, result.jobs[0].gpu_busy) == (verdict, None if shared else load / 100)


def test_what_could_not_be_seen_is_never_fine():
    gap = Gap("other users' jobs", "/proc is mounted with hidepid", "run as root")
    job, unknown = ANSWERS[HEALTHY].evidence(), Check.of("xids", "", gaps=[gap])
    assert glance(gaps=[gap]).verdict == glance(job, checks=[unknown]).verdict == "unclear"
    assert glance(job, checks=[unknown], scope=Scope(RANK)).verdict == "nothing-found"


def test_with_no_job_and_no_gpu_it_gives_three_examples():
    unread = Check.of("xids", "", gaps=[Gap("the kernel log", "it cannot be read", "run as root")])
    result = glance(checks=[Check.of("driver", "none", kind="no-gpu"), unread])
    text = shown(print_glance, result, False)
    assert result.exit_status == 0 and text.startswith("NO JOB") and text.count(" gpudoctor ") == 3


def test_the_chain_keeps_its_shape():
    for name in ("faults/gloo_ddp_01_child", "demo/stuck_compiler", "demo/silent_server"):
        report = judge(ANSWERS[name].evidence())
        text = shown(print_report, report)
        chain = text.split("\n\n")[1].splitlines()
        assert [line.lstrip()[:5] for line in chain if "victim" in line] == ["rank "]
        for source in filter(None, (link.source for link in report.chain)):
            [line] = [line.strip() for line in chain if source[:20] in line]
            assert line in (source, f"{source[: len(line) - 3]}...")
        assert "c10d" not in text


def test_a_plain_script_is_not_called_a_rank():
    report = judge(ANSWERS["plain/lock_of_killed_worker"].evidence())
    assert "rank" not in shown(print_report, report)
    assert report.culprit_ranks == [0]


def test_nobody_is_sent_to_nodes_that_were_already_seen():
    job = without_rank(ANSWERS["demo/silent_server"].evidence(), 1)
    assert "--hosts" in judge(job).findings[0].commands[0]
    job.gaps.append(Gap("n2", "no training process runs there", "see its log", NO_JOB_THERE))
    finding = judge(job).findings[0]
    assert "gpudoctor explain" in finding.remedy and not finding.commands
