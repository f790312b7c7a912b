import os
import signal
import sys

import pytest

from gpudoctor.probes.procfs import ProcFs
from tests.support.cli import GPUDOCTOR, wait_until

ECHO = """
for signum in (signal.SIGUSR1, signal.SIGUSR2):
    signal.signal(signum, lambda caught, _: os.write(1, b"%d\\n" % caught))
os.write(1, b"ready\\n")
while True: time.sleep(0.02)
"""


def start_ready(supervised, source, *options):
    child = supervised.start(source, *options)
    assert child.stdout.readline() == "ready\n"
    return child


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_each_signal_arrives_once_and_a_stop_is_final(supervised, jobs, stop):
    child = start_ready(supervised, ECHO)
    for send, signum in [(os.kill, signal.SIGUSR1), (os.killpg, signal.SIGUSR2)]:
        send(child.pid, signum)
        assert child.stdout.readline() == f"{signum:d}\n"
    child.send_signal(stop)
    assert child.communicate()[0] == ""
    assert child.returncode == 128 + stop
    assert supervised.column("reason") == [f"told to stop by signal {stop:d} ({stop.name})"]
    assert jobs.alive() == []


def test_a_job_may_save_its_work_after_sigterm(supervised):
    save = "signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.5), print('saved'), sys.exit(0)))\n"
    child = start_ready(supervised, save + ECHO)
    child.terminate()
    assert (child.communicate()[0], child.returncode) == ("saved\n", 0)


def test_it_has_as_long_to_save_below_a_wrapper_script(jobs):
    save = "signal.signal(signal.SIGTERM, lambda *_: (time.sleep(4), print('saved'), sys.exit(0)))\n"
    child = jobs.start(
        GPUDOCTOR, "run", "sh", "-c", '"$@"; exit', "-", sys.executable, jobs.script(save + ECHO)
    )
    assert child.stdout.readline() == "ready\n"
    child.terminate()
    assert (child.communicate()[0], child.returncode) == ("saved\n", 143)


def test_a_job_that_ignores_sigterm_is_killed(supervised, jobs):
    child = start_ready(supervised, "signal.signal(signal.SIGTERM, signal.SIG_IGN)\n" + ECHO)
    child.terminate()
    assert child.wait(120) == 137
    assert jobs.alive() == []


def test_sigterm_cuts_the_back_off_short(supervised):
    child = supervised.start("sys.exit(3)", "--restart-delay", 999)
    assert any("restarting in" in line for line in child.stderr)
    child.terminate()
    assert child.wait(60) == 3
    assert supervised.column("action") == ["stop"]


def test_dying_of_a_signal_that_we_passed_on_is_not_restarted(supervised):
    child = start_ready(supervised, "print('ready', flush=True); time.sleep(999)")
    child.send_signal(signal.SIGUSR1)
    assert child.wait() == 128 + signal.SIGUSR1
    assert supervised.column("action") == ["stop"]


def test_the_job_and_its_output_outlive_a_killed_supervisor(supervised, jobs):
    source = """
print("ready", flush=True)
supervisor = int(os.environ["GPUDOCTOR_SUPERVISOR"].split()[0])
while os.getppid() == supervisor: time.sleep(0.02)
for line in range(50_000): print(line)
"""
    child = start_ready(supervised, source)
    os.killpg(child.pid, signal.SIGKILL)
    assert child.stdout.read().split() == [str(line) for line in range(50_000)]
    wait_until(lambda: not jobs.alive())


def test_a_killed_lookout_is_replaced(supervised):
    child = start_ready(supervised, ECHO)

    def lookouts():
        return {
            one.pid
            for one in ProcFs().table().values()
            if (one.parent, one.name) == (child.pid, "gpudoctor-watch")
        }

    [first] = wait_until(lookouts)
    os.kill(first, signal.SIGKILL)
    wait_until(lambda: lookouts() - {first})
    assert child.poll() is None
