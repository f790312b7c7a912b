"""Which shares are one job, and what the engine makes of them."""

import io

import pytest
from msgspec.structs import replace

from gpudoctor.collect.cluster.fleet import Fleet
from gpudoctor.collect.cluster.observe import StackPool, observe_fleet
from gpudoctor.collect.live.observe import Look
from gpudoctor.diagnose.cluster.join_evidence import join_jobs
from gpudoctor.diagnose.verdict.judge import judge
from gpudoctor.model.cluster import Answers, JobPart, NodeView
from gpudoctor.model.evidence import Evidence, Member
from gpudoctor.model.findings import Gap
from gpudoctor.probes.remote.fan_out import RemoteAccess
from gpudoctor.render.report import print_report
from gpudoctor.render.terminal import Screen
from tests.support.big_job import answers, host_of, pid_of

DOWN = Gap("", "ssh: no route to host", "check the node")


def part(ranks, size, key=None, master=None, numbered=True, **evidence):
    members = [Member(rank=rank, pid=100 + rank, communicates=True) for rank in ranks]
    evidence = Evidence(job="train.py (pid 100)", job_key=key, world_size=size, members=members, **evidence)
    return JobPart(
        evidence=evidence, numbered=numbered, master_address=master, master_port=master and "29500"
    )


def hosts_by_job(**parts):
    views = {
        host: NodeView(hostname=f"{host}.example", addresses=["127.0.0.1", f"10.0.0.{n}"], parts=[one])
        for n, (host, one) in enumerate(parts.items(), start=1)
    }
    return sorted("".join(node.host for node in job.nodes) for job in join_jobs(Answers(views)))


def test_two_jobs_across_the_same_hosts_stay_two():
    parts = {"a": part([0], 2, "x"), "b": part([1], 2, "y"), "c": part([1], 2, "x"), "d": part([0], 2, "y")}
    assert hosts_by_job(**parts) == ["ac", "bd"]


@pytest.mark.parametrize("numbered", [True, False])
def test_single_node_jobs_with_default_settings_stay_apart(numbered):
    same = {host: part([0, 1], 2, "localhost|29500|none", "localhost", numbered) for host in "ab"}
    assert hosts_by_job(**same) == ["a", "b"]


def test_halves_of_two_jobs_are_not_one():
    assert hosts_by_job(a=part([0], 2, "x", "a"), b=part([1], 2, "y", "c")) == ["a", "b"]
    assert hosts_by_job(a=part([0], 2, slurm_job="1"), b=part([1], 2, slurm_job="2")) == ["a", "b"]


def test_a_rank_left_by_an_earlier_attempt_does_not_join():
    assert hosts_by_job(a=part([0, 1], 4, "x"), b=part([3], 4, "x"), c=part([2, 3], 4, "x")) == ["ac", "b"]


@pytest.mark.parametrize("name", ["a", "a.example", "10.0.0.1"])
def test_a_master_that_calls_itself_localhost_is_joined(name):
    assert hosts_by_job(a=part([0], 2, "localhost", "localhost"), b=part([1], 2, name, name)) == ["ab"]


def test_shares_without_a_key_join_only_if_there_is_one_way():
    def halves(hosts):
        return {host: part([n % 2], 2, numbered=False) for n, host in enumerate(hosts)}

    assert hosts_by_job(**halves("ab")) == ["ab"]
    assert hosts_by_job(**halves("abcd")) == ["a", "b", "c", "d"]


@pytest.mark.parametrize(("ras", "culprits"), [(True, [11]), (False, [])])
def test_ranks_that_count_from_zero_on_each_node_get_no_wrong_number(ras, culprits):
    views = answers(16, {11}, ras=ras)
    for view in views.by_host.values():
        [share] = view.parts
        share.numbered, share.evidence.job_key, share.evidence.world_size = False, None, 8
        for one in (*share.evidence.members, *share.evidence.tracks):
            one.rank = one.rank and one.rank % 8
    [job] = join_jobs(views)
    report = judge(job)
    assert (report.verdict, report.cause, report.culprit_ranks) == ("hung", "dataloader-wait", culprits)
    assert (report.chain[-2].host, report.chain[-2].pid) == (host_of(11), pid_of(11))
    assert bool(report.gaps) != ras


def test_one_nodes_pair_of_ras_replies_is_kept():
    [job] = join_jobs(answers(32, {20}))
    assert len(job.ras) == 2
    assert judge(job).culprit_ranks == [20]


def test_a_silent_node_is_a_suspect_only_while_nobody_seen_is_to_blame():
    def verdict(culprits):
        views = answers(24, culprits, ras=False)
        del views.by_host[host_of(16)]
        views.silent[host_of(16)] = DOWN
        report = judge(*join_jobs(views))
        assert [gap.what for gap in report.gaps] == [host_of(16)]
        return report.verdict, report.culprit_ranks

    assert verdict(()) == ("unclear", list(range(16, 24)))
    assert verdict({3})[1] == [3]


def test_a_silent_node_is_no_part_of_a_job_that_was_seen_whole():
    views = answers(16, {3})
    views.silent["other"] = DOWN
    [job] = join_jobs(views)
    assert all(node.answered for node in job.nodes)
    assert [gap.what for gap in job.gaps] == ["other"]


def test_a_node_without_ranks_is_named_when_ranks_are_missing():
    views = answers(16, ras=False)
    views.by_host[host_of(8)].parts = []
    [job] = join_jobs(views)
    assert [(gap.what, gap.why) for gap in job.gaps] == [(host_of(8), "no training process runs there")]


def test_a_thousand_ranks_fit_on_one_screen():
    views, pool = answers(1024, range(600, 608)), StackPool()
    for number, view in enumerate(views.by_host.values()):
        pool.take_in(view)
        gap = Gap(
            f"the flight recorder of pid {number}", "it is off", "turn it on", kind="the flight recorder"
        )
        view.parts[0].evidence.gaps = [gap]
    [job] = join_jobs(views)
    assert len(job.gaps) == 1
    assert (
        len({id(thread.frames) for member in job.members for thread in member.threads if thread.frames}) < 20
    )
    report, screen = judge(job), Screen(io.StringIO())
    print_report(screen, report)
    text = screen.file.getvalue()
    assert (report.verdict, report.culprit_ranks) == ("hung", list(range(600, 608)))
    assert len(text.splitlines()) <= 24
    assert "gpu[0000-0127] (128 nodes)" in text
    assert f"all 8 culprits are on {host_of(600)}" in text


@pytest.mark.parametrize(("spreads", "doubted"), [([9, 0], False), ([5, 5], False), ([9, 9], True)])
def test_nodes_that_watched_at_different_times_are_asked_again(spreads, doubted):
    """The job's last collective is about 7 s old, so only a wider spread could explain a rank's being behind."""
    looks = [replace(answers(16, {11}, ras=False), spread=spread) for spread in spreads]
    fleet = Fleet([host_of(0), host_of(8)], RemoteAccess([], [], 1, 1))
    fleet.ask = lambda *_, **__: looks.pop(0)
    [job] = observe_fleet(fleet, None, Look(window=2)).jobs
    assert looks == []
    assert (bool(job.gaps), not job.tracks) == (doubted, doubted)
