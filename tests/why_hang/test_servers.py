"""Home-made servers, idle and stuck, and jobs that have no rank."""

import os
import signal
import socket
import sys
import textwrap

import psutil
import pytest

from gpudoctor.demo.launch import torchrun
from tests.support.cli import gpudoctor, gpudoctor_json, wait_until
from tests.support.holders import kill, launch, program
from tests.support.sandbox import sandboxed

SERVER = """
import asyncio, multiprocessing, socket, zmq

def engine():
    inbox = zmq.Context().socket(zmq.PULL)
    inbox.bind("ipc://inbox")
    ready("engine")
    while True:
        request = inbox.recv_string()
        ready("request")
        exec(request)

async def serve():
    inbox = zmq.Context().socket(zmq.PUSH)
    inbox.connect("ipc://inbox")
    clients = []

    async def handle(reader, writer):
        clients.append(writer)
        inbox.send_string((await reader.readline()).decode())

    server = await asyncio.start_server(handle, "127.0.0.1", 0)
    ready("front")
    await server.serve_forever()

multiprocessing.get_context("fork").Process(target=engine).start()
asyncio.run(serve())
"""
STUCK = "os.mkfifo('weights'); open('weights')"
RANK_VARIABLES = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_PORT": "1"}


def look(pid):
    return gpudoctor_json("why-hang", pid, "--window", "1")


@pytest.fixture
def server(start, tmp_path):
    """Its pid, and a function that sends a request and returns the client's socket."""
    pid = start(SERVER, ready=2)
    [address] = (one.laddr for one in psutil.Process(pid).net_connections() if one.status == "LISTEN")
    with socket.socket() as client:

        def ask(request):
            client.connect(address)
            client.sendall(request.encode() + b"\n")
            wait_until((tmp_path / "job/ready-request").exists)
            return client

        yield pid, ask


def test_a_server_without_requests_is_idle(server):
    report = look(server[0])
    assert (report["verdict"], report["state"], report["culprit_ranks"]) == ("unclear", "idle", [])
    assert "or has lost one" in report["headline"]


@pytest.mark.parametrize(("work", "cause"), [(STUCK, "file-io"), ("threading.Event().wait()", "lock-wait")])
def test_a_client_that_waits_behind_a_stuck_engine_makes_it_hung(server, work, cause):
    pid, ask = server
    ask(work)
    report = look(pid)
    assert (report["verdict"], report["cause"]) == ("hung", cause)
    assert report["chain"][-1]["pid"] == psutil.Process(pid).children()[0].pid


def test_a_stuck_engine_that_nobody_waits_for_is_only_a_suspect(server):
    pid, ask = server
    ask(STUCK).close()
    report = look(pid)
    assert (report["verdict"], report["state"], report["cause"]) == ("unclear", None, "file-io")


def test_a_handler_that_sticks_on_a_connection_that_was_answered_before_is_a_suspect(start, tmp_path):
    pid = start("""
        import socketserver
        os.mkfifo("weights")
        class Handler(socketserver.StreamRequestHandler):
            def handle(self):
                self.wfile.write(self.rfile.readline())
                self.rfile.readline(); ready("request"); open("weights")
        server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler)
        ready(); server.serve_forever()
        """)
    [port] = psutil.Process(pid).net_connections()
    with socket.create_connection(port.laddr) as client:
        client.sendall(b"one\ntwo\n")
        wait_until((tmp_path / "job/ready-request").exists)
        report = look(pid)
    assert (report["verdict"], report["state"], report["cause"]) == ("unclear", None, "file-io")


def test_a_count_of_requests_does_not_clear_a_replica_that_is_stuck(start):
    pid = start(
        f"""
        import itertools, multiprocessing, socketserver
        def stuck(): ready("stuck"); {STUCK}
        def serving():
            for number in itertools.count():
                print("served batch", number, flush=True); ready("serving"); time.sleep(0.05)
        for replica in (stuck, serving): multiprocessing.get_context("fork").Process(target=replica).start()
        server = socketserver.TCPServer(("127.0.0.1", 0), None)
        ready("front"); server.serve_forever()
        """,
        ready=3,
    )
    report = look(pid)
    assert (report["verdict"], report["cause"]) == ("unclear", "file-io")


