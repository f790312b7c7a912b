"""The rules, on simulated jobs whose true loss is known."""

import random

import pytest

from gpudoctor.diagnose.verdict.judge import judge
from gpudoctor.diagnose.verdict.pace import speed_in_files
from gpudoctor.diagnose.verdict.speed import judge_speed
from gpudoctor.model.profile import Neighbour, Quota, QuotaSample
from gpudoctor.model.stacks import Frame
from tests.support.simulated_job import (
    AUGMENT,
    FORWARD,
    IN_BACKWARD,
    IN_LOADER,
    IN_POST,
    IN_SAVE,
    IN_UNKNOWN_LIBRARY,
    MAIN,
    START,
    Call,
    Work,
    as_dumps,
    line,
    simulate,
)

SEEDS = range(5)


def unlucky(step, ranks=3):
    return random.Random(step).randrange(ranks)


def healthy(rank, step):
    return [Work(AUGMENT, 0.05), Work(FORWARD, 0.15), Call()]


def slow_rank(rank, step):
    return [Work(AUGMENT, 0.2 if rank == 1 else 0.05), Work(FORWARD, 0.15), Call()]


def uneven(rank, step):
    return [Work(AUGMENT, 0.05), Work(FORWARD, 0.45 if rank == unlucky(step) else 0.15), Call()]


def one_loader(rank, step):
    return [Work(IN_LOADER, 0.2 * (rank == 2)), *healthy(rank, step)]


def all_loaders(rank, step):
    return [Work(IN_LOADER, 0.2), *healthy(rank, step)]


def collections(rank, step):
    return [Work(AUGMENT, 0.3 * (rank == unlucky(step)), collecting=True), *healthy(rank, step)]


def checkpoints(rank, step):
    return [Work(IN_SAVE, 1.0 * (rank == 0 and step % 8 == 0)), *healthy(rank, step)]


def one_logger(rank, step):
    return [Work(IN_POST, 0.2 * (rank == 0), blocker="socket"), *healthy(rank, step)]


def all_loggers(rank, step):
    return [Work(IN_POST, 0.2, blocker="socket"), *healthy(rank, step)]


def starved(rank, step):
    return [Work(AUGMENT, 0.05), Work(FORWARD, 0.15, queued=0.2 * (rank == 1)), Call()]


def report_on(*arguments, **options):
    return judge_speed(simulate(*arguments, **options)).report


def answer(report):
    return report.verdict, report.cause, report.culprit_ranks


def first_line(report):
    return report.hot_spots[0].function if report.hot_spots else None


@pytest.mark.parametrize("recorder", [True, False], ids=["recorder", "stacks"])
@pytest.mark.parametrize(
    ("step_of", "cause", "culprits", "function", "loss"),
    [
        (slow_rank, "slow-rank", [1], "augment", 0.15 / 0.35),
        (uneven, "uneven-work", [], "forward", 0.6),
        (one_loader, "input-bound", [2], "fetch", 0.5),
        (all_loaders, "input-bound", [], "fetch", 0.5),
        (one_logger, "blocking-call", [0], "post", 0.5),
        (all_loggers, "blocking-call", [], "post", 0.5),
        (collections, "gc-pauses", [], "augment", 0.6),
        (checkpoints, "slow-checkpoint", [0], "keep", 1 / 2.6),
    ],
)
def test_each_cause_gets_its_ranks_line_and_loss(step_of, cause, culprits, function, loss, recorder):
    reports = [report_on(step_of, seed=seed, recorder=recorder) for seed in SEEDS]
    for report in reports:
        assert (*answer(report), first_line(report)) == ("slow", cause, culprits, function)
        assert report.lost_share == pytest.approx(loss, abs=0.05 if recorder else 0.1)


@pytest.mark.parametrize("recorder", [True, False], ids=["recorder", "stacks"])
@pytest.mark.parametrize("ranks", [1, 2, 8, 64])
def test_a_healthy_job_is_fine(ranks, recorder):
    for seed in SEEDS[: 1 if ranks > 8 else None]:
        report = report_on(healthy, ranks, seed=seed, recorder=recorder)
        assert answer(report) == ("fine", None, [])
        assert report.step_seconds == pytest.approx(0.2, rel=0.15 if recorder else 0.3)
    assert [one.function for one in report.time_spent[:2]] == ["forward", "augment"]


def test_a_loss_under_a_tenth_is_fine():
    report = report_on(lambda rank, step: [Work(FORWARD, 0.215 if rank else 0.2), Call()], 2)
    assert answer(report) == ("fine", None, [])
    assert report.lost_share == pytest.approx(0.07, abs=0.01)


