"""The model of time, on simulated jobs whose CPUs run ahead of their GPUs. The habits are drawn at random."""

import random
from typing import NamedTuple

import pytest

from gpudoctor.diagnose.verdict.judge import judge
from gpudoctor.diagnose.verdict.pace import add_paces, speed_in_files
from gpudoctor.diagnose.verdict.speed import judge_speed
from gpudoctor.render.slowness import step_text
from tests.support.simulated_job import (
    AUGMENT,
    IN_COPY,
    IN_LOADER,
    IN_POST,
    IN_SAVE,
    IN_SYNC,
    Call,
    Kernels,
    Sync,
    Work,
    as_dumps,
    line,
    simulate,
    true_step,
)

SEEDS = range(20)
CAPPED = {"clock": 1500, "limits": ["power-cap"], "power_limit": 700, "default_power_limit": 700}
FLAT_OUT = {"clock": 1980, "power_limit": 700, "default_power_limit": 700, "link_width": 16}
HOT = {"clock": 990, "limits": ["heat"]}


class Loop(NamedTuple):
    ranks: int = 2
    kernels: float = 0.3
    copies: bool = False  # Its copy to the GPU blocks.
    loggers: str = "none"  # Which ranks fetch the loss: none, first or all.
    fetch: tuple = IN_SYNC
    accumulation: int = 1
    hidden: Work = Work(AUGMENT, 0.0)  # What the CPU does while the step's last kernels run.
    recorder: bool = True

    def steps(self, fault=lambda rank, step: Work(AUGMENT, 0.0), speed=lambda rank: 1.0):
        def step_of(rank, step):
            part = [Sync(IN_COPY, self.copies), Kernels(self.kernels / self.accumulation / speed(rank))]
            logs = self.loggers == "all" or (self.loggers == "first" and rank == 0)
            return [*part * self.accumulation, Call(), self.hidden, Sync(self.fetch, logs), fault(rank, step)]

        return step_of

    def report(self, step_of, **options):
        return judge_speed(simulate(step_of, self.ranks, recorder=self.recorder, **options)).report

    def loss_of(self, step_of):
        return 1 - true_step(self.steps(), self.ranks) / true_step(step_of, self.ranks)


def draw_loop(seed, ranks=(1, 2, 3, 8)):
    chance = random.Random(seed)
    return Loop(
        ranks=chance.choice(ranks),
        kernels=chance.uniform(0.15, 0.4),
        copies=chance.random() < 0.5,
        loggers=chance.choice(["none", "first", "all"]),
        fetch=chance.choice([IN_SYNC, line("show", 72)]),  # We know the first for a wait, and not the second.
        accumulation=chance.choice([1, 1, 2]),
        recorder=chance.random() < 0.7,
    )


def answer(report):
    return report.verdict, report.cause, report.culprit_ranks


def test_where_the_cpu_blocks_and_what_it_does_meanwhile_change_nothing_while_the_gpus_are_busy():
    for seed in SEEDS:
        loop = draw_loop(seed)
        seconds = 0.7 * loop.kernels / loop.accumulation
        kinds = [
            Work(IN_LOADER, seconds),
            Work(IN_POST, seconds, blocker="socket"),
            Work(AUGMENT, seconds, computes=True),
            Work(AUGMENT, seconds, collecting=True),
            Work(AUGMENT, seconds / 2, queued=seconds / 2),
        ]
        loop = loop._replace(hidden=kinds[seed % len(kinds)])
        report = loop.report(loop.steps(), seed=seed)
        assert answer(report) == ("fine", None, []), loop
        assert report.gpu_busy > 0.95
        assert report.time_spent


