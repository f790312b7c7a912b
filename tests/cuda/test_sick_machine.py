"""Nothing that hangs, crashes or lies in the current directory costs more than its own answer."""

import pytest

from gpudoctor.probes.cuda import nvcc
from tests.support.cli import gpudoctor_json
from tests.support.sandbox import sandboxed
from tests.support.stalled_mount import StalledMount
from tests.support.toolkits import installer, script, write


def test_an_nvcc_that_hangs_is_a_gap_and_not_a_missing_toolkit(machine, monkeypatch):
    monkeypatch.setattr(nvcc, "SECONDS", 0.3)
    script(machine.root / "bin/nvcc", "#!/bin/sh\nexec /bin/sleep 600\n")
    report = machine.report()
    assert (report.root, report.findings, report.exit_status) == (None, [], 3)
    assert "no answer" in report.gaps[0].why


@pytest.mark.parametrize(
    ("on_import", "why"),
    [
        ("import time; time.sleep(600)", "no answer within 3 s"),
        ("raise ImportError('libcudnn.so.9: cannot open')", "ImportError: libcudnn.so.9: cannot open"),
        ("import os; os.kill(os.getpid(), 9)", "it ended with status -9 and no answer"),
    ],
)
def test_a_torch_that_will_not_import_still_has_a_version(machine, on_import, why):
    machine.torch("12.4", on_import=on_import)
    report = machine.report(python_seconds=3)
    assert (report.python.torch.cuda, [gap.why for gap in report.gaps]) == ("12.4", [why])


def test_chatter_on_import_is_ignored(machine):
    machine.torch("12.4", on_import="print('loading {', end='')")
    assert machine.report().python.torch.architectures == ["sm_80", "sm_90"]


def test_nothing_is_run_or_imported_from_the_current_directory(machine, monkeypatch):
    root = installer(machine.root / "usr/local/cuda", "12.4")
    machine.torch("12.4")
    here, alarm = machine.root / "here", machine.root / "alarm"
    for name in ("json.py", "sitecustomize.py", "torch/__init__.py", "torch/version.py"):
        write(here / name, f"open({str(alarm)!r}, 'w')")
    for name in ("nvcc", "python", "bin/nvcc"):
        script(here / name, f"#!/bin/sh\n: > {alarm}\n")
    monkeypatch.chdir(here)
    monkeypatch.setattr("os.geteuid", lambda: 1000)  # Root has a second guard, which would hide this one.
    machine.first_on_path(":.:bin")
    machine.set(PYTHONPATH=":.")
    report = machine.report()
    assert (report.root, report.python.torch.cuda, alarm.exists()) == (str(root), "12.4", False)


def test_root_starts_programs_away_from_the_current_directory(machine, monkeypatch):
    monkeypatch.setattr("os.geteuid", lambda: 0)
    script(machine.root / "bin/python", f"#!/bin/sh\npwd > {machine.root}/started-in\n")
    machine.report()
    assert (machine.root / "started-in").read_text() == "/\n"


@sandboxed
def test_a_stalled_mount_on_path_and_in_a_variable_costs_only_those(machine):
    root = installer(machine.root / "cuda", "12.4")
    (stalled := machine.root / "nfs").mkdir()
    mount = StalledMount(stalled)
    try:
        mount.stall()
        env = {"PATH": f"{stalled}/bin:{root}/bin", "CUDA_HOME": f"{stalled}/cuda"}
        answer = gpudoctor_json("cuda-root", env=env)
    finally:
        mount.close()
    assert (answer["root"], answer["findings"]) == (str(root), [])
    assert [gap["what"] for gap in answer["gaps"][:2]] == [
        f"{stalled}/bin (PATH)",
        f"{stalled}/cuda (CUDA_HOME)",
    ]