def test_the_table_has_each_ranks_shares_and_how_often_it_was_last():
    rows = report_on(one_loader).ranks
    assert [row.last for row in rows] == [0, 0, 1]
    assert [row.input for row in rows] == pytest.approx([0, 0, 0.5], abs=0.07)
    assert [row.collective for row in rows] == pytest.approx([0.5, 0.5, 0], abs=0.07)


@pytest.mark.parametrize("blocks", [True, False], ids=["blocking", "overlapping"])
def test_lateness_at_many_calls_counts_once_unless_each_blocks(blocks):
    def step_of(rank, step):
        late = 0.03 * (rank == 1)
        layers = [
            [Work(FORWARD, 0.06 + late * (blocks or not layer)), Call(layer, blocks or layer == 2)]
            for layer in range(3)
        ]
        return [action for layer in layers for action in layer]

    report = report_on(step_of)
    assert answer(report) == ("slow", "slow-rank", [1])
    assert report.lost_share == pytest.approx(1 / 3 if blocks else 1 / 7, abs=0.02)
    assert report.step_seconds == pytest.approx(0.27 if blocks else 0.21, abs=0.01)


def test_the_step_is_found_among_calls_that_are_alike_and_calls_for_logging():
    def step_of(rank, step):
        layers = [action for _ in range(12) for action in (Work(FORWARD, 0.005), Call())]
        return [Work(AUGMENT, 0.1), *layers, *([Call(1)] if step % 10 == 0 else [])]

    assert report_on(step_of).step_seconds == pytest.approx(0.17, abs=0.01)


def test_a_rank_that_only_passes_lateness_on_is_no_culprit():
    def step_of(rank, step):
        return [Work(AUGMENT, 0.3 if rank == 5 else 0.1), Call(group_size=2), Work(FORWARD, 0.1), Call()]

    report = report_on(step_of, 8)
    assert (*answer(report), report.lost_share) == ("slow", "slow-rank", [5], pytest.approx(0.5, abs=0.02))


def test_two_slow_ranks_are_both_named():
    report = report_on(lambda rank, step: [Work(AUGMENT, {1: 0.3, 6: 0.25}.get(rank, 0.1)), Call()], 8)
    assert answer(report) == ("slow", "slow-rank", [1, 6])


def test_ranks_that_take_turns_are_not_named_though_a_third_is_never_late():
    report = report_on(lambda rank, step: [Work(FORWARD, 0.3 if rank == unlucky(step, 2) else 0.1), Call()])
    assert answer(report) == ("slow", "uneven-work", [])


def test_a_rank_that_is_slow_inside_backward_is_found_without_a_line():
    report = report_on(
        lambda rank, step: [
            Work(IN_BACKWARD, 0.3 if rank else 0.2),
            Call(stack=IN_BACKWARD),
            Work(FORWARD, 0.05),
        ],
        2,
    )
    assert (*answer(report), report.hot_spots) == ("slow", "slow-rank", [1], [])
    assert "profiler" in report.findings[0].remedy


def test_an_unknown_library_gives_the_right_suspect_and_no_verdict():
    def step_of(rank, step):
        return [*slow_rank(rank, step)[:-1], Call(stack=IN_UNKNOWN_LIBRARY)]

    report = report_on(step_of, recorder=False)
    assert (*answer(report), first_line(report)) == ("unclear", "slow-rank", [1], "augment")
    assert answer(report_on(step_of)) == ("slow", "slow-rank", [1])


def test_too_few_steps_are_unclear_and_ask_for_a_longer_look():
    report = report_on(lambda rank, step: [Work(AUGMENT, 3.5 if rank else 1.0), Call()], 2)
    assert (report.verdict, report.lost_share) == ("unclear", None)
    assert report.findings[0].commands[-1].startswith("gpudoctor why-slow 100 --window ")


def test_one_checkpoint_says_nothing_of_how_often_they_come():
    report = report_on(
        lambda rank, step: [Work(IN_SAVE, 4.0 * (rank == 0 and step == 25)), *healthy(rank, step)]
    )
    assert answer(report)[:2] == ("unclear", "slow-checkpoint")


def test_ranks_that_were_not_seen_are_not_called_fine():
    evidence = simulate(healthy)
    evidence.world_size = 16
    assert judge_speed(evidence).report.verdict == "unclear"


def test_without_stacks_a_straggler_still_shows_but_nothing_is_fine():
    for step_of, expected in ((slow_rank, ("slow", "slow-rank", [1])), (all_loaders, ("unclear", None, []))):
        evidence = simulate(step_of)
        for member in evidence.members:
            member.threads[0].series = None
        assert answer(judge_speed(evidence).report) == expected