@pytest.mark.parametrize(
    ("work", "cause", "function"),
    [
        (Work(AUGMENT, 0.0), "slow-rank", "augment"),
        (Work(IN_LOADER, 0.0), "input-bound", "fetch"),
        (Work(IN_POST, 0.0, blocker="file"), "blocking-call", "post"),
        (Work(AUGMENT, 0.0, collecting=True), "gc-pauses", "augment"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_ranks_delay_costs_what_its_gpu_stands_idle(work, cause, function):
    for seed in SEEDS[:15]:
        loop = draw_loop(seed, ranks=(2, 3, 8))
        late = seed % loop.ranks
        step_of = loop.steps(lambda rank, _: work._replace(seconds=1.6 * loop.kernels * (rank == late)))  # noqa: B023
        report = loop.report(step_of, seed=seed)
        assert answer(report) == ("slow", cause, [late]), loop
        assert report.lost_share == pytest.approx(loop.loss_of(step_of), abs=0.06), loop
        assert function in [spot.function for spot in report.hot_spots], loop


@pytest.mark.parametrize(
    ("work", "cause"),
    [(Work(IN_LOADER, 0.0), "input-bound"), (Work(IN_POST, 0.0, blocker="socket"), "blocking-call")],
)
def test_a_delay_that_all_ranks_share_is_a_loss_with_no_culprit(work, cause):
    for seed in SEEDS[:20]:
        loop = draw_loop(seed)
        step_of = loop.steps(lambda *_: work._replace(seconds=1.6 * loop.kernels))  # noqa: B023
        report = loop.report(step_of, seed=seed)
        assert answer(report) == ("slow", cause, []), loop
        assert report.lost_share == pytest.approx(loop.loss_of(step_of), abs=0.07), loop


@pytest.mark.parametrize(("stack", "cause"), [(IN_SAVE, "slow-checkpoint"), (AUGMENT, "slow-rank")])
def test_a_pause_now_and_then_is_not_put_down_to_the_input_that_hides_in_every_step(stack, cause):
    for seed in SEEDS[:15]:
        loop = draw_loop(seed, ranks=(2, 3))._replace(
            kernels=0.15, accumulation=1, hidden=Work(IN_LOADER, 0.08)
        )
        step_of = loop.steps(lambda rank, step: Work(stack, 1.3 * (rank == 0 and step % 9 == 0)))
        report = loop.report(step_of, seed=seed)
        assert answer(report) == ("slow", cause, [0]), loop
        assert report.lost_share == pytest.approx(loop.loss_of(step_of), abs=0.1), loop
        assert len(report.findings) == 1, loop


def test_of_two_waits_only_the_one_that_leaves_the_gpu_idle_is_lost():
    loop = Loop(ranks=1, loggers="all", hidden=Work(IN_LOADER, 0.2))
    for seed in SEEDS[:10]:
        report = loop.report(loop.steps(lambda *_: Work(IN_POST, 0.12, blocker="socket")), seed=seed)
        assert [one.code for one in report.findings] == ["blocking-call"]
        assert report.lost_share == pytest.approx(0.12 / 0.42, abs=0.05)


def test_a_rank_that_alone_waits_for_its_gpu_is_late_by_what_the_others_hide():
    loop = Loop(ranks=3, loggers="first")
    report = loop.report(loop.steps(lambda *_: Work(AUGMENT, 0.2, computes=True)))
    assert (*answer(report), report.lost_share) == ("slow", "slow-rank", [0], pytest.approx(0.4, abs=0.04))
    assert (report.hot_spots[0].function, "less often" in report.findings[0].remedy) == ("report", True)


def test_ranks_that_take_turns_to_pause_each_add_their_idle_time():
    loop = Loop(ranks=3, loggers="all")
    step_of = loop.steps(
        lambda rank, step: Work(AUGMENT, 0.3 * (rank == random.Random(step).randrange(3)), collecting=True)
    )
    report = loop.report(step_of)
    assert (*answer(report), report.lost_share) == ("slow", "gc-pauses", [], pytest.approx(0.5, abs=0.06))


def test_a_wait_on_the_cpu_idles_every_gpu_and_blames_only_the_late_rank():
    def step_of(rank, step):
        return [Kernels(0.2), Sync(), Work(AUGMENT, 0.2 * (rank == 1)), Call(on_cpu=True)]

    report = Loop(ranks=3).report(step_of)
    assert (*answer(report), report.lost_share) == ("slow", "slow-rank", [1], pytest.approx(0.5, abs=0.05))

    def unequal_kernels(rank, step):
        return [Kernels(0.4 if rank == 1 else 0.2), Sync(), Call(on_cpu=True)]

    report = Loop(ranks=3).report(unequal_kernels)
    assert answer(report) == ("unclear", None, [])
    assert report.headline.startswith("the GPU of rank 1 is busy")


@pytest.mark.parametrize("heavy", [0.2, 0.4])
def test_fine_says_that_it_does_not_cover_a_rank_with_more_gpu_work(heavy):
    def step_of(rank, step):
        return [Kernels(heavy if rank == 1 else 0.2), Call(), Sync()]

    report = Loop(ranks=3).report(step_of)
    assert answer(report) == ("fine", None, [])
    assert "NCCL cannot be seen" in report.headline
    assert "more work" in report.gaps[0].what and "torch.profiler" in report.gaps[0].fix
    assert Loop(ranks=1).report(step_of).gaps == []


@pytest.mark.parametrize(("seconds", "windows"), [(200, ["600"]), (600, [])])
def test_a_longer_look_is_advised_only_if_there_is_one(seconds, windows):
    def step_of(rank, step):
        return [Work(AUGMENT, seconds / 3.5), Call()]

    finding = Loop().report(step_of, seconds=seconds, rate=1).findings[0]
    assert [command.split()[-1] for command in finding.commands if "--window" in command] == windows
    assert ("look for longer" in finding.remedy.lower()) == bool(windows)


def test_a_gpu_that_is_mostly_idle_is_not_cleared():
    loop = Loop(ranks=1, kernels=0.1, loggers="all")
    report = loop.report(loop.steps(lambda *_: Work(AUGMENT, 0.3, computes=True)))
    assert answer(report) == ("unclear", None, [])
    assert (report.time_spent[0].function, report.gpu_busy) == ("augment", pytest.approx(0.25, abs=0.04))


def test_no_step_would_take_no_time():
    loop = Loop(ranks=1, kernels=0.001)
    report = loop.report(loop.steps(lambda *_: Work(IN_LOADER, 0.5)))
    report.step_seconds = 0.5
    assert (report.cause, "would take" in step_text(report)) == ("input-bound", False)


@pytest.mark.parametrize("hide", ["unlisted", "shared", "mig"])
def test_without_a_figure_for_a_gpu_nothing_is_blamed_or_cleared(hide):
    loop = Loop(copies=True, loggers="first")
    for step_of in (loop.steps(), loop.steps(lambda rank, _: Work(IN_LOADER, 0.6 * rank))):
        evidence = simulate(step_of, loop.ranks)
        gpus = evidence.nodes[0].rank_gpus
        if hide == "unlisted":
            gpus.pop()
        elif hide == "shared":
            gpus[1].shared = True
        else:
            gpus[1].loads = []
        report = judge_speed(evidence).report
        assert (*answer(report), report.lost_share) == ("unclear", None, [], None)
        assert report.time_spent and report.ranks[1].input is not None
        assert [gap.what for gap in report.gaps] == ["how busy the GPU of rank 1 is"]


def test_late_collectives_alone_accuse_nobody_on_gpus():
    def step_of(rank, step):
        return [Kernels(0.3), Sync(waits=rank == 0), Call(), Sync(IN_COPY)]

    evidence = simulate(step_of, 2, seconds=30)
    report = judge(evidence)
    add_paces([report], [evidence])
    assert (report.verdict, report.findings) == ("progressing", [])

    dumps = as_dumps(evidence)
    for track in dumps.tracks:  # Level calls at the start show that the clocks agree.
        track.history[:3] = dumps.tracks[0].history[:3]
    [judged] = speed_in_files(judge(dumps), [dumps])
    assert answer(judged.report) == ("unclear", None, [])
    assert "the collectives of rank 0" in judged.report.findings[0].evidence[0]


def test_a_gpu_at_half_speed_costs_half_the_time_wherever_the_cpus_wait():
    for seed in SEEDS[:15]:
        loop = draw_loop(seed)
        hot = seed % loop.ranks
        speeds = [HOT if rank == hot else FLAT_OUT for rank in range(loop.ranks)]
        step_of = loop.steps(speed=lambda rank: 0.5 if rank == hot else 1.0)  # noqa: B023
        report = loop.report(step_of, seed=seed, speeds=speeds)
        assert answer(report) == ("slow", "gpu-throttled", [hot]), loop
        assert report.lost_share == pytest.approx(0.5, abs=0.03)
        assert "cooling" in report.findings[0].remedy


@pytest.mark.parametrize(
    ("speeds", "verdict", "culprits"),
    [
        ([CAPPED, CAPPED], "fine", []),
        ([FLAT_OUT, CAPPED], "fine", []),  # The GPU with the most work is the one at its cap.
        ([CAPPED | {"clock": 950}], "fine", []),  # As a 70 W card is.
        ([FLAT_OUT, {"clock": 1500, "limits": ["power-cap"]}], "fine", []),
        ([FLAT_OUT, CAPPED | {"clock": 950}], "unclear", []),
        ([CAPPED, CAPPED | {"clock": 1200, "power_limit": 400}], "slow", [1]),
        ([CAPPED | {"clock": 950, "power_limit": 300}], "slow", [0]),
        ([HOT, HOT], "slow", [0, 1]),
        ([FLAT_OUT, {"clock": 990}], "slow", [1]),  # A locked clock may give no reason.
        ([{"clock": 990, "limits": ["clock-setting"]}] * 2, "slow", [0, 1]),
    ],
)
def test_which_low_clocks_are_faults(speeds, verdict, culprits):
    loop = Loop(ranks=len(speeds), loggers="all")
    report = loop.report(loop.steps(), speeds=speeds)
    assert (report.verdict, report.culprit_ranks) == (verdict, culprits)


def test_a_power_cap_does_not_take_the_blame_from_a_late_rank():
    loop = Loop(loggers="all")
    step_of = loop.steps(lambda rank, _: Work(AUGMENT, 0.3 * rank))
    assert answer(loop.report(step_of, speeds=[FLAT_OUT, CAPPED])) == ("slow", "slow-rank", [1])
    assert answer(loop.report(step_of, speeds=[FLAT_OUT, {"clock": 345}])) == ("slow", "slow-rank", [1])


def test_a_narrow_link_is_the_cause_only_if_its_rank_is_late():
    loop, speeds = Loop(loggers="all"), [FLAT_OUT, FLAT_OUT | {"link_width": 4}]
    report = loop.report(loop.steps(lambda rank, _: Work(IN_COPY, 0.3 * rank, computes=True)), speeds=speeds)
    assert (*answer(report), "reseated" in report.findings[0].remedy) == ("slow", "gpu-throttled", [1], True)
    report = loop.report(loop.steps(), speeds=speeds)
    assert (report.verdict, report.findings[1].code) == ("fine", "gpu-throttled")


@pytest.mark.parametrize(("ranks", "recorder"), [(1, False), (2, True), (2, False)])
def test_a_job_that_stops_in_its_usual_wait_is_not_fine_though_its_gpus_are_busy(ranks, recorder):
    def step_of(rank, step):
        return [Work(AUGMENT, 0.06, computes=True), Kernels(0.14 if step < 45 else 60), Call(), Sync()]

    evidence = simulate(step_of, ranks, recorder=recorder)
    report = judge_speed(evidence).report
    assert (report.verdict, report.step_seconds) == ("unclear", None)
    assert report.headline.startswith("the job stopped during the look")
    assert report.stalled_seconds == pytest.approx(3.7, abs=0.5)
