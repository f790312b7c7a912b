"""What `preflight` concludes, on constructed nodes."""

import pytest
from msgspec.structs import replace

from gpudoctor.diagnose.preflight.alike import compare_nodes
from gpudoctor.diagnose.preflight.all_reduce import judge_trials, next_round, why_not_to_run
from gpudoctor.diagnose.preflight.layout import Layout
from gpudoctor.diagnose.preflight.network import judge_calls
from gpudoctor.model.preflight import Choice, Installed, NodeFacts, Reduced, Trial
from gpudoctor.model.starts import Endpoint, Interface, Network

OK, HUNG = Reduced("ok", speed=40e9), Reduced("hung", "it had not finished")


def node(number, gpus):
    address = f"10.0.{number // 200}.{number % 200 + 1}"
    return NodeFacts(
        network=Network(hostname=f"n{number}", interfaces=[Interface("eth0", address, 16, 9000)]),
        driver="580.1" if gpus else None,
        gpus=["H100"] * gpus,
        free_gpus=[f"GPU-{index}" for index in range(gpus)],
        installed=Installed(python="python", torch="2.8.0", has_cuda=True, nccl="2.27.3"),
        shm_bytes=(500 << 30) + number,
        own_name=[address],
        master=["10.0.0.1"],
        choices={"gloo": [Choice(address, "")], "nccl": [Choice(address, "")]},
    )


def layout_of(size, gpus=8, master="n0", **changes):
    nodes = {
        f"n{number}": replace(node(number, gpus), **changes.get(f"n{number}", {})) for number in range(size)
    }
    return Layout(nodes, Endpoint(master, 29500))


def findings_of(checks):
    return [(one.code, one.host, one.severity) for check in checks for one in check.findings]


def network_findings(layout, fails=lambda call: False, how="no-answer"):
    calls = layout.calls()
    outcomes = {call: "itself" if layout.stays_home(call) else how if fails(call) else "ok" for call in calls}
    return findings_of(judge_calls(layout, outcomes))


def all_reduce(layout, result_of):
    """Return the check, and how many rounds it took."""
    trials, rounds = [], 0
    while planned := next_round(layout, trials):
        hosts = [host for group in planned.groups for host in group]
        assert len(hosts) == len(set(hosts))
        trials += (
            Trial(hosts=one, result=result_of(one, planned.setting), setting=planned.setting)
            for one in planned.groups
        )
        rounds += 1
    return judge_trials(layout, trials), rounds


@pytest.mark.parametrize("gpus", [0, 8])
@pytest.mark.parametrize("size", [1, 2, 5])
def test_healthy_nodes_are_alike_and_can_talk(size, gpus):
    layout = layout_of(size, gpus)
    assert {check.status for check in compare_nodes(layout)} == {"ok"}
    assert network_findings(layout) == []
    assert all_reduce(layout, lambda *_: OK)[0].status == "ok"


@pytest.mark.parametrize(
    ("change", "name", "status"),
    [
        ({"gpus": ["H100"] * 7}, "gpus", "problem"),
        ({"driver": "570.2"}, "driver", "note"),
        ({"installed": Installed(torch="2.7.1", has_cuda=True, nccl="2.27.3")}, "torch", "problem"),
        ({"installed": None}, "torch", "problem"),
        ({"installed": Installed(torch="2.8.0", has_cuda=True, nccl="2.26.2")}, "nccl", "problem"),
        ({"variables": {"NCCL_PROTO": "Simple"}}, "variables", "problem"),
        ({"variables": {"NCCL_SOCKET_IFNAME": "eth0"}}, "variables", "note"),
        ({"limits": {"-l": 65536}}, "limits", "note"),
        ({"shm_bytes": 64 << 20}, "shm", "note"),
        ({"clock_ahead": (-61.0, -60.0)}, "clocks", "note"),
    ],
)
def test_the_odd_node_is_named(change, name, status):
    [odd] = [check for check in compare_nodes(layout_of(4, n0=change)) if check.status != "ok"]
    assert (odd.name, odd.status, odd.findings[0].host) == (name, status, "n0")


def test_a_slow_answer_is_no_wrong_clock():
    assert findings_of(compare_nodes(layout_of(3, n1={"clock_ahead": (-9.0, 9.0)}))) == []


def test_each_node_makes_five_calls_however_many_there_are():
    assert [len(layout_of(size).calls()) / size for size in (8, 32, 512)] == [5, 5, 5]


@pytest.mark.parametrize("guilty", ["n0", "n2", "n5"])
@pytest.mark.parametrize("end", ["source", "target"])
def test_a_firewall_is_put_down_to_its_node(guilty, end):
    found = network_findings(
        layout_of(6), lambda call: call.purpose == "nccl" and getattr(call, end) == guilty
    )
    assert found == [("peer-ports-blocked", guilty, "error")]


@pytest.mark.parametrize(("guilty", "severity"), [("n0", "error"), ("n1", "error"), ("n2", "info")])
def test_gloo_never_dials_the_highest_address(guilty, severity):
    found = network_findings(
        layout_of(3, gpus=0), lambda call: call.purpose == "gloo" and call.target == guilty
    )
    assert found == [("peer-ports-blocked", guilty, severity)]