def test_a_starved_rank_is_named_only_if_it_is_placed_apart():
    evidence = simulate(starved)
    assert answer(judge_speed(evidence).report) == ("slow", "cpu-starved", [])

    scheduling = evidence.members[1].profile.scheduling
    scheduling.cpus = [3]
    evidence.nodes[0].neighbours = [
        Neighbour(pid=7, name="elsewhere", cpu_seconds=10, cpus=[0]),
        Neighbour(pid=8, name="gzip", cpu_seconds=6, cpus=[3]),
    ]
    report = judge_speed(evidence).report
    assert (*answer(report), report.lost_share) == ("slow", "cpu-starved", [1], pytest.approx(0.5, abs=0.02))
    assert "gzip (pid 8)" in report.findings[0].remedy
    assert "elsewhere" not in str(report.findings[0])

    scheduling.quota = Quota(
        cgroup="/pod", cpus=0.5, samples=[QuotaSample(0, 0, 0, 0), QuotaSample(10, 100, 90, 5)]
    )
    assert "CPU limit" in judge_speed(evidence).report.findings[0].remedy


@pytest.mark.parametrize(("on_peers", "lost"), [(0.03, 0.2), (0.1, 0.1)], ids=["a little", "much"])
def test_a_starved_rank_answers_for_its_peers_queueing_only_where_that_is_slight(on_peers, lost):
    evidence = simulate(lambda rank, _: [Work(FORWARD, 0.2, queued=0.2 if rank == 1 else on_peers), Call()])
    evidence.members[1].profile.scheduling.cpus = [3]
    report = judge_speed(evidence).report
    assert answer(report) == ("slow", "cpu-starved", [1])
    assert report.lost_share == pytest.approx(lost / 0.4, abs=0.02)


@pytest.mark.parametrize("recorder", [True, False], ids=["recorder", "stacks"])
def test_load_on_every_rank_accuses_none(recorder):
    for seed in SEEDS:
        chance = random.Random(seed)
        report = report_on(
            lambda *_, chance=chance: [Work(FORWARD, 0.1, queued=chance.expovariate(15)), Call()],
            seed=seed,
            recorder=recorder,
        )
        assert answer(report) == ("slow", "cpu-starved", [])


@pytest.mark.parametrize("clocks", [[0, 0.08, 0], [0, -0.08, 0.03], [3600, 0, -5]])
def test_clocks_that_disagree_change_no_answer(clocks):
    for seed in SEEDS:
        assert answer(report_on(healthy, clocks=clocks, seed=seed)) == ("fine", None, [])
        assert answer(report_on(uneven, clocks=clocks, seed=seed)) == ("slow", "uneven-work", [])
        report = report_on(slow_rank, clocks=clocks, seed=seed)
        assert answer(report) == ("slow", "slow-rank", [1])
        assert report.lost_share == pytest.approx(0.15 / 0.35, abs=0.08)


def explain_dumps(step_of, **options):
    dumps = as_dumps(simulate(step_of, seconds=30, **options))
    return [answer(judged.report) for judged in speed_in_files(judge(dumps), [dumps])]


def test_dumps_tell_a_straggler_from_a_clock():
    for seed in SEEDS:
        assert explain_dumps(healthy, seed=seed) == []
        assert explain_dumps(slow_rank, seed=seed) == [("slow", "slow-rank", [1])]
        assert explain_dumps(uneven, seed=seed) == [("slow", "uneven-work", [])]
        assert explain_dumps(healthy, seed=seed, clocks=[0, 0.08, 0]) == [("unclear", None, [])]
        assert explain_dumps(healthy, seed=seed, clocks=[0, 40, 0]) == []


def test_a_rank_that_is_late_now_and_then_is_named_amid_noise():
    def step_of(rank, step):
        return [Work(IN_SAVE, 0.4 * (rank == 2 and step % 6 == 0)), *healthy(rank, step)]

    for seed in SEEDS:
        assert answer(report_on(step_of, seed=seed, jitter=0.15)) == ("slow", "slow-checkpoint", [2])


def seen(report):
    return " ".join(report.findings[0].evidence)


