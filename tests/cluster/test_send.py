"""`--send`, with a script that stands in for the bundle. tests/packaging/test_bundle.py sends the real one."""

import os
import shlex
import subprocess

import pytest

from tests.support.cli import GPUDOCTOR, gpudoctor, gpudoctor_json
from tests.support.sandbox import sandboxed


@pytest.fixture
def bundle(tmp_path):
    """Larger than any pipe. It notes where it ran, and who else could get at it."""
    path = tmp_path / "bundle"
    note = f'stat -c "%a %n" "${{0%/*}}" >>{tmp_path}/ran'
    path.write_text(f'#!/bin/sh\n{note}\nexec {GPUDOCTOR} "$@"\n' + "#" * 3_000_000)
    return path


def reached_by(*words):
    return ["--hosts", "n1", "--node-timeout", "60", "--exec", shlex.join(map(str, words))]


def node_gaps(*options):
    return [gap for gap in gpudoctor_json("fds", *options)["gaps"] if "--send" in gap["why"] + gap["fix"]]


@sandboxed
def test_it_runs_in_a_private_folder_that_allows_execution_and_is_then_removed(bundle, tmp_path):
    noexec = tmp_path / "noexec"
    noexec.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "noexec", "none", noexec], check=True)
    assert node_gaps(*reached_by("env", f"TMPDIR={noexec}"), "--send", bundle) == []
    mode, folder = (tmp_path / "ran").read_text().split()
    assert (mode, folder.startswith(str(noexec)), os.path.exists(folder)) == ("700", False, False)
    assert os.listdir(noexec) == []


def test_a_file_that_is_changed_on_the_way_is_not_run(bundle, tmp_path):
    garbling = reached_by(
        "env", f"TMPDIR={tmp_path}", "sh", "-c", 'exec 3<&0; (printf x; cat <&3 &)  | "$@"', "-"
    )
    [gap] = node_gaps(*garbling, "--send", bundle)
    assert "did not arrive whole" in gap["why"]
    assert os.listdir(tmp_path) == ["bundle"]


def test_a_node_without_gpudoctor_is_told_about_it():
    assert len(node_gaps(*reached_by("env"), "--remote-command", "/no/gpudoctor")) == 1


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        (["--send"], "nothing to send"),
        (["--send", "--json"], "nothing to send"),
        (["--send", __file__], "not a program"),
    ],
)
def test_what_cannot_be_sent_is_refused(words, problem):
    done = gpudoctor("fds", *reached_by("env"), *words)
    assert (done.returncode, problem in done.stderr, "make bundle" in done.stderr) == (2, True, True)


@pytest.mark.parametrize(("option", "limit"), [("--send", "128 MiB"), ("--hostfile", "16 MiB")])
def test_a_file_that_is_too_large_is_refused_unread(bundle, option, limit):
    os.truncate(bundle, 1 << 40)
    done = gpudoctor("fds", *reached_by("env"), option, bundle)
    assert (done.returncode, f"is over {limit}" in " ".join(done.stderr.split())) == (2, True)
