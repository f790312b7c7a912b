"""Real DataLoaders, and the processes that only look like their orphans."""

import sys
from pathlib import Path

import pytest

from tests.support.cli import gpudoctor, gpudoctor_json
from tests.support.holders import alive, by_pid, holders, kill, launch, orphans, program, start
from tests.support.sandbox import sandboxed

LOADERS = str(Path(__file__).parent / "programs/loaders.py")
# A Python that adopts orphans and shares their session, so that neither gives them away.
SUBREAPER = [
    sys.executable,
    "-c",
    "import ctypes, signal, subprocess, sys; ctypes.CDLL(None).prctl(36, 1); "
    "signal.signal(signal.SIGCHLD, signal.SIG_IGN); subprocess.Popen(sys.argv[1:]); signal.pause()",
]
# This one shares their stack address too, because it never calls exec.
FORKING_SUBREAPER = [
    sys.executable,
    "-c",
    "import ctypes, os, runpy, signal, sys; ctypes.CDLL(None).prctl(36, 1); del sys.argv[:2]; "
    "os.fork() and (os.wait(), signal.pause()); runpy.run_path(sys.argv[0], run_name='__main__')",
]


@pytest.mark.parametrize(
    ("arguments", "prefix"),
    [
        (["fork"], []),
        (["fork", "--unnamed"], SUBREAPER),
        (["spawn", "--unnamed"], SUBREAPER),
        (["forkserver"], SUBREAPER),
        (["fork"], FORKING_SUBREAPER),
    ],
    ids=["fork", "fork-unnamed", "spawn-unnamed", "forkserver", "forked-ancestor"],
)
@sandboxed
def test_a_worker_is_spared_while_its_trainer_lives_and_reaped_after(arguments, prefix):
    trainer, worker = launch([*prefix, sys.executable, LOADERS, *arguments])
    refused = gpudoctor_json("reap", worker, "--yes")
    assert refused["targets"] == []
    assert "DataLoader worker of a live process" in by_pid(refused["spared"])[worker]["reason"]

    kill(trainer)
    [target] = gpudoctor_json("reap", "--yes")["targets"]
    assert (target["pid"], target["role"], target["outcome"]) == (worker, "dataloader-worker", "terminated")
    assert not alive(worker)


@sandboxed
def test_detached_jobs_daemons_and_writers_are_spared(tmp_path):
    (tmp_path / "train.py").write_text(program("gpu(); ready(fork('pt_data_worker'))"))
    train = f"{sys.executable} -S {tmp_path}/train.py"
    nohup, nohup_worker = launch(["sh", "-c", f"nohup {train} &"])
    setsid, setsid_worker = launch(["setsid", "--fork", *train.split()], env={"RANK": "1"})
    daemon, daemon_worker = start("""
        if os.fork(): os._exit(0)
        os.setsid()
        if os.fork(): os._exit(0)
        gpu(); ready(fork('pt_data_worker'))
    """)
    rank, writer, orphan = start("gpu(); ready(fork(), fork('pt_data_worker'))", env={"RANK": "5"})
    server, engine = start("gpu(); ready(fork('VLLM::EngineCore'))")
    [persistenced] = start("os.fork() and os._exit(0); name('nvidia-persistenced'); gpu(); ready()")
    [desktop] = start("name('Xorg'); gpu(); ready()")
    kill(rank), kill(server)

    assert holders()[writer]["role"] == "other"
    result = gpudoctor_json("reap", "--yes")
    spared = by_pid(result["spared"])
    assert list(by_pid(result["targets"])) == [orphan]
    live = {nohup, nohup_worker, setsid, setsid_worker, daemon_worker, persistenced, desktop}
    assert spared.keys() == live | {daemon, writer, engine}
    assert all(map(alive, spared))
    commands = {pid: one["command"] for pid, one in spared.items() if one["command"]}
    assert commands == {pid: f"gpudoctor reap {pid}" for pid in (daemon, writer, engine)}

    [idle] = start("ready()")
    named = gpudoctor_json("reap", "--yes", engine, writer, nohup_worker, persistenced, desktop, idle)
    assert by_pid(named["targets"]).keys() == {engine, writer}
    assert all(map(alive, live | {idle})) and not alive(engine) and not alive(writer)


@sandboxed
def test_a_trainer_that_is_pid_1_of_its_container_keeps_its_workers():
    start("gpu(); ready(fork('pt_data_worker'))", prefix=["unshare", "--pid", "--fork"])
    result = gpudoctor_json("fds")
    assert (len(result["holders"]), result["findings"]) == (2, [])


@sandboxed
def test_a_parent_that_shares_the_open_device_vetoes_other_evidence():
    # After exec its stack is elsewhere, as an adopter's would be.
    again = program("ready(int(sys.argv[1]))")
    _, worker = start(f"""
        os.set_inheritable(gpu(), True)
        os.execv(sys.executable, [sys.executable, "-S", "-c", {again!r}, str(fork("pt_data_worker"))])
    """)
    assert "shares its open devices" in holders()[worker]["reason"]


@sandboxed
def test_a_trainer_that_leaves_its_session_keeps_its_workers():
    trainer, worker = start("""
        if os.fork(): os._exit(0)
        gpu(); worker = fork('pt_data_worker'); os.setsid(); ready(worker)
    """)
    assert holders()[worker]["standing"] == "protected" and alive(trainer)


@sandboxed
def test_inductors_pool_is_an_orphan_once_the_rank_that_it_names_is_gone(tmp_path):
    pool = tmp_path / "torch/_inductor/compile_worker/__main__.py"
    pool.parent.mkdir(parents=True)
    pool.write_text(program("gpu(); ready(os.getppid(), fork())"))
    server, rank, worker = start(
        f"import subprocess; subprocess.Popen([sys.executable, '{pool}', f'--parent={{os.getpid()}}'])",
        prefix=SUBREAPER,
    )
    assert gpudoctor("reap", "--dry-run").returncode == 0
    kill(rank)
    assert {pid: (h["role"], h["orphan"]) for pid, h in holders().items()} == dict.fromkeys(
        (server, worker), ("compile-worker", True)
    )


@sandboxed
def test_a_worker_that_holds_no_device_is_none_of_our_business():
    _, workers = orphans("pass")
    assert gpudoctor_json("reap", "--yes")["targets"] == [] and all(map(alive, workers))
