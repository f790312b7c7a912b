"""`run` ends a job only with the verdict, its proof, and no sign of work anywhere."""

import sys

import pytest

from tests.support.cli import GPUDOCTOR
from tests.support.jobs import python

# Each job goes on until the test releases it, so nothing depends on how long a look takes.
PRELUDE = """
import fcntl
released = lambda: os.path.exists("release")
def compute():
    while not released(): sum(range(300000)); time.sleep(0.02)
def lock_out(work):
    first, second = open("lock", "w"), open("lock", "w")
    fcntl.flock(first, fcntl.LOCK_EX)
    threading.Thread(target=lambda: (work(), first.close()), daemon=True).start()
    fcntl.flock(second, fcntl.LOCK_EX)
def await_release():
    while not released(): time.sleep(0.2)
WRITE_SHARDS = "until [ -e release ]; do head -c 400000 /dev/zero > shard; sleep .1; done"
"""
AT_WORK = {
    "a thread, while the main one sleeps": "threading.Thread(target=compute).start(); await_release()",
    "a child that is polled": """
child = subprocess.Popen(WRITE_SHARDS, shell=True)
while child.poll() is None: time.sleep(0.2)
""",
    "an idle server": """
import http.server, queue
requests = queue.Queue()
server = http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler)
threading.Thread(target=server.serve_forever, daemon=True).start()
threading.Thread(target=lambda: (await_release(), requests.put(None))).start()
requests.get()
""",
}
# The main thread of each is really stuck, so that only the second ground can spare it.
BESIDE_A_HANG = {
    "a thread": ("lock_out(compute)", "uses the CPU"),
    "a detached process": (
        "subprocess.run(['setsid', '-f', 'sh', '-c', WRITE_SHARDS]); lock_out(await_release)",
        "(pid",
    ),
    "short-lived threads": (
        """
def start_threads():
    while not released():
        threading.Thread(target=sum, args=(range(3000000),)).start(); time.sleep(0.2)
lock_out(start_threads)
""",
        "uses the CPU",
    ),
    "new messages": (
        """
import random, string
def report():
    while not released():
        print("uploaded", "".join(random.choices(string.ascii_lowercase, k=9)), flush=True); time.sleep(0.2)
lock_out(report)
""",
        "it printed 'uploaded",
    ),
}


def notice_then_finish(child, jobs):
    """The first thing that `run` says about the job, which must then finish unharmed."""
    notice = next(line for line in child.stderr if line.startswith("gpudoctor"))
    (jobs.folder / "release").touch()
    child.communicate()
    assert child.returncode == 0, notice
    return notice


def start(supervised, jobs, source, interpreter=sys.executable):
    command = supervised.command(PRELUDE + source, "--hang-after", 2, "--max-restarts", 0, python=interpreter)
    return jobs.start(*command, env={"COLUMNS": "1000"})


@pytest.mark.parametrize("kind", AT_WORK)
def test_a_job_whose_main_thread_only_waits_is_left_running(supervised, jobs, kind):
    assert "left running" in notice_then_finish(start(supervised, jobs, AT_WORK[kind]), jobs)


@pytest.mark.parametrize("kind", BESIDE_A_HANG)
def test_work_anywhere_outweighs_the_verdict(supervised, jobs, kind):
    source, sign = BESIDE_A_HANG[kind]
    notice = notice_then_finish(start(supervised, jobs, source), jobs)
    assert "seemed hung" in notice
    assert sign in notice


def test_a_working_thread_is_seen_where_python_does_not_know_its_id(supervised, jobs):
    source = "worker = threading.Thread(target=compute); worker.start(); worker.join()"
    assert "left running" in notice_then_finish(start(supervised, jobs, source, python("3.10")), jobs)


def test_an_idle_python_does_not_speak_for_a_working_script(jobs):
    script = f"""
        {sys.executable} -c 'import time; time.sleep(3600)' &
        until [ -e release ]; do head -c 400000 /dev/zero > shard; sleep .1; done; kill $!
        """
    child = jobs.start(GPUDOCTOR, "run", "--hang-after", 2, "--", "sh", "-c", script, env={"COLUMNS": "1000"})
    assert "left running" in notice_then_finish(child, jobs)


def test_heartbeats_and_polls_do_not_keep_a_hang_alive(supervised):
    source = """
def beat():
    while True:
        print(time.strftime("%H:%M:%S"), "alive for", time.monotonic(), "s, step 7", flush=True); time.sleep(0.1)
def poll():
    while True: os.path.exists("flag"); time.sleep(0.01)
for target in (beat, poll): threading.Thread(target=target, daemon=True).start()
subprocess.Popen("while :; do echo still here; sleep 1; done", shell=True)
os.mkfifo("shard"); open("shard")
"""
    done = supervised.run(source, "--hang-after", 3, "--max-restarts", 0)
    assert (done.returncode, supervised.column("cause")) == (143, ["file-io"])
