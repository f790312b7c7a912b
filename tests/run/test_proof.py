"""Which standstills `run` may end by default, and which may be a job that waits for work."""

import json
import socket
import sys
import textwrap

import psutil
import pytest
from msgspec.structs import replace

from gpudoctor.collect.live.observe import Look, observe
from gpudoctor.diagnose.supervision.stall_clock import StallClock
from gpudoctor.diagnose.verdict.judge import judge
from gpudoctor.model.evidence import Evidence, Member
from gpudoctor.model.stacks import CounterSample, Frame, Resource, Syscall, Thread
from tests.support.cli import wait_until

PRELUDE = """
import fcntl, multiprocessing, queue, socket
def ready(): print("ready", flush=True)
def background(target): threading.Thread(target=target, daemon=True).start()
def monitor():
    while True: time.sleep(0.3)
def train_beside_a_port():
    import http.server
    background(http.server.HTTPServer(("127.0.0.1", 0), None).serve_forever)
    os.dup2(os.open("train.log", os.O_CREAT | os.O_WRONLY), 2)
    for step in range(3): print("step", step, file=sys.stderr, flush=True)
def broker():
    global port
    port = socket.socket(); port.bind(("127.0.0.1", 0)); port.listen()
    link = socket.create_connection(port.getsockname())
    if not os.fork(): os.setsid(); os.fork() and os._exit(0); link.close(); time.sleep(3600)
    port.close()
    return link
"""
WAITS = {
    "a poll for a checkpoint": (None, "ready()\nwhile not os.path.exists('checkpoint'): time.sleep(0.3)"),
    "a poll on an event": (None, "stop = threading.Event(); ready()\nwhile not stop.wait(60): pass"),
    "a broker's consumer": (None, "link = broker(); ready(); link.recv(1)"),
    "a consumer in a thread": (
        None,
        "link, tasks = broker(), queue.Queue(); background(lambda: tasks.put(link.recv(1))); ready(); tasks.get()",
    ),
    "a queue that a sleeper may fill": (None, "background(monitor); ready(); queue.Queue().get()"),
    "a child that sleeps": (None, "child = subprocess.Popen(['sleep', '3600']); ready(); child.wait()"),
    "a child that serves": (
        None,
        """
        serve = "import asyncio; print('ready', flush=True); asyncio.new_event_loop().run_forever()"
        subprocess.run([sys.executable, "-c", serve])
        """,
    ),
    "a lock, beside a monitor": (
        "closed",
        "background(monitor); guard = threading.Lock(); guard.acquire(); ready(); guard.acquire()",
    ),
    "a queue without a producer": ("closed", "ready(); queue.Queue().get()"),
    "a process's queue without a producer": (
        "closed",
        "tasks = multiprocessing.Queue(); ready(); tasks.get()",
    ),
    "a queue that requests may fill": (None, "train_beside_a_port(); ready(); queue.Queue().get()"),
    "a dead producer, beside a port for metrics": (
        "closed",
        """
        train_beside_a_port()
        loader = threading.Thread(target=open, args=["no-such-shard"]); loader.start(); loader.join()
        ready(); queue.Queue().get()
        """,
    ),
    "a full pipe": ("closed", "ready(); os.dup2(os.pipe()[1], 2); os.write(2, bytes(1 << 20))"),
    "a file": ("file", "os.mkfifo('shard'); ready(); open('shard')"),
    "a task's file, beside a monitor": (
        "file",
        """
        from concurrent.futures import ThreadPoolExecutor
        os.mkfifo("shard"); background(monitor)
        ThreadPoolExecutor().submit(lambda: (ready(), open("shard"))).result()
        """,
    ),
}


def start(jobs, source):
    script = jobs.script(PRELUDE + textwrap.dedent(source))
    child = jobs.start(sys.executable, script, env={"RANK": "0", "WORLD_SIZE": "1"})
    assert child.stdout.readline() == "ready\n"
    return child


def look_until_hung(pid):
    def look():
        [evidence] = observe(pid, Look(window=0.4))
        return judge(evidence).verdict == "hung" and evidence

    return wait_until(look)


@pytest.mark.parametrize("kind", WAITS)
def test_only_a_wait_with_a_proof_is_ever_called_lasting(jobs, kind):
    proof, source = WAITS[kind]
    evidence = look_until_hung(start(jobs, source).pid)
    evidence.stalled_before = 3600
    report = judge(evidence)
    assert (report.proof, report.lasting) == (proof, proof is not None)


def test_a_job_that_waits_for_work_is_alerted_and_left_running(supervised, jobs):
    source = "while not os.path.exists('checkpoint'): time.sleep(0.2)"
    child = supervised.start(source, "--hang-after", 1, "--notify", "tee alert", env={"COLUMNS": "1000"})
    notice = child.stderr.readline()
    wait_until(lambda: (jobs.folder / "alert").exists() and (jobs.folder / "alert").read_text())
    assert json.loads((jobs.folder / "alert").read_text())["event"] == "stalled"
    (jobs.folder / "checkpoint").touch()
    assert (child.wait(), supervised.column("action")) == (0, ["done"])
    assert "left running" in notice


def test_the_stall_limit_ends_a_job_that_waits_for_work(supervised):
    done = supervised.run("time.sleep(3600)", "--hang-after", 1, "--stall-limit", 3, "--max-restarts", 0)
    assert (done.returncode, supervised.column("cause")) == (143, ["sleep"])
    assert supervised.column("seconds")[0] > 3


@pytest.mark.parametrize("reconnects", [False, True])
def test_an_answer_between_two_looks_resets_the_clock(jobs, reconnects):
    with socket.create_server(("127.0.0.1", 0)) as server:
        source = f"""
            link = socket.create_connection({server.getsockname()})
            ready()
            while link.recv(1):
                if {reconnects}: link = socket.create_connection({server.getsockname()})
            """
        client, clock = start(jobs, source), StallClock()

        def hung_seconds():
            evidence = look_until_hung(client.pid)
            return clock.note(evidence, judge(evidence), evidence.taken_at).hung_seconds, evidence.window

        # We are the server, so we do work of our own. What counts is the client's clock.
        with server.accept()[0] as link, pytest.MonkeyPatch.context() as patch:
            patch.setattr("gpudoctor.collect.live.follow.watch_outsiders", lambda *_: [])
            hung_seconds()
            seconds, window = hung_seconds()
            assert seconds > window
            wakes = psutil.Process(client.pid).num_ctx_switches().voluntary
            link.send(b".")
            wait_until(lambda: psutil.Process(client.pid).num_ctx_switches().voluntary > wakes)
            seconds, window = hung_seconds()
            assert seconds == window


@pytest.mark.parametrize(("silence", "hung_seconds"), [(30.2, 2.0), (90.2, 32.0)])
def test_an_answer_just_after_a_look_resets_the_clock(silence, hung_seconds):
    def look(now, wakes, silent):
        still = [CounterSample(now - 2), CounterSample(now)]
        thread = Thread(
            tid=10,
            main=True,
            frames=[Frame("<module>", "/job/train.py", 7)],
            syscall=Syscall("recvfrom", fd=3),
            resource=Resource(kind="socket", name="10.0.0.9:80", idle_seconds=silent, received=0),
            counters=[replace(one, slices=wakes) for one in still],
        )
        member = Member(rank=0, pid=10, threads=[thread], other_threads=still)
        evidence = Evidence(window=2.0, world_size=1, members=[member])
        return clock.note(evidence, judge(evidence), now).hung_seconds

    clock = StallClock()
    assert (look(100.0, 0, 60.0), look(130.0, 1, silence)) == (2.0, hung_seconds)
