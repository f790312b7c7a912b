"""`why-hang` on saved looks at real broken starts, which `python -m benchmarks.starts --keep` records."""

import json
import lzma
import re

import msgspec
import pytest

from gpudoctor.act.scrub.evidence import scrubbed
from gpudoctor.diagnose.cluster.join_evidence import join_jobs
from gpudoctor.diagnose.verdict.judge import judge
from gpudoctor.model.cluster import Answers, JobPart, NodeView
from gpudoctor.model.evidence import Evidence, Node
from gpudoctor.model.starts import Bystander, Endpoint
from gpudoctor.readers.saved import read_saved
from tests.support.cli import DATA, gpudoctor
from tests.support.starts import BROKEN, is_right


def saved(kind):
    return lzma.decompress((DATA / f"starts/{kind}.json.xz").read_bytes())


def look(kind):
    """Return the evidence, and how the start was broken."""
    [evidence] = read_saved(saved(kind))
    return evidence, json.loads(saved(kind))["answer"]


def share_of(evidence, host):
    return Evidence(
        program=evidence.program,
        window=evidence.window,
        world_size=evidence.world_size,
        nodes=[Node(host=host)],
        members=[one for one in evidence.members if one.host == host],
        joiners=[one for one in evidence.joiners if one.host == host],
    )


def culprits(report):
    return {row.host for row in report.start if row.culprit}


def healthy_but(change):
    """Launchers that all have the same options, changed by `change(master, workers)`."""
    evidence, _ = look("unlike-sizes")
    for joiner in evidence.joiners:
        joiner.told.size = len(evidence.joiners)
    change(evidence.joiners[0], evidence.joiners[1:])
    return evidence


@pytest.mark.parametrize("kind", BROKEN)
def test_each_kind_is_named_with_its_node_and_fix(kind):
    evidence, answer = look(kind)
    report = judge(evidence)
    assert is_right(msgspec.to_builtins(report), **answer), report.headline
    assert report.proof == "collective"
    assert not re.findall(rb"(?<![\w/])/(?:tmp|root|work)\b", saved(kind))


@pytest.mark.parametrize("kind", BROKEN)
def test_the_order_of_the_nodes_changes_nothing(kind):
    evidence, _ = look(kind)
    before = judge(evidence)
    for items in (evidence.joiners, evidence.nodes, evidence.members, evidence.bystanders):
        items.reverse()
    after = judge(evidence)
    assert (after.cause, culprits(after)) == (before.cause, culprits(before))


@pytest.mark.parametrize("kind", BROKEN)
def test_one_node_alone_blames_no_other_and_clears_nothing(kind):
    evidence, answer = look(kind)
    for node in evidence.nodes:
        report = judge(share_of(evidence, node.host))
        assert report.verdict in ("hung", "unclear")
        assert culprits(report) <= set(answer["guilty"])


@pytest.mark.parametrize("kind", BROKEN)
def test_a_scrubbed_look_has_the_same_cause_and_none_of_the_addresses(kind):
    evidence, _ = look(kind)
    [copy] = scrubbed([evidence], keep_text=False)
    assert judge(copy).cause == judge(evidence).cause
    networks = [one.network for one in (*evidence.joiners, *evidence.bystanders)]
    private = {one.address for network in networks for one in network.interfaces if one.name != "lo"}
    text = msgspec.json.encode(copy).decode()
    assert [address for address in private if address in text] == []


def test_the_rows_reach_the_terminal_and_the_page(tmp_path):
    (tmp_path / "look.json").write_bytes(saved("shared-rank"))
    [guilty, *_] = culprits(judge(look("shared-rank")[0]))
    done = gpudoctor("explain", tmp_path / "look.json", "--html", tmp_path / "page.html")
    assert done.returncode == 1
    assert re.search(rf"^  {guilty} \* +\d of \d", done.stdout, re.MULTILINE), done.stdout
    assert f"<b>{guilty} *</b>" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(("open_for", "cause"), [(3.0, "rendezvous-wait"), (200.0, "master-port-blocked")])
