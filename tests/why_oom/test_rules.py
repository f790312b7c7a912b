"""The verdict on memory, from constructed evidence."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpudoctor.diagnose.verdict.memory import judge_memory
from gpudoctor.model.curves import Point
from gpudoctor.model.evidence import Node
from gpudoctor.model.findings import Gap
from gpudoctor.model.memory import ALLOCATOR, Bound, Share, Stranger
from tests.support.memory_looks import (
    CARD,
    CONTEXT,
    MIB,
    container,
    curve,
    look,
    on_gpu,
    on_host,
    pool,
    training,
)


def judged(*pools, **more):
    return judge_memory(look(*pools, **more)).report


def answer(report):
    return report.verdict, report.cause, report.pool, report.culprit_ranks


def host(*shares, limit=8000, **fields):
    return pool("host", limit, *shares, cgroup="/job", **fields)


def gpu(*shares, index=0, **fields):
    return pool("gpu", CARD, *shares, gpu=index, **fields)


steps = st.floats(0.03, 2.0)
phases = st.floats(0, 1)


@given(step=steps, teeth=st.floats(0, 30_000), leak=st.floats(1, 200), phase=phases)
def test_a_leak_shows_under_teeth_of_any_size(step, teeth, leak, phase):
    leaky = on_gpu(20, training(step, teeth, leak, phase=phase))
    report = judged(gpu(on_gpu(10, training(step, teeth, phase=phase))), gpu(leaky, index=1))
    assert answer(report) == ("growing", "memory-leak", "gpu", [2])
    assert report.bytes_per_second == pytest.approx(leak * MIB, rel=0.2)
    true_seconds = (CARD - CONTEXT - 1000 - teeth) / leak - 10
    soonest, last = report.seconds_left_range
    assert report.seconds_left == pytest.approx(true_seconds, rel=0.25)
    assert soonest < report.seconds_left < last
    assert report.pools[0].gpu == 1


@given(step=st.floats(0.03, 30), teeth=st.floats(0, 30_000), phase=phases)
def test_teeth_alone_are_never_growing(step, teeth, phase):
    assert judged(gpu(on_gpu(10, training(step, teeth, phase=phase)))).verdict != "growing"


@given(period=st.floats(0.5, 300), phase=phases, rate=st.floats(1, 20))
def test_a_buffer_that_has_been_flushed_before_is_never_growing(period, phase, rate):
    share = on_host(
        10, lambda at: 1000 + rate * ((at + phase * period) % period), earlier=1000 + rate * period
    )
    held = container(10, "pending", each=rate, per_second=1, length=round((10 + phase * period) % period))
    assert judged(host(share, limit=64_000), containers=[held]).verdict in ("fine", "unclear")


@pytest.mark.parametrize(
    ("amount", "verdict"),
    [
        (lambda at: 1000 + 50 * min(at, 6), "fine"),
        (lambda at: 1500 - 500 * math.exp(-at / 5), "unclear"),
        (lambda at: 1000 + 300 * (at > 5), "unclear"),
        (lambda at: 1000 + 50 * max(0, at - 6), "unclear"),
        (lambda at: 1000 + 5 * (at > 1.2) + 20 * min(3, max(0, at - 4)), "unclear"),
        (lambda at: 1000 + 0.2 * at, "fine"),
    ],
    ids=["levels off", "slows", "one step", "just began", "falters", "creeps"],
)
def test_growth_that_is_not_steady(amount, verdict):
    report = judged(host(on_host(10, amount)))
    assert report.verdict == verdict
    assert report.findings[0].commands == ["gpudoctor why-oom 10 --window 60"]


def test_a_leak_below_the_peak_of_the_start_is_known_by_its_past():
    share = on_host(10, training(leak=10), earlier=5000)
    assert judged(host(share), containers=[container(10, "kept", each=5)]).verdict == "growing"
    young = judged(host(share), containers=[container(10, "kept", each=5, length=60)])
    assert (young.verdict, young.cause) == ("unclear", "memory-leak")
    assert "`kept` was empty about 30 s ago" in young.findings[0].inferred[0]


def test_a_buffer_that_was_mapped_beforehand_is_in_doubt():
    assert judged(host(on_host(10, training(leak=10), mapped=curve(9000)))).verdict == "unclear"


@pytest.mark.parametrize(("most", "verdict", "has_end"), [(7100, "fine", False), (70_000, "growing", True)])
def test_a_bounded_cache_matters_only_if_its_bound_does_not_fit(most, verdict, has_end):
    report = judged(
        host(on_host(10, training(leak=10))), containers=[container(10, "cache", each=5, most=most)]
    )
    assert (report.verdict, report.seconds_left is not None) == (verdict, has_end)


def test_the_holder_is_the_container_whose_items_weigh_enough_in_that_pool():
    held = [
        container(10, "losses", each=0.0001, per_second=500),
        container(10, "copies", each=5),
        container(10, "handles", opaque=True),
        container(10, "outputs", each=5, on="gpu"),
    ]
    report = judged(gpu(on_gpu(10, training(leak=10))), containers=held)
    assert [holder.name for holder in report.holders] == ["outputs"]
    assert "`outputs`" in report.findings[0].remedy


def test_a_small_tensor_with_a_graph_can_hold_it_all():
    held = [container(10, "losses", each=0.0005, on="gpu", keeps_graphs=True)]
    report = judged(gpu(on_gpu(10, training(leak=100))), containers=held)
    assert (report.holders[0].keeps_graphs, report.holders[0].item_bytes) == (True, None)
    assert "loss.item()" in report.findings[0].remedy


def test_growth_is_called_native_only_where_the_objects_were_searched():
    evidence = look(host(on_host(10, training(leak=10))), containers=[container(10, "losses", each=0.0001)])
    report = judge_memory(evidence).report
    assert (report.verdict, report.holders) == ("growing", [])
    assert "probably native" in report.findings[0].inferred[0]
    evidence.nodes[0].memory.searched = []
    assert "were not searched" in judge_memory(evidence).report.findings[0].inferred[0]


def test_the_peak_stands_in_for_troughs_that_sampling_missed():
    share = on_gpu(10, training(teeth=9000, leak=20))
    tensors, chance = share.allocator.tensors, random.Random(0)
    tensors[:] = [Point(one.at, one.high - chance.randrange(4000 * MIB), one.high) for one in tensors]
    assert judged(gpu(share)).verdict != "growing"
    assert judged(gpu(share), containers=[container(10, "outputs", each=10, on="gpu")]).verdict == "growing"


def test_a_cache_that_grows_is_no_leak_but_growth_beside_it_is():
    assert judged(gpu(on_gpu(10, 1000, reserved=lambda at: 2000 + 500 * at))).verdict == "fine"
    share = on_gpu(10, 1000)
    share.held = curve(lambda at: 2000 + 20 * at)
    report = judged(gpu(share))
    assert report.verdict == "growing"
    assert "process groups" in report.findings[0].remedy


def test_a_workers_leak_is_its_ranks_and_one_that_has_exited_has_none():
    report = judged(host(on_host(10, 1000), on_host(20, 1000), on_host(21, training(leak=10))))
    assert answer(report) == ("growing", "memory-leak", "host", [2])
    assert report.headline.startswith("the workers of rank 2 keep 10 MiB more")
    gone = on_host(11, training(leak=10), seconds=6, age=None)
    assert judged(host(on_host(10, 1000), gone)).verdict == "fine"


@pytest.mark.parametrize(("limit", "seconds_left"), [(64_000, None), (4000, pytest.approx(60, rel=0.1))])
def test_workers_that_copy_have_a_ceiling(limit, seconds_left):
    shared = curve(lambda at: 1500 - 10 * at)[::8]
    family = host(*(on_host(pid, 2000, shared=shared) for pid in (10, 11, 12)), limit=limit)
    family.used = curve(lambda at: 1900 + 30 * at)
    report = judged(family)
    assert answer(report) == ("growing", "worker-copies", "host", [1])
    assert (report.ceiling, report.seconds_left) == (pytest.approx(4200 * MIB, rel=0.01), seconds_left)
    assert report.pools[0].parts["workers"] == pytest.approx(1200 * MIB, rel=0.01)


def test_files_in_shm_meet_the_hosts_limit_if_that_comes_first():
    files = pool("shm", 500_000, Share(pid=10, age=99, held=curve(training(leak=10, base=0))))
    report = judged(files, host(on_host(10, 1000), others=lambda at: 10 * at, limit=2100))
    assert (report.pool, report.seconds_left) == ("shm", pytest.approx(100, rel=0.1))


def test_a_server_that_takes_nine_tenths_of_its_gpu_is_fine():
    report = judged(gpu(on_gpu(10, 0.9 * CARD)))
    assert report.verdict == "fine"
    assert report.pools[0].parts == {
        "tensors": 0.9 * CARD * MIB,
        "cache": 0,
        "context": CONTEXT * MIB,
        "others": 0,
    }


def test_a_gpu_is_tight_by_its_peak_and_not_by_its_cache():
    assert judged(gpu(on_gpu(10, 30_000, reserved=80_000))).verdict == "fine"
    report = judged(gpu(on_gpu(10, 30_000, reserved=80_000, earlier=79_000)))
    assert answer(report) == ("tight", "tight-fit", "gpu", [])


def test_gaps_are_fragmentation_only_if_no_step_uses_them():
    assert judged(gpu(on_gpu(10, training(teeth=70_000), reserved=76_000, split=30_000))).verdict == "fine"
    report = judged(gpu(on_gpu(10, 50_000, reserved=79_000, split=25_000, failures=2)))
    assert answer(report) == ("tight", "fragmentation", "gpu", [1])
    assert report.pools[0].failed_allocations == 2


def test_an_orphan_that_fills_the_gpu():
    orphan = Stranger(pid=77, name="python", held=40_000 * MIB, orphan=True)
    report = judged(gpu(on_gpu(10, 39_000), others=40_000, strangers=[orphan]))
    assert answer(report) == ("tight", "crowded-out", "gpu", [])
    assert "reap" in report.findings[0].remedy
    assert judged(gpu(on_gpu(10, 9000), others=40_000, strangers=[orphan])).verdict == "fine"


def test_a_neighbour_that_grows_is_not_the_jobs_leak():
    neighbour = Stranger(pid=77, name="java", held=3000 * MIB)
    report = judged(host(on_host(10, 1000), others=lambda at: 2000 + 100 * at, strangers=[neighbour]))
    assert answer(report) == ("tight", "crowded-out", "host", [])


def test_a_job_at_its_limit_is_tight():
    report = judged(host(on_host(10, 1399), limit=1400))
    assert answer(report) == ("tight", "tight-fit", "host", [])
    assert "--mem" in report.findings[0].remedy


@pytest.mark.parametrize(
    "less",
    [
        lambda evidence: evidence.nodes.append(Node(host="n2", answered=False)),
        lambda evidence: setattr(evidence, "world_size", 8),
        lambda evidence: setattr(evidence, "window", 0.5),
        lambda evidence: evidence.gaps.append(Gap("torch's allocator of pid 10", "", "", ALLOCATOR)),
        lambda evidence: evidence.nodes[0].memory.pools.clear(),
    ],
    ids=["a silent node", "unseen ranks", "a short look", "no allocator", "no pools"],
)
def test_what_was_not_seen_is_never_fine(less):
    evidence = look(gpu(on_gpu(10, 1000)))
    assert judge_memory(evidence).report.verdict == "fine"
    less(evidence)
    assert judge_memory(evidence).report.verdict == "unclear"


def test_a_container_shows_a_leak_that_the_leaps_of_malloc_hide():
    leaping = host(on_host(10, lambda at: 1000 + 14 * (at > 2) + 14 * (at > 5.5)))
    held = container(10, "frames", each=1)
    assert judged(leaping, containers=[held]).verdict == "unclear"
    held.gained = [Point(tick / 4, tick // 2, tick // 2) for tick in range(6, 40)]
    report = judged(leaping, containers=[held])
    assert (report.verdict, report.bytes_per_second) == ("growing", pytest.approx(2 * MIB, rel=0.05))
    hidden = judged(host(on_host(10, 1000)), containers=[held])
    assert (hidden.verdict, hidden.holders[0].name) == ("unclear", "frames")
    assert "or were there before" in hidden.findings[0].inferred[0]
    held.gained = [Point(tick / 4, min(tick, 24), min(tick, 24)) for tick in range(6, 40)]
    assert judged(leaping, containers=[held]).verdict == "unclear"


def under_malloc(pid, held, in_use, **fields):
    kept = curve(lambda at: held(at) - in_use(at))
    return on_host(pid, held, in_use=curve(in_use), kept=kept, **fields)


def test_what_is_in_use_tells_the_rank_that_leaks_from_one_whose_malloc_settles():
    leaky = under_malloc(10, lambda at: 1100 + 30 * (at > 3) + 30 * (at > 9), training(teeth=30, leak=3))
    settling = under_malloc(20, training(step=1, leak=30, base=1030), training(teeth=30), age=20)
    report = judged(host(leaky, settling))
    assert answer(report) == ("growing", "memory-leak", "host", [1])
    assert report.bytes_per_second == pytest.approx(3 * MIB, rel=0.05)


def test_a_leak_fills_the_gaps_of_malloc_before_it_meets_the_limit():
    share = under_malloc(10, lambda at: 1600, training(leak=10), peak=curve(1600), mapped=curve(1600))
    report = judged(host(share, limit=2100), containers=[container(10, "kept", each=5)])
    assert report.verdict == "growing"
    assert report.seconds_left == pytest.approx((2100 - 1100) / 10, rel=0.02)


def test_gaps_that_a_leak_has_left_unfilled_are_no_room():
    share = under_malloc(10, training(leak=10, base=1500), training(leak=10))
    report = judged(host(share, limit=2100), containers=[container(10, "kept", each=5)])
    assert report.seconds_left == pytest.approx((2100 - 1600) / 10, rel=0.05)


@pytest.mark.parametrize(
    ("age", "leak", "verdict"), [(20, 0, "unclear"), (3600, 0, "growing"), (3600, 1, "growing")]
)
def test_gaps_that_grow_are_a_leak_once_malloc_has_had_time_to_settle(age, leak, verdict):
    report = judged(host(under_malloc(10, training(leak=20), training(leak=leak), age=age)))
    assert (report.verdict, report.bytes_per_second) == (verdict, pytest.approx(20 * MIB, rel=0.05))
    assert "jemalloc" in report.findings[0].remedy


@pytest.mark.parametrize(("age", "verdict"), [(60, "unclear"), (7200, "growing")])
def test_a_call_that_loads_is_a_doubt_while_the_job_is_young(age, verdict):
    assert judged(host(on_host(10, training(leak=10), age=age, loading="__init__"))).verdict == verdict


def test_a_little_growth_without_a_holder_may_be_malloc():
    assert judged(host(on_host(10, training(leak=1)))).verdict == "unclear"


@pytest.mark.parametrize(
    ("file", "last_tick", "named"),
    [
        ("/home/me/train.py", 40, True),
        ("/home/me/train.py", 20, False),
        ("/v/lib/python3.11/site-packages/torch/log.py", 40, False),
    ],
)
def test_native_objects_are_blamed_only_in_a_steady_container_of_the_users(file, last_tick, named):
    gained = [Point(tick / 4, min(tick, last_tick), min(tick, last_tick)) for tick in range(40)]
    held = container(10, "images", opaque=True, file=file, gained=gained)
    assert bool(judged(host(on_host(10, training(leak=10))), containers=[held]).holders) == named


def counted(pid, name, each, **fields):
    """A container that gains two items a second, and was counted all through the look."""
    gained = [Point(tick / 4, tick // 2, tick // 2) for tick in range(6, 40)]
    return container(pid, name, each=each, gained=gained, **fields)


def test_a_count_corrects_a_rate_that_is_off_by_a_leap():
    leaping = host(on_host(10, lambda at: 1000 + 20 * (at // 2.4)))
    assert judged(leaping).bytes_per_second == pytest.approx(8.3 * MIB, rel=0.05)
    report = judged(leaping, containers=[counted(10, "kept", each=5)])
    assert report.bytes_per_second == pytest.approx(10 * MIB, rel=0.01)
    # Items that weigh more than can be followed leave the rate as it was seen.
    report = judged(host(on_host(10, training(leak=30))), containers=[counted(10, "kept", each=5)])
    assert report.bytes_per_second == pytest.approx(30 * MIB, rel=0.05)


def test_a_leap_of_another_rank_shortens_the_time_left():
    leaky = on_host(10, training(leak=10))
    alone = judged(host(leaky, on_host(20, 1040), limit=2340))
    beside = judged(host(leaky, on_host(20, lambda at: 1000 + 40 * (at > 5)), limit=2340))
    assert beside.seconds_left == pytest.approx(alone.seconds_left - 4, abs=0.6)
    assert beside.seconds_left_range[1] > alone.seconds_left
    assert "other processes took 40 MiB" in beside.findings[0].inferred[1]


def test_a_rank_that_fills_the_same_container_leaks_though_malloc_hides_it():
    ranks = host(on_host(10, training(leak=10)), on_host(20, 1000), on_host(30, 1000))
    held = [counted(10, "kept", each=5), counted(20, "kept", each=5), counted(30, "moved", each=5)]
    report = judged(ranks, containers=held)
    assert (report.culprit_ranks, report.bytes_per_second) == ([1, 2], pytest.approx(20 * MIB, rel=0.05))


def test_a_pool_that_is_nearly_full_and_rises_unevenly_has_a_forecast():
    report = judged(host(on_host(10, lambda at: 1000 + 60 * (at > 5)), limit=1120))
    assert (report.verdict, report.seconds_left < 15) == ("tight", True)


@pytest.mark.parametrize(
    ("length", "most", "verdict"),
    [(100, 1000, "unclear"), (100, 9000, "growing"), (100, None, "unclear"), (2000, None, "growing")],
)
def test_a_line_that_empties_the_holder_is_a_doubt_unless_the_pool_is_full_first(length, most, verdict):
    bound = Bound(file="/home/me/train.py", line=9, source="if len(pending) >= size:", most=most)
    held = container(10, "pending", each=5, length=length, file="/home/me/train.py", bound=bound)
    report = judged(host(on_host(10, training(leak=10))), containers=[held])
    assert report.verdict == verdict
    assert "train.py:9 bounds or empties it: `if len(pending) >= size:`" in report.findings[0].inferred[0]


def test_the_curve_of_shm_stands_in_for_maps_that_were_read_too_seldom():
    files = pool("shm", 8000, Share(pid=10, age=99, held=curve(training(leak=10, base=0))))
    files.shares[0].held = [Point(at, 10 * at * MIB, 10 * at * MIB) for at in (0, 6, 10)]
    assert judged(files).verdict == "growing"
    files.used = curve(lambda at: 30 * at)  # Most of that is somebody else's.
    assert judged(files).verdict != "growing"
