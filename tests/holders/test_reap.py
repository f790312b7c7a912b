import json
import os
import pty
import signal
import socket

import msgspec
import pytest

from gpudoctor.act.reap import safe_kill
from gpudoctor.act.reap.on_node import carry_out, plan_reaping
from gpudoctor.model.holders import Selection
from gpudoctor.model.reaping import Reaping
from gpudoctor.probes.proc.procfs import ProcFs
from tests.support.cli import gpudoctor, gpudoctor_json, wait_until
from tests.support.holders import alive, by_pid, kill, orphans, start, state
from tests.support.pid_reuse import reap_amid_reuse, take_pid
from tests.support.sandbox import NOBODY, as_nobody, sandboxed
from tests.support.stub_nvml import GIB, client


@sandboxed
def test_nothing_is_signalled_without_consent(nvml):
    rank, workers = orphans()
    dry = gpudoctor("reap", "--dry-run", "--yes", env=nvml.env({"compute": [client(rank, 4 * GIB)]}))
    assert dry.returncode == 1 and "should free 4.0 GiB" in dry.stdout
    unasked = gpudoctor("reap")
    assert unasked.returncode == 2 and "--yes" in unasked.stderr
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"n\n")
    assert gpudoctor("reap", stdin=terminal).returncode == 1
    assert all(map(alive, workers))

    os.write(keyboard, b"y\n")
    assert gpudoctor("reap", stdin=terminal).returncode == 0
    assert not any(map(alive, workers))


@sandboxed
def test_escalates_logs_and_reports_the_memory_that_came_back(nvml):
    rank, [stubborn] = orphans("gpu(); signal.signal(signal.SIGTERM, signal.SIG_IGN)", count=1)
    _, [stopped] = orphans(count=1)
    os.kill(stopped, signal.SIGSTOP)
    wait_until(lambda: state(stopped) == "T")
    syslog = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    syslog.bind("/dev/log")
    env = nvml.env({"compute": [client(rank, 4 * GIB, pinned_by=stubborn)]})

    done = gpudoctor("reap", "--yes", "--grace", 1, "--json", env=env)
    result = json.loads(done.stdout)
    assert done.returncode == 0
    outcomes = {target["pid"]: target["outcome"] for target in result["targets"]}
    assert outcomes == {stubborn: "killed", stopped: "terminated"}
    assert (result["expected_memory"], result["freed_memory"]) == (4 * GIB, 4 * GIB)
    for pid in (stubborn, stopped):
        assert f"ends pid {pid} (pt_data_worker)".encode() in syslog.recv(4096, socket.MSG_DONTWAIT)


@sandboxed
def test_filters_leave_other_tenants_alone():
    _, by_job = orphans(env={"SLURM_JOB_ID": "7"})
    _, by_gpu = orphans("gpu('/dev/nvidia1')", env={"SLURM_JOB_ID": "77"})
    _, by_user = orphans(prefix=as_nobody())
    _, others = orphans()
    for flags, expected in ((["--job", 7], by_job), (["--gpu", 1], by_gpu), (["--user", NOBODY], by_user)):
        assert list(by_pid(gpudoctor_json("reap", "--yes", *flags)["targets"])) == expected
    assert all(map(alive, others))


@sandboxed
def test_a_pid_that_is_gone_gets_one_line():
    done = gpudoctor("reap", "--yes", 999)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "no process 999" in done.stderr


@sandboxed
def test_a_plan_from_elsewhere_is_proven_again_and_never_widened():
    _, [planned, reused] = orphans()
    rank, doubtful = start("gpu(); ready(fork())")
    kill(rank)
    plan = msgspec.json.decode(msgspec.json.encode(plan_reaping(Selection())), type=Reaping)
    forged = {"pid": doubtful, "start_ticks": ProcFs().process(doubtful).start_ticks}
    plan.targets.append(msgspec.structs.replace(plan.targets[0], **forged))
    _, later = orphans()
    kill(reused)
    take_pid(reused)

    result = carry_out(plan, grace=5)
    assert {target.pid: target.outcome for target in result.targets} == {
        planned: "terminated",
        reused: "gone",
    }
    assert all(map(alive, (doubtful, reused, *later)))


@pytest.mark.parametrize("pidfds", [True, False])
@sandboxed
def test_a_handle_does_not_follow_its_pid_to_another_process(pidfds, monkeypatch):
    if not pidfds:
        monkeypatch.setattr(safe_kill, "_PIDFD_OPEN", -1)
    _, [first, second] = orphans()
    processes = [ProcFs().process(pid) for pid in (first, second)]
    wait_until(lambda: ProcFs().process(second).age > 0.05)  # Start times are in hundredths.
    with safe_kill.pinned((process.pid, process.start_ticks) for process in processes) as handles:
        kill(first)
        take_pid(first)
        assert [ending.outcome for ending in safe_kill.end_pinned(handles, 30)] == ["gone", "terminated"]
    assert alive(first)


@sandboxed
def test_no_wrong_signal_amid_churn_and_pid_reuse():
    tally = reap_amid_reuse(rounds=30)
    assert (tally.wrong_signals, tally.orphans_left, tally.pids_reused) == (0, 0, 30)


@sandboxed
def test_an_array_task_is_not_taken_for_another_job():
    orphans()
    done = gpudoctor("reap", "--yes", "--job", "4242_7")
    assert done.returncode == 2 and "SLURM_JOB_ID" in done.stderr


@sandboxed
def test_the_plan_says_which_spared_process_keeps_the_memory(nvml):
    rank, worker, writer = start("gpu(); ready(fork('pt_data_worker'), fork('python'))")
    kill(rank)
    plan = gpudoctor_json("reap", "--dry-run", env=nvml.env({"compute": [client(rank, 4 * GIB)]}))
    assert ([target["pid"] for target in plan["targets"]], plan["expected_memory"]) == ([worker], 0)
    assert "keeps 4.0 GiB from coming back" in by_pid(plan["spared"])[writer]["reason"]
    assert "you named it" in gpudoctor("reap", "--dry-run", writer).stdout