def test_a_node_between_two_tries_at_a_late_master_is_not_kept_out(open_for, cause):
    def change(master, workers):
        master.serving_seconds, workers[0].store, workers[0].age = open_for, "none", 300.0

    assert judge(healthy_but(change)).cause == cause


@pytest.mark.parametrize(
    ("address", "store", "cause"),
    [
        ("10.96.0.5", "connected", "rendezvous-wait"),
        ("10.96.0.5", "unanswered", "master-unreachable"),
        (None, "none", "master-unreachable"),
        ("127.0.0.1", "none", "wrong-master-address"),
    ],
)
def test_an_address_that_may_be_a_services_is_not_called_wrong(address, store, cause):
    def change(master, workers):
        master.serving_seconds = 200.0
        workers[0].told.master = Endpoint("service", master.told.master.port)
        workers[0].store_address, workers[0].store = address, store

    report = judge(healthy_but(change))
    assert (report.cause, "unknown name" in report.headline) == (cause, False)


def test_an_endpoint_that_no_node_knows_for_its_own_leaves_the_job_without_a_master():
    def change(master, workers):
        master.serves = False
        for joiner in (master, *workers):
            joiner.told.method, joiner.told.numbers = "c10d", []
            joiner.told.master = Endpoint("10.96.0.5", 29400)
            joiner.store, joiner.store_address = "unanswered", "10.96.0.5"

    report = judge(healthy_but(change))
    assert (report.cause, "is_host=1" in report.findings[0].remedy) == ("no-master", True)


def test_a_launcher_that_is_still_loading_is_waited_for():
    evidence = healthy_but(lambda master, workers: setattr(workers[0], "store", "none"))
    for member in evidence.members:
        if member.host == evidence.joiners[1].host:
            member.threads = []
    report = judge(evidence)
    assert (report.verdict, report.cause, culprits(report)) == ("unclear", None, set())


def test_a_node_that_did_not_answer_is_not_missing():
    evidence, answer = look("absent-node")
    evidence.bystanders = []
    evidence.nodes.append(Node(host=answer["guilty"][0], answered=False))
    report = judge(evidence)
    assert (report.verdict, report.proof, culprits(report)) == ("unclear", None, set())


def test_nodes_that_are_counted_from_one_have_no_master():
    def change(master, workers):
        master.serves = False
        for joiner in (master, *workers):
            joiner.store, joiner.told.numbers = "none", [joiner.told.numbers[0] + 1]

    assert judge(healthy_but(change)).cause == "no-master"


@pytest.mark.parametrize(
    ("busy", "verdict", "cause"), [(False, "hung", "master-port-taken"), (True, "unclear", None)]
)
def test_a_launcher_that_reached_a_store_without_a_master(busy, verdict, cause):
    everyone = healthy_but(lambda *_: None)
    master, worker = everyone.joiners[:2]
    evidence = share_of(everyone, worker.host)
    evidence.bystanders = [Bystander(host=master.host, network=master.network, busy=busy)]
    report = judge(evidence)
    assert (report.verdict, report.cause) == (verdict, cause)


def test_launchers_that_disagree_are_one_job_unless_they_are_too_many_for_one():
    evidence, _ = look("wrong-port")
    shares = [share_of(evidence, node.host) for node in evidence.nodes]

    def sizes(parts):
        views = {
            f"n{n}": NodeView(hostname=f"n{n}", parts=[JobPart(evidence=one, numbered=False)])
            for n, one in enumerate(parts)
        }
        return [len(job.nodes) for job in join_jobs(Answers(views))]

    assert sizes(shares) == [len(shares)]
    [again] = read_saved(saved("wrong-port"))
    for joiner in again.joiners:
        joiner.told.master = Endpoint("elsewhere", 1)
    shares = [share_of(one, node.host) for one in (look("wrong-port")[0], again) for node in one.nodes]
    assert max(sizes(shares)) == len(evidence.nodes)
