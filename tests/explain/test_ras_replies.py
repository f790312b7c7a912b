"""Replies of NCCL's RAS service, recorded on a GPU and edited after NCCL's source."""

import json

import pytest

from gpudoctor.collect.files.attempts import read_inputs
from gpudoctor.model.errors import UserError
from gpudoctor.readers.collectives.ras import read_ras
from tests.support.cli import DATA
from tests.support.logs import answer_of, explain

RECORDED = json.loads((DATA / "hangs/nccl-dataloader.json").read_text())  # Rank 1 of 3 is behind.
JSON = RECORDED["ras.json"][RECORDED["ras.json"].index("{") :]  # Without the protocol's greeting.
BEHIND = ("unclear", "collective-wait", [1])


@pytest.fixture
def report_on(tmp_path):
    def report(reply):
        (tmp_path / "reply").write_text(reply if isinstance(reply, str) else json.dumps(reply))
        return explain(tmp_path / "reply")

    return report


def with_missing(communicator, numbers, unresponsive, **changes):
    status = {"unresponsive": unresponsive, "considered_dead": False}
    missing = [
        {"rank": one["rank"], "host": one["host"], "pid": one["pid"], "status": status, **changes}
        for one in communicator["ranks"]
        if one["rank"] in numbers
    ]
    ranks = [one for one in communicator["ranks"] if one["rank"] not in numbers]
    return communicator | {"ranks": ranks, "missing_ranks": missing}


def text_reply(processes, size, details):
    return f"""NCCL version 2.27.7 compiled with CUDA 12.8
Job summary
  Nodes  Processes         GPUs
(total)    (total)      (total)
      8  {processes:9}  {processes:11}

Communicators... (0.01s)
Group     Comms     Nodes     Ranks     Ranks     Ranks    Status  Errors
    #  in group  per comm  per node  per comm  in group
    0         1         1         8  {size:8}         8   RUNNING  MISMATCH

Warnings
#0-0 (0123456789abcdef) MISMATCH
{details}"""


def counts(ahead, lead=1, op="AllReduce"):
    return (
        f"  Communicator ranks have different {op} operation counts\n"
        f"  {ahead} ranks have launched up to operation {40 + lead}\n"
        "  Rank 3 has launched up to operation 40 -- GPU 3 managed by process 4242 on node 10.0.0.5\n"
    )


@pytest.mark.parametrize(("unresponsive", "culprits"), [(True, [0, 2]), (False, [])])
def test_a_missing_rank_is_blamed_only_if_it_did_not_answer(unresponsive, culprits, report_on):
    reply = json.loads(JSON)
    reply["communicators"] = [with_missing(reply["communicators"][0], {0, 2}, unresponsive)]
    assert report_on(reply).culprit_ranks == culprits


def test_a_rank_that_left_another_communicator_changes_nothing(report_on):
    reply = json.loads(JSON)
    other = with_missing(reply["communicators"][0], {0}, unresponsive=False) | {"hash": "0x1"}
    other["ranks"] = [one | {"collective_counts": {"AllReduce": 2}} for one in other["ranks"]]
    reply["communicators"].append(other)
    assert answer_of(report_on(reply)) == BEHIND


def test_placeholders_are_not_taken_for_a_process(report_on):
    reply = json.loads(JSON)
    reply["communicators"] = [with_missing(reply["communicators"][0], {0, 1}, True, pid=-1, host="unknown")]
    report = report_on(reply)
    assert report.culprit_ranks == [0, 1]
    assert "unknown" not in repr(report.chain)


@pytest.mark.parametrize(("processes", "culprits"), [(8, [3]), (64, [])])
def test_numbers_in_text_are_global_only_in_a_communicator_of_the_whole_job(processes, culprits, report_on):
    report = report_on(text_reply(processes, 8, counts(7)))
    assert (report.culprit_ranks, report.world_size) == (culprits, processes)
    assert "4242" in repr(report)


@pytest.mark.parametrize(
    ("statuses", "victims"),
    [
        ("  Rank 0 has status NOCOMM -- GPU 0 managed by process 9 on node 10.0.0.5\n", [1, 2, 4, 5, 6, 7]),
        ("", []),
    ],
)
def test_a_rank_that_left_is_no_victim_in_text(statuses, victims, report_on):
    details = f"  Communicator ranks have different status\n  7 ranks have status RUNNING\n{statuses}"
    report = report_on(text_reply(8, 8, details + counts(6)))
    assert report.culprit_ranks == [3]
    assert [rank for link in report.chain if link.victim for rank in link.ranks] == victims


@pytest.mark.parametrize(
    ("op", "lead", "culprits"), [("collective", 2, [3]), ("collective", 9000, []), ("AllReduce", 9000, [3])]
)
def test_counts_that_drift_before_nccl_2_26_blame_nobody(op, lead, culprits, report_on):
    assert report_on(text_reply(8, 8, counts(7, lead, op))).culprit_ranks == culprits


@pytest.mark.parametrize("form", ["ras.json", "ras.txt"])
def test_a_reply_is_read_between_other_lines(form, report_on):
    report = report_on("config {'a': 1}\n" + RECORDED[form] + "\nconfig {'b': 2}\n")
    assert (answer_of(report), report.gaps) == (BEHIND, [])


def test_a_reply_with_sorted_keys_is_read(report_on):
    assert answer_of(report_on(json.dumps(json.loads(JSON), sort_keys=True))) == BEHIND


def test_a_cut_json_reply_is_refused_alone_and_a_gap_in_a_log(report_on, tmp_path):
    cut = RECORDED["ras.json"][:700]
    assert "RAS reply" in report_on(f"step 1\n{cut}").gaps[0].what
    (tmp_path / "reply").write_text(cut)
    with pytest.raises(UserError, match="cut off"):
        read_inputs([tmp_path / "reply"])


@pytest.mark.parametrize("before", ["Communicators...", "Errors\n==", "  Communicator ranks", "  Rank 1 has"])
def test_a_cut_text_reply_is_a_gap(before, report_on):
    report = report_on(RECORDED["ras.txt"].partition(before)[0])
    assert "RAS reply" in report.gaps[0].what
    assert report.culprit_ranks == []


def test_the_jobs_size_is_read_from_a_real_summary():
    assert read_ras(RECORDED["ras.txt"]).processes == 3


@pytest.mark.parametrize("line_end", ["\r\n", "\r\r\n", "\r"])
def test_a_replys_line_ends_do_not_matter(line_end, tmp_path):
    text = (DATA / "recorded-logs/nccl-dataloader/ras.txt").read_text()
    (tmp_path / "ras.txt").write_bytes(text.replace("\n", line_end).encode())
    assert explain(tmp_path).culprit_ranks == [1]