def test_a_request_that_nobody_works_on_may_be_meant_to_wait(server):
    pid, ask = server
    ask("pass")
    report = look(pid)
    assert (report["verdict"], report["cause"], report["culprit_ranks"]) == ("unclear", "engine-stalled", [])


def test_a_slow_request_is_not_hung(server):
    pid, ask = server
    ask("while True: pass")
    report = look(pid)
    assert (report["verdict"], report["state"]) == ("unclear", None)


HEALTHY_WITH_A_WAITING_CLIENT = {
    "a long poll, while the main thread is parked": "threading.Event().wait()",
    "a slow request, beside a thread that listens to a silent server": """
silent = socket.create_server(("127.0.0.1", 0))
feed = socket.create_connection(silent.getsockname())
threading.Thread(target=lambda: feed.recv(1)).start()
multiprocessing.get_context("fork").Process(target=exec, args=["while True: pass"]).start()
asyncio.new_event_loop().run_forever()
""",
}


@pytest.mark.parametrize("kind", HEALTHY_WITH_A_WAITING_CLIENT)
def test_a_waiting_client_alone_does_not_make_a_server_hung(start, kind):
    serving = """
import asyncio, multiprocessing, socket
port = socket.create_server(("127.0.0.1", 0))
client = socket.create_connection(port.getsockname())
client.sendall(b"GET /events")
held = port.accept()
threading.Thread(target=lambda: port.accept()).start()
threading.Timer(0.2, ready).start()
"""
    assert look(start(serving + HEALTHY_WITH_A_WAITING_CLIENT[kind]))["verdict"] == "unclear"


def install(folder, path, source):
    """Write a stand-in for a library's file, and return a line that runs it."""
    file = folder / "site-packages" / path
    file.parent.mkdir(parents=True)
    file.write_text(textwrap.dedent(source))
    return f"import runpy; runpy.run_path({str(file)!r}, globals())"


@pytest.mark.parametrize(
    ("batch", "expected"), [(False, ("unclear", "idle", None)), (True, ("hung", None, "engine-stalled"))]
)
def test_a_scheduler_that_polls_flat_out_is_idle_and_one_that_stays_in_a_batch_is_not(
    start, tmp_path, batch, expected
):
    scheduler = f"""
        import ctypes
        def recv_requests(): sum(range(100_000))
        def run_batch(): ctypes.CDLL(None).sem_wait(ctypes.create_string_buffer(64))
        ready()
        while True:
            recv_requests()
            if {batch}: run_batch()
        """
    report = look(start(install(tmp_path, "sglang/srt/managers/scheduler.py", scheduler)))
    assert (report["verdict"], report["state"], report["cause"]) == expected


@pytest.mark.parametrize("title", ["pt_data_worker", None])
@sandboxed
def test_what_a_dead_rank_has_left_is_not_a_rank(title):
    rank, child = launch([sys.executable, "-c", program(f"ready(fork({title!r}))")], env=RANK_VARIABLES)
    kill(rank)
    for target in ([], [child, "--watch", "--save", "/dev/shm/saved"]):
        report = gpudoctor_json("why-hang", *target, "--window", "0.2")
        assert (report["verdict"], report["state"], report["ranks_seen"]) == ("failed", "dead", 0)
        assert report["findings"][0]["commands"] == ["gpudoctor reap"]


@sandboxed
def test_a_script_that_waits_for_the_output_of_a_dead_job_is_not_its_rank():
    rank = program("fork(); os._exit(1)")
    run = f"subprocess.Popen([sys.executable, '-c', {rank!r}], stdout=subprocess.PIPE, env={RANK_VARIABLES})"
    script = program(f"import subprocess, sys\njob = {run}; job.wait(); ready(); job.stdout.read()")
    [wrapper] = launch([sys.executable, "-c", script])
    report = gpudoctor_json("why-hang", wrapper, "--window", "0.5")
    assert (report["verdict"], report["state"], report["culprit_ranks"]) == ("failed", "dead", [])
    assert f"pid {wrapper} waits for a pipe" in report["findings"][0]["evidence"][-1]


