"""Kinds of wait and of slow work that need no torch."""

import textwrap

import pytest

from tests.support.cli import gpudoctor_json
from tests.support.jobs import python

HUNG = {
    "input": ("os.dup2(os.pipe()[0], 0); ready(); input()", "stdin-wait"),
    "os.system": ("os.system(': > ready-; sleep 3600')", "child-wait"),
    "event": ("ready(); threading.Event().wait()", "lock-wait"),
    "own pipe": ("r, w = os.pipe(); ready(); os.read(r, 1)", "ipc-wait"),
    "raw socket": (
        """
        import socket
        server = socket.create_server(("127.0.0.1", 0))
        client = socket.create_connection(server.getsockname(), timeout=3600)
        ready(); client.recv(1)
        """,
        "network-io",
    ),
    "asyncio client": (
        """
        import asyncio, socket
        server = socket.create_server(("127.0.0.1", 0))
        async def fetch():
            reader, writer = await asyncio.open_connection(*server.getsockname())
            ready(); await reader.read(1)
        asyncio.run(fetch())
        """,
        "network-io",
    ),
    "future of a stuck thread": (
        """
        from concurrent.futures import ThreadPoolExecutor
        os.mkfifo("shard")
        def load(): ready(); open("shard")
        ThreadPoolExecutor().submit(load).result()
        """,
        "file-io",
    ),
    "pool": (
        """
        import multiprocessing
        def work(_): ready(); time.sleep(3600)
        multiprocessing.get_context("fork").Pool(3).map(work, [0])
        """,
        "child-wait",
    ),
    "filelock": (
        """
        import filelock, subprocess
        holder = subprocess.Popen(["flock", "cache.lock", "sh", "-c", "echo; sleep 3600"], stdout=subprocess.PIPE)
        holder.stdout.readline(); ready()
        filelock.FileLock("cache.lock").acquire()
        """,
        "file-lock",
    ),
    "retry loop": (
        """
        def connect():
            for attempt in range(10**6):
                try: return open("manifest")
                except OSError: ready(); time.sleep(1)
        connect()
        """,
        "sleep",
    ),
    "exit behind a chatty thread": (
        """
        def beat():
            while True: print("alive", flush=True); ready(); time.sleep(0.1)
        threading.Thread(target=beat).start()
        """,
        "shutdown-wait",
    ),
    "logging to a full pipe": (
        "import logging; os.dup2(os.pipe()[1], 2); ready(); logging.error('x' * 10**6)",
        "stdout-blocked",
    ),
    "500 threads": (
        """
        for _ in range(500): threading.Thread(target=threading.Event().wait, daemon=True).start()
        ready(); time.sleep(3600)
        """,
        "sleep",
    ),
}
MOVING = {
    "slow steps": """
        def train():
            for step in range(10**6): ready(); time.sleep(0.4)
        train()
        """,
    "steps longer than the window": """
        def train():
            for step in range(10**6): ready(); time.sleep(6)
        train()
        """,
    "slow writer": """
        with open("checkpoint", "wb", buffering=0) as file:
            while True: file.write(b"x" * 1000); ready(); time.sleep(0.2)
        """,
    "slow download": """
        import socket
        server = socket.create_server(("127.0.0.1", 0))
        client = socket.create_connection(server.getsockname())
        if not os.fork():
            peer = server.accept()[0]
            while True: peer.send(b"x"); time.sleep(0.7)
        ready(); client.makefile("rb").read()
        """,
    "busy child": "ready(); os.system('while :; do :; done')",
    "fed by a thread": """
        import queue
        batches = queue.Queue()
        def produce():
            while True: batches.put(1); time.sleep(0.3)
        threading.Thread(target=produce).start(); ready()
        while True: batches.get()
        """,
    "thread that trains while the main one sleeps": """
        def train():
            while True: sum(range(500000)); ready(); time.sleep(0.05)
        threading.Thread(target=train).start()
        while True: time.sleep(30)
        """,
    "child that is polled": """
        import subprocess
        child = subprocess.Popen("while :; do head -c 400000 /dev/zero > shard; sleep .1; done", shell=True)
        while child.poll() is None: ready(); time.sleep(0.5)
        """,
    "steps that only the log shows": """
        import itertools
        for number in itertools.count(): print("step", number, flush=True); ready(); time.sleep(0.3)
        """,
    "server that waits for its queue": """
        import queue, socket
        server = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=lambda: server.accept()).start()
        ready(); queue.Queue().get()
        """,
    "idle server": """
        import http.server
        server = http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler)
        ready(); server.serve_forever()
        """,
}
PROVEN_TO_MOVE = ("slow steps", "slow download", "steps that only the log shows")


@pytest.mark.parametrize("kind", HUNG)
def test_a_wait_gets_its_code(start, kind):
    source, cause = HUNG[kind]
    report = gpudoctor_json("why-hang", start(source), "--window", "1.2")
    assert (report["verdict"], report["cause"]) == ("hung", cause), report


@pytest.mark.parametrize("kind", MOVING)
def test_slow_work_is_never_hung(start, kind):
    report = gpudoctor_json("why-hang", start(MOVING[kind]))
    allowed = ["progressing"] if kind in PROVEN_TO_MOVE else ["progressing", "unclear"]
    assert report["verdict"] in allowed, report


def test_a_stuck_thread_is_named_where_python_does_not_know_its_id(start):
    pid = start(HUNG["future of a stuck thread"][0], launcher=(python("3.10"),))
    report = gpudoctor_json("why-hang", pid, "--window", "1.2")
    assert (report["verdict"], report["cause"]) == ("hung", "file-io")
    assert report["chain"][-1]["resource"].endswith("/shard")


def test_a_dump_that_is_cut_off_does_not_make_another_thread_the_main_one(start):
    source = "import gpudoctor; gpudoctor.enable_stack_dumps()\n" + textwrap.dedent(HUNG["500 threads"][0])
    report = gpudoctor_json("why-hang", start(source), "--window", "1.2", "--faulthandler")
    assert (report["verdict"], report["cause"]) == ("hung", "sleep")
    assert "100 threads" in report["gaps"][0]["why"]


def test_no_secret_and_no_unwritable_file_is_taken_from_the_output(start, tmp_path):
    (tmp_path / "private").write_text("only for root\n")
    source = f"""
        print("logged in with password=hunter2", flush=True)
        os.dup2(os.open({str(tmp_path / "private")!r}, os.O_PATH), 2)
        ready(); time.sleep(3600)
        """
    gpudoctor_json("why-hang", start(source), "--window", "0.2", "--save", tmp_path / "saved")
    saved = (tmp_path / "saved").read_text()
    assert "logged in with" in saved
    assert "hunter2" not in saved.partition('"output"')[2]
    assert "only for root" not in saved
