import signal
import sys

import pytest

from tests.support.cli import wait_until
from tests.support.jobs import PROJECT, python


def monitored(jobs, source, options=""):
    head = f"import gpudoctor\nprint('once')\ngpudoctor.fork_and_monitor(restart_delay=0.01, {options})\n"
    return jobs.script(head + source)


@pytest.mark.parametrize("version", ["3.8", "3.13"])
def test_restarts_until_it_works_and_leaves_nothing_of_a_failure(jobs, version):
    source = """
print(gpudoctor.attempt(), flush=True)
if gpudoctor.attempt() < 2: subprocess.Popen(["sleep", "999"], start_new_session=True)
if gpudoctor.attempt() == 0: raise ValueError
if gpudoctor.attempt() == 1: os.kill(os.getpid(), signal.SIGKILL)
"""
    done = jobs.run(python(version), monitored(jobs, source), env={"PYTHONPATH": PROJECT})
    assert (done.returncode, done.stdout.split()) == (0, ["once", "0", "1", "2"])
    assert "attempt 0 failed: the job raised an exception; restarting in 0.01 s" in done.stderr
    assert "attempt 1 failed: the job was killed by signal 9 (SIGKILL); restarting in 0.02 s" in done.stderr
    assert jobs.alive() == []


@pytest.mark.parametrize(("end", "status"), [("sys.exit(7)", 7), ("os.kill(os.getpid(), 9)", 137)])
def test_gives_up_with_the_childs_status(jobs, end, status):
    done = jobs.run(sys.executable, monitored(jobs, f"print('try', flush=True); {end}", "max_restarts=2"))
    assert (done.returncode, done.stdout.count("try")) == (status, 3)
    assert "giving up after 2 restarts" in done.stderr


@pytest.mark.parametrize("status", [0, 75])
def test_what_a_finished_job_leaves_runs_on(jobs, status):
    source = f"""
subprocess.Popen(["sleep", "999"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
sys.exit({status})
"""
    done = jobs.run(sys.executable, monitored(jobs, source, "clean_exit_codes=[75]"))
    assert (done.returncode, [one.name() for one in jobs.alive()]) == (status, ["sleep"])


def test_a_clean_code_ends_the_job(jobs):
    done = jobs.run(sys.executable, monitored(jobs, "print('try'); sys.exit(75)", "clean_exit_codes=[75]"))
    assert (done.returncode, done.stdout.count("try"), done.stderr) == (75, 1, "")


def test_a_leftover_that_ignores_sigterm_is_gone_before_the_restart(jobs):
    source = """
if gpudoctor.attempt():
    sys.exit(os.path.exists("/proc/" + open("worker").read()) and 5)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
open("worker", "w").write(str(subprocess.Popen(["sleep", "999"], start_new_session=True).pid))
sys.exit(1)
"""
    assert jobs.run(sys.executable, monitored(jobs, source, "max_restarts=1")).returncode == 0


def test_a_failure_that_hangs_on_its_way_out_is_restarted(jobs):
    source = """
if not gpudoctor.attempt():
    threading.Thread(target=time.sleep, args=[999]).start()
    raise ValueError
"""
    assert jobs.run(sys.executable, monitored(jobs, source)).returncode == 0


REPORT = "try: raise ValueError('skipped')\nexcept ValueError: sys.excepthook(*sys.exc_info())\n"
HANDLED = {
    "at the top": REPORT,
    "in a thread": f"one = threading.Thread(target=exec, args=[{REPORT!r}, globals()]); one.start(); one.join()",
    "at exit": f"import atexit; atexit.register(exec, {REPORT!r}, globals())",
    "in a console": "import code; sys.excepthook = lambda *a, f=sys.excepthook: f(*a)\n"
    "code.InteractiveConsole().push('raise ValueError(\"skipped\")')",
}


@pytest.mark.parametrize("version", ["3.8", "3.13"])
@pytest.mark.parametrize("where", HANDLED)
def test_reporting_a_handled_exception_is_no_failure(jobs, where, version):
    script = monitored(jobs, HANDLED[where], "max_restarts=0")
    done = jobs.run(python(version), script, env={"PYTHONPATH": PROJECT})
    assert "ValueError: skipped" in done.stderr
    assert "gpudoctor:" not in done.stderr
    assert done.returncode == 0


@pytest.mark.parametrize("version", ["3.8", "3.13"])
@pytest.mark.parametrize("how", [["job.py"], ["-m", "job"]])
def test_an_uncaught_exception_is_seen_through_the_jobs_own_hook(jobs, how, version):
    monitored(jobs, "sys.excepthook = lambda *a, f=sys.excepthook: f(*a)\nraise ValueError", "max_restarts=0")
    assert "raised an exception" in jobs.run(python(version), *how, env={"PYTHONPATH": PROJECT}).stderr


def test_passes_signals_on_and_does_not_restart_after_sigterm(jobs):
    source = """
signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"notice\\n"))
os.write(1, b"ready\\n")
while True: time.sleep(0.05)
"""
    child = jobs.start(sys.executable, monitored(jobs, source))
    assert [child.stdout.readline() for _ in range(2)] == ["once\n", "ready\n"]
    child.send_signal(signal.SIGUSR1)
    assert child.stdout.readline() == "notice\n"
    child.terminate()
    assert child.communicate() == ("", "")
    assert child.returncode == 143


def test_killing_the_monitor_ends_the_rank(jobs):
    child = jobs.start(sys.executable, monitored(jobs, "print('ready', flush=True); time.sleep(999)"))
    assert [child.stdout.readline() for _ in range(2)] == ["once\n", "ready\n"]
    child.kill()
    wait_until(lambda: not jobs.alive())


def test_a_spawned_worker_gets_no_monitor_of_its_own(jobs):
    source = """
import multiprocessing
def work(): print(os.getppid())
if __name__ == "__main__":
    print(os.getpid(), flush=True)
    worker = multiprocessing.get_context("spawn").Process(target=work); worker.start(); worker.join()
"""
    _, rank, _, parent = jobs.run(sys.executable, monitored(jobs, source)).stdout.split()
    assert parent == rank


@pytest.mark.parametrize(
    ("variables", "number"),
    [
        ({}, 0),
        ({"GPUDOCTOR_ATTEMPT": "2"}, 2),
        ({"TORCHELASTIC_RESTART_COUNT": "1", "TORCHELASTIC_MAX_RESTARTS": "3"}, 1),
        ({"GPUDOCTOR_ATTEMPT": "1", "TORCHELASTIC_RESTART_COUNT": "1", "TORCHELASTIC_MAX_RESTARTS": "3"}, 5),
    ],
)
def test_nested_restarters_never_share_a_number(jobs, variables, number):
    done = jobs.run(sys.executable, "-c", "import gpudoctor; print(gpudoctor.attempt())", env=variables)
    assert done.stdout == f"{number}\n"


def test_the_api_loads_nothing_heavy(jobs):
    done = jobs.run(sys.executable, "-c", "import sys; from gpudoctor import *; print(*sys.modules)")
    assert "gpudoctor.injob.monitor" in done.stdout
    assert not {"torch", "typing", "msgspec", "ctypes", "subprocess", "re"} & set(done.stdout.split())
