"""A scrubbed copy of a look keeps its verdict, and none of its private names."""

import json
import re

import pytest

from gpudoctor.act.scrub.evidence import scrubbed
from gpudoctor.act.scrub.pseudonyms import Pseudonyms
from gpudoctor.collect.saved import encode_evidence
from gpudoctor.diagnose.verdict.judge import judge
from gpudoctor.model.findings import Gap
from gpudoctor.readers.saved import read_saved
from tests.corpus.looks import read_answers
from tests.support.cli import DATA, gpudoctor, gpudoctor_json

SAMPLES = DATA / "evidence"


def answer(evidence):
    report = judge(evidence)
    places = [(link.code, link.ranks, link.function, link.line) for link in report.chain]
    return (
        report.verdict,
        report.cause,
        report.culprit_ranks,
        report.proof,
        report.lasting,
        report.state,
        places,
    )


def test_every_look_of_the_corpus_keeps_its_answer():
    for look in read_answers().values():
        evidence = look.evidence()
        [copy] = read_saved(encode_evidence(scrubbed([evidence], keep_text=False)))
        assert answer(copy) == answer(evidence), look.look


@pytest.fixture
def private(tmp_path):
    """A real look, as if it had been taken on a company's cluster."""
    saved = json.loads((SAMPLES / "format-3.json").read_text())
    [job] = saved["jobs"]
    job["nodes"][0]["addresses"] = ["10.31.7.19", "2a01:4f8:c0c:1::5"]
    job["gaps"] = [
        {"what": "dgx-b[07-08]", "why": "ssh: alice@dgx-b07.acme.com: refused", "fix": "look again"}
    ]
    job["members"][0]["command"] += " --dataset /lustre/oncology/scans --master-addr=10.31.7.19"
    text = json.dumps(saved).replace("node1", "dgx-a03").replace("/job/", "/home/alice/moonshot/")
    (tmp_path / "look.json").write_text(text)
    return tmp_path / "look.json"


def test_the_copy_has_no_private_word_and_the_same_verdict(private, tmp_path):
    copy = tmp_path / "public.json"
    before = gpudoctor_json("explain", private, "--scrub", copy)
    after = gpudoctor_json("explain", copy)
    assert (after["verdict"], after["cause"], after["culprit_ranks"]) == ("hung", "dataloader-wait", [1])
    assert [link["line"] for link in after["chain"]] == [link["line"] for link in before["chain"]]
    secrets = r"alice|moonshot|dgx|acme|oncology|10\.31|2a01|self\.shards|overloaded"
    assert len(set(re.findall(secrets, private.read_text()))) == len(secrets.split("|"))
    assert re.findall(secrets, copy.read_text()) == []


def test_output_and_source_are_kept_when_asked_for(private, tmp_path):
    gpudoctor("explain", private, "--scrub", tmp_path / "public.json", "--keep-text")
    text = (tmp_path / "public.json").read_text()
    assert "self.shards[index]" in text and "overloaded" in text and "alice" not in text


@pytest.mark.parametrize("keep_text", [False, True])
def test_secrets_that_were_saved_unmasked_stay_out_of_the_copy(keep_text):
    key = "q7ZpR2mXv9Lk4TfB8nWc3JyH"
    [job] = read_saved((SAMPLES / "format-2.json").read_bytes())
    job.members[0].command = f"train.py {key} -p{key} -phunter --lr 3"
    thread = job.members[0].threads[0]
    thread.name, thread.source = f"upload-{key}", 'connect("db", "hunter")'
    job.gaps = [Gap("a node", f"its shell said: bad key {key}, password=hunter", "look again")]
    copy = encode_evidence(scrubbed([job], keep_text)).decode()
    assert key not in copy and "hunter" not in copy and "--lr 3" in copy


def test_a_profile_keeps_its_loss(tmp_path):
    before = gpudoctor_json("explain", SAMPLES / "format-2-profile.json", "--scrub", tmp_path / "public.json")
    after = gpudoctor_json("explain", tmp_path / "public.json")
    assert (after["cause"], after["lost_share"]) == ("input-bound", before["lost_share"])


def test_a_log_and_the_file_itself_are_refused(private, tmp_path):
    log = tmp_path / "train.log"
    log.write_text("Traceback (most recent call last):\nValueError: alice\n")
    original = private.read_bytes()
    for arguments in ([log, "--scrub", tmp_path / "public.json"], [private, "--scrub", private]):
        done = gpudoctor("explain", *arguments)
        assert done.returncode == 2 and "--scrub" in done.stderr
    assert private.read_bytes() == original and not (tmp_path / "public.json").exists()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/home/ray/exp/train.py", "/home/name1/name2/train.py"),
        (
            "/opt/acme/lib/python3.11/site-packages/torch/cuda.py",
            "/opt/name1/lib/python3.11/site-packages/torch/cuda.py",
        ),
        ("GPU-7.corp.example:29500 gpu-7", "node1.name1.name2:29500 node1"),
        (
            "10.1.2.3 10.1.9.9 10.2.2.3 192.168.0.1 127.0.1.1",
            "240.0.2.3 240.0.9.9 240.1.2.3 241.0.0.1 127.0.1.1",
        ),
        ("[2a01:4f8::5]:80 [::1]:80", "[2001:db8:0::1]:80 [::1]:80"),
        ("/tmp/torchinductor_bob/ab/x.py", "/tmp/torchinductor_user1/name1/x.py"),
        ("/data/bob.py/notes.txt", "/data/user1.py/name1.txt"),
    ],
)
def test_stand_ins(text, expected):
    assert Pseudonyms(hosts=["gpu-7"], users=["bob"]).name(text) == expected
