import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from gpudoctor.injob.stack_dumps import FOLDER_PREFIX, SIGNALS, SWEEP_STAMP, marker_name
from gpudoctor.probes.job.signal_dump import NoDump, dump_by_signal
from gpudoctor.probes.proc.procfs import ProcFs
from tests.support.cli import wait_until
from tests.support.jobs import PROJECT, python

PROC = ProcFs()
ENABLE = "import gpudoctor\nassert gpudoctor.enable_stack_dumps()\n"
# It catches the signal too, as some other library might, and would tell us if it were sent.
TELLTALE = f"signal.signal({SIGNALS[0]}, lambda *_: os._exit(9))\n"
WAIT = """
def stuck_here():
    print(os.getpid(), flush=True); sys.stdin.readline()
stuck_here()
"""


def start(jobs, source, *interpreter):
    command = [*(interpreter or [sys.executable]), jobs.script(source)]
    child = jobs.start(*command, stdin=subprocess.PIPE, env={"PYTHONPATH": PROJECT})
    return child, int(child.stdout.readline())


def described(pid):
    process = PROC.process(pid)
    PROC.describe([process])
    return process


def main_functions(pid):
    [main] = [thread for thread in dump_by_signal(PROC, described(pid)) if thread.main]
    return [frame.function for frame in main.frames]


def marker_of(pid):
    return Path(f"/tmp/{FOLDER_PREFIX}{os.geteuid()}", marker_name(pid, PROC.process(pid).start_ticks))


def assert_refused(child, pid, why="no valid marker"):
    with pytest.raises(NoDump) as refusal:
        dump_by_signal(PROC, described(pid))
    assert why in refusal.value.gap.why
    child.send_signal(signal.SIGCONT)
    child.communicate("\n")
    assert child.returncode == 0


@pytest.mark.parametrize("version", ["3.8", "3.11", "3.13"])
def test_dumps_every_thread_again_and_again(jobs, version):
    helper = "threading.Thread(target=time.sleep, args=[999], daemon=True).start()\n"
    child, pid = start(jobs, ENABLE + ENABLE + helper + WAIT, python(version))
    marker = marker_of(pid)
    for _ in range(3):
        assert main_functions(pid) == ["stuck_here", "<module>"]
    assert len(dump_by_signal(PROC, described(pid))) == 2
    assert child.communicate("\n") == ("", "")
    assert not marker.exists()


def test_a_forked_worker_answers_for_itself(jobs):
    child, worker = start(jobs, ENABLE + "if os.fork(): os.wait(); sys.exit()\n" + WAIT)
    assert main_functions(worker) == ["stuck_here", "<module>"]
    assert main_functions(child.pid) == ["<module>"]
    assert "stuck_here" not in marker_of(child.pid).read_text()


def test_leaves_a_signal_that_is_in_use_alone(jobs):
    child, pid = start(jobs, TELLTALE + ENABLE + WAIT)
    assert main_functions(pid)[0] == "stuck_here"
    child.communicate("\n")
    assert child.returncode == 0


def test_no_thread_is_called_main_when_faulthandler_dropped_it(jobs):
    crowd = "for _ in range(110): threading.Thread(target=time.sleep, args=[999], daemon=True).start()\n"
    _, pid = start(jobs, ENABLE + crowd + WAIT)
    assert not any(thread.main for thread in dump_by_signal(PROC, described(pid)))


def test_reaches_into_a_container(jobs):
    container = ["unshare", "--user", "--map-root-user", "--mount", "--pid", "--fork", "--mount-proc"]
    if subprocess.run([*container, "true"], capture_output=True).returncode:
        pytest.skip("cannot make namespaces")
    own_tmp = "subprocess.run(['mount', '-t', 'tmpfs', 'none', '/tmp'], check=True)\n"
    source = "from gpudoctor import enable_stack_dumps\n" + own_tmp + "enable_stack_dumps()\n" + WAIT
    child, inner_pid = start(jobs, source, *container, sys.executable)
    [pid] = [process.pid for process in PROC.table().values() if process.parent == child.pid]
    assert inner_pid == 1
    assert main_functions(pid)[0] == "stuck_here"