@sandboxed
def test_several_jobs_begin_with_a_table(tmp_path):
    (tmp_path / "torchrun").write_text(program("ready()\nwhile True: pass"))
    (tmp_path / "train.py").write_text(program("gpu('/dev/nvidia1'); ready()"))
    idle = "import asyncio; gpu(); ready(); asyncio.new_event_loop().run_forever()"
    (tmp_path / "kernel.py").write_text(program(idle))
    [launcher] = launch([sys.executable, tmp_path / "torchrun"])
    [stuck] = launch([sys.executable, tmp_path / "train.py"], env={"RANK": "0", "MASTER_PORT": "1"})
    [kernel] = launch([sys.executable, tmp_path / "kernel.py"], env={"RANK": "0", "MASTER_PORT": "2"})
    done = gpudoctor("why-hang", "--window", "1")
    os.kill(launcher, signal.SIGKILL)
    headings, *rows = (line.split() for line in done.stdout.partition("\n\n")[0].splitlines())
    assert headings[:6] == ["PID", "OWNER", "AGE", "RANKS", "GPUS", "STATE"]
    # An age is a number and its unit.
    assert {int(row[0]): [row[1], *row[4:7]] for row in rows} == {
        stuck: ["root", "1", "1", "stalled"],
        kernel: ["root", "1", "0", "idle"],
        launcher: ["root", "0", "-", "starting"],
    }
    assert (int(rows[0][0]), done.returncode) == (stuck, 1)


def test_a_server_that_its_own_parent_waits_for_is_not_idle(start):
    pid = start("""
        import multiprocessing, zmq
        def serve(address):
            inbox = zmq.Context().socket(zmq.REP)
            address.send(inbox.bind_to_random_port("tcp://127.0.0.1"))
            inbox.recv(); ready(); threading.Event().wait()
        ours, theirs = multiprocessing.Pipe()
        multiprocessing.get_context("fork").Process(target=serve, args=[theirs]).start()
        client = zmq.Context().socket(zmq.REQ)
        client.connect(f"tcp://127.0.0.1:{ours.recv()}")
        client.send(b"generate"); client.recv()
        """)
    report = look(pid)
    assert (report["verdict"], report["chain"][-1]["function"]) == ("hung", "serve")


@pytest.mark.parametrize("address", ["ipc://*", "tcp://127.0.0.1:*"])
def test_ranks_whose_leader_waits_on_its_own_zeromq_address_are_idle(start, address):
    source = """
        import torch.distributed as dist, zmq
        dist.init_process_group("gloo")
        inbox, request = zmq.Context().socket(zmq.REP), [None]
        if dist.get_rank() == 0:
            inbox.bind(sys.argv[1]); ready(0); request = [inbox.recv_json()]
        ready(1); dist.broadcast_object_list(request)
        """
    report = look(start(source, address, launcher=torchrun(2), ready=2))
    assert (report["verdict"], report["state"]) == ("unclear", "idle")


def test_ranks_that_share_an_empty_queue_with_their_front_end_are_idle(start):
    source = """
        import multiprocessing, socketserver, torch.distributed as dist
        def serve(rank, inbox):
            dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
            ready(rank); dist.broadcast_object_list([inbox.get() if rank == 0 else None])
        fork = multiprocessing.get_context("fork")
        inbox = fork.Queue()
        for rank in range(2): fork.Process(target=serve, args=(rank, inbox)).start()
        server = socketserver.TCPServer(("127.0.0.1", 0), None)
        ready("front"); server.serve_forever()
        """
    report = look(start(source, ready=3))
    assert (report["verdict"], report["state"]) == ("unclear", "idle")


def test_a_stuck_engine_is_a_suspect_behind_an_event_loop_that_has_no_port(start):
    pid = start(f"""
        import asyncio, multiprocessing
        def engine(): ready(); {STUCK}
        multiprocessing.get_context("fork").Process(target=engine).start()
        asyncio.new_event_loop().run_forever()
        """)
    report = look(pid)
    assert (report["verdict"], report["cause"], report["state"]) == ("unclear", "file-io", None)
