import os
import signal
import subprocess
import sys

import pytest

from gpudoctor.probes.proc.procfs import ProcFs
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


@pytest.mark.parametrize("trap", ["", "trap '' PIPE;", "trap '' XFSZ;"])
def test_the_job_ignores_the_signals_that_the_calling_shell_does(jobs, trap):
    shell = ["sh", "-c", f'{trap} "$@" grep SigIgn /proc/self/status; exit', "-"]
    assert jobs.run(*shell, GPUDOCTOR, "run").stdout == jobs.run(*shell).stdout != ""


def test_a_caller_that_resets_sigpipe_for_its_children_is_not_taken_to_ignore_it(jobs):
    show = ["grep", "SigIgn", "/proc/self/status"]
    assert jobs.run(GPUDOCTOR, "run", *show).stdout == jobs.run(*show).stdout != ""


SHOW_SCRATCH = "print(os.environ['GPUDOCTOR_TRIGGER_FOLDER'], flush=True); sys.stdin.read()"


def start_with_scratch(supervised, source=SHOW_SCRATCH):
    child = supervised.start(source, stdin=subprocess.PIPE, env={"RANK": "0"})
    return child, child.stdout.readline().strip()


def test_a_killed_supervisors_scratch_folder_lasts_as_long_as_its_ranks(supervised):
    leave_the_output = """
print(os.environ["GPUDOCTOR_TRIGGER_FOLDER"], flush=True)
input(); os.close(1); os.close(2); input()
"""
    child, scratch = start_with_scratch(supervised, leave_the_output)
    child.kill()
    child.wait()
    print(file=child.stdin, flush=True)
    assert child.stdout.read() == ""
    os.utime(scratch, (0, 0))
    supervised.run("pass")
    assert os.path.isdir(scratch)
    child.stdin.close()
    wait_until(lambda: not os.path.exists(scratch))


def test_the_next_run_removes_a_scratch_folder_that_nothing_was_left_to_remove(supervised, jobs):
    child, scratch = start_with_scratch(supervised)
    child.send_signal(signal.SIGSTOP)
    for process in sorted(jobs.alive(), key=lambda one: one.pid == child.pid):  # The supervisor last.
        process.kill()
    child.wait()
    wait_until(lambda: not jobs.alive())
    os.utime(scratch, (0, 0))
    supervised.run("pass")
    assert not os.path.exists(scratch)


@pytest.mark.parametrize("module", ["typer", "gpudoctor.probes.proc.procfs"])
def test_ctrl_c_while_modules_load_prints_nothing(jobs, module):
    source = f"""
def interrupt(event, arguments):
    if event == "import" and arguments[0] == {module!r}: os.kill(os.getpid(), signal.SIGINT)
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(interrupt)
from gpudoctor.cli.main import main
main()
"""
    done = jobs.run(sys.executable, jobs.script(source), "fds", "--help")
    assert (done.returncode, done.stdout, done.stderr) == (130, "", "")
