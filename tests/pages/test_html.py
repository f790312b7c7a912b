"""The `--html` page, as a browser shows it."""

import itertools
import re
import stat
from pathlib import Path

import pytest

from gpudoctor.cli.options.html import write_html
from gpudoctor.collect.saved import save_evidence
from gpudoctor.diagnose.verdict.attempts import judge_attempts
from gpudoctor.diagnose.verdict.judge import judge, most_urgent
from gpudoctor.model.checkup import Check, Checkup
from gpudoctor.model.evidence import Evidence, Member, Node
from gpudoctor.model.findings import Finding, Gap
from gpudoctor.model.logs import AttemptInput
from gpudoctor.model.report import Link, RankGroup, Report
from gpudoctor.model.stacks import Frame, Thread
from tests.support.browser import inspect
from tests.support.cli import gpudoctor, gpudoctor_json
from tests.support.logs import CASES, explain
from tests.support.sandbox import sandboxed
from tests.support.sleeper import sleeper

MARKUP = "</title></style></text>\"'><img src=x><script>x</script>\u202e\x1b\udcff"
STATES = ("culprit", "victim", "moving", "other", "unseen")
IN_COLLECTIVE = [
    Frame("all_reduce", "/v/site-packages/torch/distributed/distributed_c10d.py", 2810),
    Frame("<module>", "/work/train.py", 50),
]
IN_LOADER = [
    Frame("_try_get_data", "/v/site-packages/torch/utils/data/dataloader.py", 1131),
    Frame("__next__", "/v/site-packages/torch/utils/data/dataloader.py", 630),
    Frame("<module>", "/work/train.py", 35),
]
MEASURE = Path(__file__).with_name("measure_page.js").read_text()


def stuck_job(size, culprit, job="train.py"):
    members = [
        Member(
            rank=rank,
            pid=5000 + rank % 8,
            host=f"gpu-{rank // 8:03}",
            threads=[Thread(main=True, frames=IN_LOADER if rank == culprit else IN_COLLECTIVE)],
        )
        for rank in range(size)
    ]
    nodes = [Node(host=host) for host in sorted({member.host for member in members})]
    return Evidence(job=job, world_size=size, members=members, nodes=nodes)


def full_of(text):
    """A report and a checkup with `text` wherever a job has a say."""
    finding = Finding(
        code=text,
        severity="error",
        summary=text,
        evidence=[text],
        inferred=[text],
        remedy=text,
        commands=[text],
        host=text,
    )
    shared = {"findings": [finding, finding], "gaps": [Gap(text, text, text)]}
    link = Link(who=text, doing=text, host=text, file=text, function=text, source=text, code=text)
    groups = [RankGroup(host=text, ranks=[n], state=state, code=text) for n, state in enumerate(STATES)]
    report = Report(verdict="hung", headline=text, job=text, chain=[link], rank_groups=groups, **shared)
    member = Member(rank=0, host=text, threads=[Thread(name=text, frames=[Frame(text, text, 1)])])
    check = Check(name="gpus", status="problem", summary=text, command=text, host=text)
    return (report, [Evidence(job=text, members=[member])]), (Checkup(checks=[check], **shared), [])


def a_cycle():
    chain = [
        Link(ranks=[n], who=f"rank {n}", doing="waits in recv", waits_for=[(n + 1) % 3]) for n in range(3)
    ]
    return Report(verdict="hung", headline="a cycle", culprit_ranks=[0, 1, 2], chain=chain), []


def judged(evidence):
    return judge(evidence), [evidence]


@pytest.fixture(scope="module")
def shown(tmp_path_factory):
    """Each page in each colour scheme. They share a folder, so that Chromium starts only twice."""
    folder = tmp_path_factory.mktemp("pages")
    results = {"small": judged(stuck_job(3, 1)), "large": judged(stuck_job(4096, 2741)), "cycle": a_cycle()}
    results["markup"], results["markup-check"] = full_of(MARKUP)
    results["long"], results["long-check"] = full_of("/データ" * 30 + "/shard" * 60)
    for name, (result, evidence) in results.items():
        write_html(folder / f"{name}.html", result, evidence)
    pages = [folder / f"{name}.html" for name in results]
    return [dict(zip(results, inspect(pages, MEASURE, dark=dark), strict=True)) for dark in (False, True)]


@pytest.fixture
def saved(tmp_path):
    save_evidence(tmp_path / "hang.json", [stuck_job(3, 1)])
    return tmp_path / "hang.json"


def luminance(colour):
    channels = [int(number) / 255 for number in re.findall(r"\d+", colour)[:3]]
    red, green, blue = (one / 12.92 if one <= 0.04045 else ((one + 0.055) / 1.055) ** 2.4 for one in channels)
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


def contrast(first, second):
    darker, lighter = sorted((luminance(first), luminance(second)))
    return (lighter + 0.05) / (darker + 0.05)


def test_a_small_job_shows_its_verdict_graph_grid_and_stacks(shown):
    page = shown[0]["small"]
    assert "rank 1" in page["title"] and "dataloader-wait" in page["text"]
    victims, culprit = page["boxes"]
    assert (victims["state"], culprit["state"], page["arrows"]) == ("victim", "culprit", 1)
    assert victims["rect"][3] < culprit["rect"][1]
    assert page["numbered"] == [["gpu-000", ["1"]]]
    assert page["framesAtFirst"] == len(IN_LOADER)
    assert page["framesUnfolded"] == len(IN_LOADER + IN_COLLECTIVE)