@pytest.mark.parametrize("stack", [AUGMENT, IN_SAVE], ids=["a line", "a checkpoint"])
def test_a_delay_at_every_nth_step_is_said_to_be(stack):
    def step_of(rank, step):
        return [Work(stack, 1.0 * (rank == 0 and step % 8 == 0)), Work(FORWARD, 0.2), Call()]

    for seed in SEEDS:
        evidence = simulate(step_of, seed=seed)
        thread = evidence.members[0].threads[0]
        steps = evidence.tracks[0].enqueued - evidence.tracks[0].earlier[0].enqueued
        thread.series.facts = [(START, {"step": "0"})]
        thread.facts, thread.seen_at = {"step": str(steps)}, [START + 10]
        report = judge_speed(evidence).report
        assert (report.verdict, report.culprit_ranks) == ("slow", [0])
        assert "once in 8 steps" in seen(report)
    always = report_on(lambda *_: [Work(IN_LOADER, 0.8), Work(FORWARD, 0.01), Call()], seed=3)
    assert "once in" not in seen(always) + seen(report_on(slow_rank)) + seen(report_on(all_loaders))


def test_losses_that_are_the_same_seconds_are_said_to_overlap():
    together = report_on(lambda *_: [Work(IN_LOADER, 0.1, queued=0.1), Work(FORWARD, 0.2), Call()])
    assert [one.code for one in together.findings] == ["input-bound", "cpu-starved"]
    assert "overlaps" in together.findings[1].summary

    apart = report_on(lambda rank, step: [Work(IN_POST, 0.1, blocker="file"), *all_loaders(rank, step)])
    assert [one.code for one in apart.findings] == ["input-bound", "blocking-call"]
    assert "overlaps" not in apart.findings[1].summary


def test_quick_steps_do_not_spread_a_wait_for_input_over_other_lines():
    def step_of(rank, step):
        return [Work(IN_LOADER, 0.008, blocker="pipe"), Work(FORWARD, 0.006, computes=True)]

    for seed in SEEDS:
        report = report_on(step_of, 1, seed=seed, jitter=0.2)
        assert [one.code for one in report.findings] == ["input-bound"]
        assert {one.function: one.blocked for one in report.time_spent} == {"fetch": True, "forward": False}


def test_a_history_that_ended_before_the_look_is_not_the_present():
    def step_of(rank, step):
        if step < 11:
            return [Work(AUGMENT, 0.2 if rank else 0.05), Call()]
        return [Work(AUGMENT, 0.05), Work(FORWARD, 0.15), Call(stack=IN_UNKNOWN_LIBRARY)]

    evidence = simulate(step_of, 2)
    for track in evidence.tracks:  # As if the later steps were a replayed graph.
        track.history, track.call_kinds = track.history[:11], track.call_kinds[:11]
        track.enqueued = track.earlier[0].enqueued = 11
    assert answer(judge_speed(evidence).report) == ("fine", None, [])


def test_time_under_a_framework_is_divided_by_phase():
    def in_trainer(*functions):
        trainer = "/venv/lib/python3.11/site-packages/transformers/trainer.py"
        return (*(Frame(function, trainer, 1) for function in (*functions, "train")), MAIN)

    def step_of(rank, step):
        return [
            Work(in_trainer("compute_loss", "training_step"), 0.1, computes=True),
            Work(in_trainer("compute_loss", "evaluate", "_maybe_log_save_evaluate"), 0.05, computes=True),
            Work(in_trainer("log", "_maybe_log_save_evaluate"), 0.25, blocker="socket"),
        ]

    report = report_on(step_of, 1)
    assert (report.cause, report.hot_spots[0].phase) == ("blocking-call", "logging")
    assert [one.phase for one in report.time_spent] == ["logging", "the forward pass", "evaluation"]


def test_a_model_is_one_function_under_each_of_its_callers():
    def in_model(layer, caller):
        return (Frame("forward", "/job/model.py", layer), Frame("forward", "/job/model.py", 99), *caller)

    def step_of(rank, step):
        callers = ((line("estimate_loss", 5), 0.03), ((MAIN,), 0.01))
        return [
            Work(in_model(layer, one), each, computes=True) for one, each in callers for layer in range(8)
        ]

    first, second = report_on(step_of, 1).time_spent
    assert (first.caller, first.line, first.share) == ("estimate_loss", 99, pytest.approx(0.75, abs=0.06))
    assert (second.function, second.caller, second.blocked) == ("forward", None, False)


def test_the_page_counts_a_functions_stacks_as_one():
    def evaluates(rank, step):
        leaves = (Frame(name, "/venv/lib/python3.11/site-packages/acme/ops.py", 1) for name in "abc")
        seconds = 0.05 if rank == 1 else 0.0
        parts = [Work((leaf, *line("estimate_loss", 30 + n)), seconds) for n, leaf in enumerate(leaves)]
        return [*parts, *healthy(rank, step)]

    first = judge_speed(simulate(evaluates)).detail.stacks[0]
    assert first.frames == [Frame("estimate_loss", "/job/train.py"), MAIN]
    assert (first.late, first.rest) == (pytest.approx(0.15 / 0.35, abs=0.1), 0.0)