def test_never_signals_without_a_marker(jobs):
    assert_refused(*start(jobs, TELLTALE + WAIT))


def test_a_marker_does_not_outlive_exec(jobs):
    other = jobs.script(TELLTALE + WAIT, "other.py")
    child, pid = start(jobs, ENABLE + f"os.execv(sys.executable, [sys.executable, {str(other)!r}])")
    assert marker_of(pid).exists()
    assert_refused(child, pid)


def test_never_signals_once_the_handler_is_gone(jobs):
    child, pid = start(jobs, ENABLE + f"signal.signal({SIGNALS[0]}, signal.SIG_DFL)\n" + WAIT)
    assert_refused(child, pid, "no longer catches")


def test_never_signals_a_stopped_process(jobs):
    child, pid = start(jobs, ENABLE + WAIT)
    child.send_signal(signal.SIGSTOP)
    wait_until(lambda: PROC.process(pid).state == "T")
    assert_refused(child, pid, "stopped")


def test_says_so_when_there_is_no_answer(jobs):
    child, pid = start(jobs, ENABLE + f"signal.signal({SIGNALS[0]}, lambda *_: None)\n" + WAIT)
    assert_refused(child, pid, "did not answer")


@pytest.mark.parametrize("flaw", ["symlink", "hard link", "writable", "owner", "start time", "signal"])
def test_a_flawed_marker_is_no_marker(jobs, flaw):
    child, pid = start(jobs, ENABLE + WAIT)
    marker = marker_of(pid)
    aside = marker.with_name(f"{marker.name}.aside")
    if flaw == "symlink":
        marker.rename(aside)
        marker.symlink_to(aside)
    elif flaw == "hard link":
        os.link(marker, aside)
    elif flaw == "writable":
        marker.chmod(0o666)
    elif flaw == "owner":
        if os.geteuid():
            pytest.skip("needs root")
        os.chown(marker, 12345, 12345)
    elif flaw == "start time":
        marker.write_text(marker.read_text().replace("start=", "start=1"))
    else:
        marker.write_text(marker.read_text().replace(f"signal={SIGNALS[0]}", f"signal={signal.SIGINT:d}"))
    assert_refused(child, pid)
    aside.unlink(missing_ok=True)


def test_the_markers_of_dead_processes_are_tidied_away(jobs):
    (dead, dead_pid), (_, live_pid) = start(jobs, ENABLE + WAIT), start(jobs, ENABLE + WAIT)
    stale, live = marker_of(dead_pid), marker_of(live_pid)
    dead.kill()
    dead.wait()
    for path in (stale, live, live.with_name(SWEEP_STAMP)):
        os.utime(path, (0, 0))
    start(jobs, ENABLE + WAIT)
    wait_until(lambda: not stale.exists())  # Another test's process may have taken the turn.
    assert live.exists()


def test_a_limit_above_the_largest_table_is_left_alone(jobs):
    source = """
import resource
from gpudoctor.injob import descriptors
descriptors._LARGEST_TABLE = 128
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
print(*(descriptors.move_out_of_reach(os.dup(1)) for _ in range(2)), *resource.getrlimit(resource.RLIMIT_NOFILE))
"""
    assert jobs.run(sys.executable, jobs.script(source)).stdout == "126 127 256 256\n"


def test_new_processes_do_not_each_go_through_the_markers_of_the_earlier_ones(jobs):
    source = f"""
from gpudoctor.injob import stack_dumps
stack_dumps.BASES = ({str(jobs.folder)!r},)
def tell(event, arguments):
    if event in ("os.listdir", "os.scandir") and {FOLDER_PREFIX!r} in str(arguments[0]): os.write(1, b"swept ")
sys.addaudithook(tell)
assert stack_dumps.enable_stack_dumps()
for _ in range(5):
    if os.fork() == 0: os._exit(0)
    os.wait()
"""
    assert [jobs.run(sys.executable, jobs.script(source)).stdout for _ in range(2)] == ["swept ", ""]
