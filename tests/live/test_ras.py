"""The RAS client, against a server on loopback that replays what a real NCCL said."""

import json
import socket

import pytest

from gpudoctor.probes.deadline import in_child
from gpudoctor.probes.procfs import ProcFs
from gpudoctor.probes.ras import NoRas, ask_ras
from tests.support.cli import DATA

RECORDING = json.loads((DATA / "hangs" / "nccl-stopped.json").read_text())
SERVER = """
    import json, socket
    replies, knows_json, own_job = json.loads(sys.argv[1])
    server = socket.create_server(("127.0.0.1", int(os.environ["NCCL_RAS_ADDR"].split(":")[1])))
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
            lines.write(replies[form].replace("1347", str(os.getpid()) if own_job else "1347"))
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
    pid, reply = ask(SERVER, knows_json, True)
    ranks = reply.communicators[0].ranks
    assert [(rank.rank, rank.pid) for rank in ranks if not rank.responsive] == [(2, pid)]
    assert any(rank.counts for rank in ranks) == knows_json


@pytest.mark.parametrize("knows_json", [True, False])
def test_another_jobs_answer_is_refused(ask, knows_json):
    with pytest.raises(NoRas, match="another job"):
        ask(SERVER, knows_json, False)


def test_it_connects_only_to_a_socket_that_the_job_holds(ask):
    with socket.create_server(("127.0.0.1", ask.port)) as stranger:
        assert ask("ready(); time.sleep(3600)")[1] is None
        stranger.setblocking(False)
        with pytest.raises(BlockingIOError):
            stranger.accept()