def test_what_stops_only_gloo_is_a_note_for_a_job_on_nccl():
    looped = {"choices": {"gloo": [Choice("127.0.1.1", "")], "nccl": [Choice("10.0.0.2", "")]}}
    also = {"choices": looped["choices"] | {"nccl": [Choice("10.0.0.1", "")]}}
    assert network_findings(layout_of(2, n0=also, n1=looped)) == [("loopback-host-name", None, "info")]
    assert network_findings(layout_of(2, gpus=0, n0=also, n1=looped)) == [
        ("loopback-host-name", None, "error")
    ]


@pytest.mark.parametrize("address", [None, "fd00::2"])
def test_gloo_needs_an_address_of_one_family_on_every_node(address):
    layout = layout_of(3, gpus=0, n1={"choices": {"gloo": [Choice(address, "")]}})
    assert network_findings(layout) == [("wrong-interface", "n1", "error")]


def test_nothing_is_sent_to_a_stranger_or_to_a_port_in_use():
    foreign = {f"n{number}": {"master": ["10.9.9.9"]} for number in range(2)}
    taken = layout_of(2, n0={"port_is_free": False})
    for layout in (layout_of(2, master="10.9.9.9", **foreign), taken):
        assert "store" not in {call.purpose for call in layout.calls()}
    assert network_findings(taken) == [("master-port-taken", "n0", "error")]


@pytest.mark.parametrize(("size", "behind"), [(1, [0]), (3, [0, 1, 2]), (3, [1, 2]), (3, [2])])
def test_an_address_that_may_be_a_services_is_neither_blamed_nor_cleared(size, behind):
    layout = layout_of(size, master="head", **{f"n{number}": {"master": ["10.96.0.5"]} for number in behind})
    master = judge_calls(layout, dict.fromkeys(layout.calls(), "ok"))[0]
    assert (master.status, "10.96.0.5" in master.gaps[0].what) == ("unknown", True)
    assert "wrong-master-address" not in [one.code for one in master.findings]


@pytest.mark.parametrize("addresses", [[], ["127.0.1.1"], ["10.0.0.2"], ["10.0.9.9"]])
def test_a_name_that_is_unknown_or_another_machines_is_wrong(addresses):
    assert network_findings(layout_of(3, n2={"master": addresses})) == [
        ("wrong-master-address", "n2", "error")
    ]


def test_a_call_that_was_not_tested_clears_nothing():
    layout = layout_of(2)
    checks = judge_calls(layout, dict.fromkeys(layout.calls(), "untested"))
    assert {check.status for check in checks} == {"unknown"}


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 8, 33])
def test_a_node_that_gives_wrong_sums_is_named_in_a_few_rounds(size):
    layout = layout_of(size)
    for guilty in layout.nodes:
        check, rounds = all_reduce(layout, lambda hosts, _: Reduced("wrong") if guilty in hosts else OK)  # noqa: B023
        assert findings_of([check]) == [("all-reduce-failed", guilty, "error")]
        assert rounds <= 5


@pytest.mark.parametrize("size", [3, 4, 5, 32])
def test_a_node_that_fails_only_with_others_is_named(size):
    layout = layout_of(size, gpus=0)
    for guilty in layout.nodes:
        check, _ = all_reduce(layout, lambda hosts, _: HUNG if guilty in hosts and hosts[1:] else OK)  # noqa: B023
        assert findings_of([check]) == [("all-reduce-failed", guilty, "error")]


@pytest.mark.parametrize("size", [2, 3, 8])
def test_a_bad_link_blames_neither_end(size):
    check, _ = all_reduce(
        layout_of(size, gpus=0), lambda hosts, _: HUNG if {"n0", "n1"} <= set(hosts) else OK
    )
    assert (check.summary, check.findings[0].host) == ("the all-reduce hangs between n0 and n1", None)


@pytest.mark.parametrize("size", [4, 7, 32])
def test_a_slow_node_is_named_and_its_partners_are_not(size):
    check, _ = all_reduce(layout_of(size), lambda hosts, _: Reduced("ok", speed=2e9) if "n2" in hosts else OK)
    assert findings_of([check]) == [("slow-link", "n2", "warning")]


@pytest.mark.parametrize(("switch", "fewest"), [("NCCL_P2P_DISABLE", 1), ("NCCL_IB_DISABLE", 2)])
def test_the_setting_that_works_is_reported(switch, fewest):
    check, rounds = all_reduce(
        layout_of(16), lambda hosts, setting: OK if switch in setting or len(hosts) < fewest else HUNG
    )
    assert check.findings[0].remedy.startswith(f"Run the job with {switch}=1 for")
    assert rounds <= 7


def test_gpus_in_use_are_left_alone_and_not_cleared():
    layout = layout_of(3, n1={"free_gpus": []})
    assert next_round(layout, []).groups == [["n0", "n2"]]
    assert all_reduce(layout, lambda *_: OK)[0].status == "unknown"
    assert why_not_to_run(layout_of(1, n0={"free_gpus": []}), can_talk=True).status == "unknown"


def test_gloo_is_never_asked_for_a_mesh_of_many_nodes():
    groups = next_round(layout_of(33, gpus=0), []).groups
    assert (max(map(len, groups)), sum(map(len, groups))) == (7, 33)