def test_the_culprit_among_4096_ranks_is_named_and_the_page_stays_short(shown):
    page = shown[0]["large"]
    assert page["numbered"] == [["gpu-342", ["2741"]]]
    assert page["overview"] == ["victim"] * 2741 + ["culprit"] + ["victim"] * 1354
    assert page["height"] < 2200


def test_nothing_overflows_or_overlaps(shown):
    assert shown[0]["cycle"]["arrows"] == 3
    for name, page in shown[0].items():
        assert page["width"] <= 1060, name
        for box in page["boxes"]:
            assert all(line[2] <= box["rect"][2] and line[3] <= box["rect"][3] for line in box["lines"]), name
        for one, other in itertools.combinations((box["rect"] for box in page["boxes"]), 2):
            assert one[2] < other[0] or one[3] < other[1], name


@pytest.mark.parametrize("name", ["markup", "markup-check"])
def test_text_from_a_job_stays_text(shown, name):
    page = shown[0][name]
    assert not {"img", "script"}.intersection(page["tags"])
    assert r"<img src=x><script>x</script>\u202e\x1b\udcff" in page["text"]


def test_it_is_readable_in_light_and_dark(shown):
    light, dark = shown
    assert luminance(light["small"]["paper"]) > 0.9 > 0.05 > luminance(dark["small"]["paper"])
    for page in [*light.values(), *dark.values()]:
        for colours in page["colours"]:
            assert contrast(*colours.split(" on ")) >= 4.5, colours


def test_states_differ_in_more_than_hue(shown):
    for scheme in shown:
        marks = scheme["markup"]["marks"]
        assert len(marks) == len(STATES)
        for (fill, *shape), (other_fill, *other_shape) in itertools.combinations(marks, 2):
            assert shape != other_shape or contrast(fill, other_fill) >= 3


def test_every_kind_of_log_gives_a_page_that_fetches_nothing(tmp_path):
    for case in {case.answer[:2]: case for case in CASES}.values():
        (tmp_path / "job.log").write_text(case.text)
        write_html(tmp_path / "page.html", explain(tmp_path / "job.log"))
        page = (tmp_path / "page.html").read_text()
        assert (case.answer[1] or case.answer[0]) in page, case.name
        assert not re.search(r"<script|<link|\s(?:src|href)=|@import|url\((?!#)", page), case.name


def test_an_unclear_report_accuses_nobody(shown):
    page = shown[0]["small"]
    assert page["title"].startswith("UNCLEAR")
    assert "suspect: rank 1" in page["text"] and "culprit" not in page["text"].lower()


def test_each_job_gets_its_own_stacks(tmp_path):
    jobs = [stuck_job(2, 0, "first.py"), stuck_job(3, 2, "second.py")]
    write_html(tmp_path / "page.html", most_urgent([judge(job) for job in jobs]), jobs)
    first, second = (tmp_path / "page.html").read_text().split("Another job")
    assert re.search(r"<summary>\s*<b>(.*?)</b>", first)[1] == "rank 0"
    assert re.search(r"<summary>\s*<b>(.*?)</b>", second)[1] == "rank 2"


def test_the_stacks_are_those_of_the_attempt_that_is_reported(tmp_path):
    attempts = [stuck_job(3, 0), stuck_job(3, 2)]
    write_html(tmp_path / "page.html", judge_attempts([AttemptInput(one) for one in attempts]), attempts)
    page = (tmp_path / "page.html").read_text()
    assert "<h2>Attempts" in page and re.search(r"<summary>\s*<b>(.*?)</b>", page)[1] == "rank 2"


def test_nodes_that_answer_a_check_alike_share_a_row_below_the_problems(tmp_path):
    checks = [
        Check(name="shm", status="ok", summary=f"{n} MiB in use", host=f"n{n:03}", kind="fine")
        for n in range(512)
    ]
    checks[77] = Check(name="shm", status="problem", summary="it is full", host="n077")
    write_html(tmp_path / "page.html", Checkup(checks=checks))
    problem, fine = (tmp_path / "page.html").read_text().split("<tr>")[1:]
    assert "it is full" in problem and "n077" in problem
    assert "n[000-076,078-511] (511 nodes)" in fine


@sandboxed
def test_the_commands_write_a_private_page_beside_their_usual_output(tmp_path, saved):
    with sleeper(tmp_path) as pid:
        for arguments in (["why-hang", pid, "--window", 0.2], ["explain", saved], ["check", "--watch", 0]):
            page = tmp_path / f"{arguments[0]}.html"
            result = gpudoctor_json(*arguments, "--html", page)
            assert (result.get("cause") or result["checks"][0]["name"]) in page.read_text()
            assert stat.S_IMODE(page.stat().st_mode) == 0o600


def test_a_page_that_cannot_be_written_does_not_cost_the_verdict(tmp_path, saved):
    done = gpudoctor("explain", saved, "--html", tmp_path / "no/page.html")
    assert done.returncode == 2 and "cannot write" in done.stderr
    assert "dataloader-wait" in done.stdout
