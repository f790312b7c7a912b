"""What `check` and `explain` make of the driver's lines in the kernel log."""

import pytest

from gpudoctor.collect.node import kernel_events
from gpudoctor.model.checkup import KernelLine
from tests.support.logs import explain

# NVIDIA's Xid catalog of October 2025, by immediate action.
RESET_OR_REBOOT = [46, 48, 62, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140, *range(143, 152), 155, 156, 158]
RESTART_THE_JOB = [
    *(8, 11, 13, 25, 31, 32, 39, 40, 41, 60, 68, 69, 70, 71, 72, 75, 76, 77, 80, 88, 89, 94, 139),
    *range(82, 87),
    *range(96, 106),
    *range(126, 136),
]
IGNORE = [37, 38, 43, 44, 63, 66, 67, 92, 93, 106, 107, 121, 137, 141, 152, 153, 157, 160, 161]

SWITCH = "nvidia-nvswitch3: SXid (PCI:0000:c5:00.0): 20034, "
CONTINUED = [SWITCH + "Severity 1 Engine instance 30 Sub-engine instance 00", SWITCH + "Data {0x10000000}"]
FELL_OFF = "NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus."
NO_START = "NVRM: GPU 0000:3b:00.0: RmInitAdapter failed! (0x62:0x40:1941)"


def xid(number, detail="pid=7, name=python, Ch 00000008"):
    return f"NVRM: Xid (PCI:0000:3b:00): {number}, {detail}"


def recovery(to):
    return xid(154, f"GPU recovery action changed from 0x4 (Drain and Reset) to {to}")


@pytest.fixture
def checked(monkeypatch):
    def xids_line(*messages, age=5):
        monkeypatch.setattr(kernel_events, "read_kernel_ring", lambda: [KernelLine(age, m) for m in messages])
        return kernel_events.check_kernel_log()[0]

    return xids_line


@pytest.fixture
def explained(tmp_path):
    def report(message):
        (tmp_path / "dmesg.log").write_text(f"[ 1234.567890] {message}\n")
        return explain(tmp_path / "dmesg.log")

    return report


def test_only_xids_that_need_a_reset_are_problems(checked):
    assert {checked(xid(number)).status for number in RESET_OR_REBOOT} == {"problem"}
    assert {checked(xid(number)).status for number in RESTART_THE_JOB + IGNORE} == {"note"}


def test_explain_blames_the_hardware_for_the_same_xids(explained):
    numbers = RESET_OR_REBOOT + RESTART_THE_JOB + IGNORE
    blamed = {number for number in numbers if explained(xid(number)).cause == "gpu-hardware"}
    assert blamed == {*RESET_OR_REBOOT, 94}


def test_a_contained_memory_error_needs_only_a_restart(explained):
    [finding] = explained(xid(94, "pid=7, Contained: SM (0x1). RST: No, D-RST: No")).findings
    assert finding.restart_helps
    assert "drain" not in finding.remedy.lower()


@pytest.mark.parametrize(
    ("messages", "status"),
    [
        ([SWITCH + "Fatal, Link 30 LTSSM Fault Up", *CONTINUED], "problem"),
        ([SWITCH + "Non-fatal, Link 32 egress non-posted PRIV error", *CONTINUED], "note"),
        ([SWITCH + "something new"], "unknown"),
        ([xid(145, "RLW_SRC_TRACK Fatal XC0 i0"), xid(145, "RLW_SRC_TRACK Nonfatal XC0 i0")], "problem"),
        ([xid(146, "TLW_RX/TLW_RX_PIPE0 Nonfatal XC0 i0")], "note"),
        ([xid(74, "pid=7, name=nonfatal, NVLink: fatal error detected on link 3")], "problem"),
        ([recovery("0x1 (GPU Reset Required)")], "problem"),
        ([recovery("0x2 (Node Reboot Required)")], "problem"),
        ([recovery("0x0 (None)")], "note"),
        ([FELL_OFF], "problem"),
        ([xid(79, "GPU has fallen off the bus."), FELL_OFF], "problem"),
        ([NO_START], "problem"),
        (["NVRM: The NVIDIA GPU 0000:3b:00.0", "NVRM: fallen off the bus and is not responding"], "problem"),
    ],
)
def test_a_line_says_more_than_its_number(checked, messages, status):
    line = checked(*messages)
    assert (line.status, len(line.findings)) == (status, 1)


def test_the_fatal_line_is_quoted_and_its_continuations_are_not_counted(checked):
    fatal = SWITCH + "Fatal, Link 30 LTSSM Fault Up"
    assert checked(fatal, *CONTINUED).findings[0].evidence == [fatal, "logged 1 time"]


def test_a_failed_start_that_has_not_recurred_is_forgotten(checked):
    assert checked(NO_START, age=2 * 3600).status == "ok"


@pytest.mark.parametrize("number", [169, 999])
def test_an_unknown_xid_neither_drains_nor_clears(checked, explained, number):
    assert checked(xid(number)).status == "unknown"
    assert checked(xid(number), xid(48)).status == "problem"
    report = explained(xid(number))
    assert (report.verdict, report.cause) == ("unclear", None)
    [finding] = [one for one in report.findings if one.code == "xid"]
    assert f"Xid {number}" in finding.summary and "no evidence" in finding.summary
