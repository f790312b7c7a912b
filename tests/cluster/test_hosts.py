import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpudoctor.diagnose.cluster.join_results import fold_gaps
from gpudoctor.diagnose.node.health import judge_driver
from gpudoctor.model.errors import UserError
from gpudoctor.model.findings import Gap
from gpudoctor.model.gpus import Driver, Gpu
from gpudoctor.model.hosts import fold_hosts, host_list
from gpudoctor.probes.remote.hostlist import expand_hosts, read_hostfile


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("n[01-03],m3", "n01 n02 n03 m3"),
        ("n[8-10, 12]", "n8 n9 n10 n12"),
        ("r[1-2]n[098-100].ib", "r1n098.ib r1n099.ib r1n100.ib r2n098.ib r2n099.ib r2n100.ib"),
        ("a b,\nc,,a", "a b c"),
        ("ada@10.0.0.[1-2],fd00::1", "ada@10.0.0.1 ada@10.0.0.2 fd00::1"),
    ],
)
def test_host_lists_expand(text, hosts):
    assert expand_hosts(text) == hosts.split()


@pytest.mark.parametrize(
    "text",
    ["-v", "ada@-v", "a;b", "$(a)", "a'b", "a/b", "n[1-", "n]", "n[]", "n[3-1]", "n[a-c]", "né", "n[0-999999999]",
     "a[1-999]b[1-999]"],
)  # fmt: skip
def test_what_is_no_host_list_is_refused(text):
    with pytest.raises(UserError):
        expand_hosts(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_hostfiles_as_launchers_and_editors_write_them(encoding):
    lines = [
        "# pool",
        "a slots=8",
        "",
        "  b:8  # MPICH",
        "c 8 all.q@c UNDEFINED",
        "a",
        "n[1-2], m",
        "fd00::1",
    ]
    assert read_hostfile("\r\n".join(lines).encode(encoding)) == ["a", "b", "c", "n1", "n2", "m", "fd00::1"]


@given(st.sets(st.from_regex(r"[nm](-?[0-9]{1,3})?(\.ib)?", fullmatch=True), max_size=40))
def test_folding_loses_no_host(hosts):
    assert set(expand_hosts(fold_hosts(hosts))) == hosts


def test_hosts_fold_to_one_short_line():
    assert host_list(expand_hosts("n[08-11],m3,n13")) == "m3,n[08-11,13]"
    assert host_list(f"n{number}" for number in range(0, 4000, 2)).endswith(",...] (2,000 nodes)")
    assert len(host_list(f"n{number}" for number in range(0, 4000, 2))) < 80


def test_gaps_of_one_kind_and_reason_share_a_line():
    def unread(pid, why="it blocks"):
        return Gap(f"the files of pid {pid}", why, "wait", kind="files")

    gaps = [("n1", unread(7)), ("n2", unread(8)), ("n3", unread(9, "it fails"))]
    gaps += [(host, Gap("", f"srun: step 4.{host[1]} failed on {host}", "wait")) for host in ("n4", "n5")]
    assert [gap.what for gap in fold_gaps(gaps)] == [
        "the files of pid 7 on n1, and the like on n2",
        "the files of pid 9 on n3",
        "n[4-5]",
    ]


def test_checks_share_a_line_only_where_their_gpus_have_the_same_fault():
    def group(**gpu):
        return judge_driver(Driver(state="ok", gpus=[Gpu(**gpu)]), has_devices=True).group

    assert group(index=0, uncorrectable_errors=1) == group(index=5, uncorrectable_errors=20)
    assert group(index=0, uncorrectable_errors=1) != group(index=0, fault="lost")
