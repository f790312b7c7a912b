"""The RAS client, against a server on loopback that replays what a real NCCL said."""

import json
import select
import socket
import sys

import pytest

from gpudoctor.probes.deadline import in_child
from gpudoctor.probes.job.ras import NoRas, ask_ras
from gpudoctor.probes.proc.procfs import ProcFs
from tests.support.cli import DATA, GPUDOCTOR, gpudoctor, gpudoctor_json

RECORDING = json.loads((DATA / "hangs" / "nccl-stopped.json").read_text())
SERVER = """
    import json, socket
    replies, knows_json = json.loads(sys.argv[1])
    server = socket.create_server(("127.0.0.1", int(os.environ["NCCL_RAS_ADDR"].split(":")[1])), reuse_port=True)
    ready()
    stopped_rank = server.accept()
    while True:
        with server.accept()[0] as client, client.makefile("rw") as lines:
            form = "ras.txt"
            while "STATUS" not in (line := lines.readline() or "STATUS"):
                if "FORMAT" in line and knows_json:
                    form = "ras.json"
                refused = "FORMAT" in line and not knows_json
                answer = "SERVER PROTOCOL 2" if "PROTOCOL" in line else "ERROR: Unknown command" if refused else "OK"
                print(answer, file=lines, flush=True)
            lines.write(replies[form].replace("1347", str(os.getpid())))
    """


@pytest.fixture
def ask(start, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    monkeypatch.setenv("NCCL_RAS_ADDR", f"localhost:{port}")

    def run(source, *settings):
        proc, replies = ProcFs(), {name: RECORDING[name] for name in ("ras.json", "ras.txt")}
        rank = proc.process(start(source, json.dumps([replies, *settings])))
        proc.describe([rank])
        return rank.pid, in_child(lambda: ask_ras(proc, [rank]), 60)

    run.port = port
    return run


@pytest.mark.parametrize("knows_json", [True, False])
def test_it_gets_past_a_stopped_rank_and_finds_the_unresponsive_one(ask, knows_json):
    pid, reply = ask(SERVER, knows_json)
    ranks = reply.communicators[0].ranks
    assert [(rank.rank, rank.pid) for rank in ranks if not rank.responsive] == [(2, pid)]
    assert any(rank.counts for rank in ranks) == knows_json


def test_a_port_that_another_job_shares_is_left_alone(ask):
    with socket.create_server(("127.0.0.1", ask.port), reuse_port=True) as stranger:
        with pytest.raises(NoRas, match="another job"):
            ask(SERVER, True)
        assert not was_contacted(stranger)


def test_it_connects_only_to_a_socket_that_the_job_holds(ask):
    with socket.create_server(("127.0.0.1", ask.port)) as stranger:
        with pytest.raises(NoRas, match="no rank listens"):
            ask("ready(); time.sleep(3600)")
        assert not was_contacted(stranger)


def was_contacted(server):
    return bool(select.select([server], [], [], 0)[0])


# A rank whose RAS thread notes each connection. Its peer is on another node, so RAS would have news.
RANK = """
import mmap, socket
with open("libnccl.so.2", "w+b") as library:
    library.write(b"NCCL version 2.27.5+cuda12.9"); library.flush()
    mapped = mmap.mmap(library.fileno(), 0)
with open("libtorch_cpu.so", "w+b") as library:
    library.write(b"stand-in"); library.flush()
    framework = mmap.mmap(library.fileno(), 0)
server = socket.create_server(("127.0.0.1", int(os.environ["NCCL_RAS_ADDR"].split(":")[1])))
def serve():
    while True:
        client, _ = server.accept()
        open("asked", "w").close()
        client.close()
threading.Thread(target=serve, daemon=True).start()
"""
WAIT_FOR_A_PEER = """
exec(compile("def barrier(): ready(); threading.Event().wait()", "/site-packages/torch/distributed_c10d.py", "exec"))
barrier()
"""


def test_no_command_connects_unless_told_to(ask, start, tmp_path):
    asked = tmp_path / "job" / "asked"
    pid = start(RANK + WAIT_FOR_A_PEER, launcher=("env", "RANK=0", "WORLD_SIZE=2", sys.executable))
    elsewhere = ["--hosts", "here", "--exec", "env HOST={host}"]
    for command in (["why-hang", pid, "--window", "0.2"], ["stacks", pid], ["check"], ["fds"], ["contexts"]):
        gpudoctor(*command)
    gpudoctor("why-hang", pid, "--window", "0.2", *elsewhere)
    assert not asked.exists()

    remedy = gpudoctor_json("why-hang", pid, "--window", "0.2")["findings"][0]["remedy"]
    assert "--ras" in remedy
    assert "NCCL 2.27.5 can crash the job when asked while a rank does not answer" in remedy
    for options in ([], elsewhere):
        gpudoctor("why-hang", pid, "--window", "0.2", "--ras", *options)
        asked.unlink()


@pytest.mark.parametrize("flag", [[], ["--ras"]])
def test_watching_connects_only_with_the_flag(ask, start, tmp_path, flag):
    pid = start(RANK + "ready(); first = threading.Lock(); first.acquire(); first.acquire()")
    gpudoctor("why-hang", pid, "--watch", "--window", "0.2", "--hang-after", 6, *flag, cwd=tmp_path)
    assert (tmp_path / "job" / "asked").exists() == bool(flag)


@pytest.mark.parametrize("flag", [[], ["--ras"]])
def test_run_connects_only_with_the_flag_and_once_the_job_stands_still(ask, jobs, flag):
    script = jobs.script(
        RANK
        + """
for step in range(20): print("step", step, flush=True); time.sleep(0.2)
assert not os.path.exists("asked")
first = threading.Lock(); first.acquire(); first.acquire()
"""
    )
    done = jobs.run(GPUDOCTOR, "run", "--hang-after", 6, "--max-restarts", 0, *flag, sys.executable, script)
    assert done.returncode == 143
    assert (jobs.folder / "asked").exists() == bool(flag)
