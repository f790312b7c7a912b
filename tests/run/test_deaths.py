"""What `run` does when a job ends by itself."""

import os
import subprocess
import sys

import pytest

from tests.support.cli import GPUDOCTOR, gpudoctor, gpudoctor_json
from tests.support.jobs import python


def test_a_healthy_job_runs_once(supervised):
    done = supervised.run("print('out'); print('err', file=sys.stderr)")
    assert (done.returncode, done.stdout) == (0, "out\n")
    assert done.stderr.startswith("err\n")
    assert "done: the job finished" in done.stderr
    assert gpudoctor_json("explain", supervised.evidence)["verdict"] == "healthy"


def test_a_deterministic_bug_stops_after_two_attempts(supervised):
    done = supervised.run("for step in range(9): print('step', step); 1 / (5 - step)")
    assert done.returncode == 1
    assert supervised.column("action") == ["restart", "stop"]
    assert supervised.column("cause") == ["user-exception"] * 2
    assert "the same failure twice" in done.stderr


@pytest.mark.parametrize("sign", ["print('step', step, flush=True)", "pass"], ids=["steps", "checkpoints"])
def test_the_same_failure_is_restarted_while_the_job_gets_further(supervised, sign):
    source = f"""
for step in range(3 * attempt, 10):
    {sign}
    open("model.ckpt", "w").write(str(step))
    if step % 3 == 2: os.kill(os.getpid(), signal.SIGKILL)
"""
    assert supervised.run(source).returncode == 0
    assert supervised.column("cause") == ["sigkill"] * 3 + [None]


def test_gives_up_at_the_limit_with_the_jobs_status(supervised):
    done = supervised.run("print('step', attempt, flush=True); os.kill(os.getpid(), 9)", "--max-restarts", 2)
    assert done.returncode == 137
    assert supervised.column("reason")[2:] == ["the limit of 2 restarts was reached"]


@pytest.mark.parametrize(
    ("source", "status"),
    [("sys.exit(42)", 42), ("sys.exit('  exitcode  : 42 (pid: 7)')", 1)],
    ids=["own", "behind torchrun"],
)
def test_a_stop_code(supervised, source, status):
    assert supervised.run(source, "--stop-code", 41, "--stop-code", 42).returncode == status
    assert supervised.column("reason") == ["status 42 is a --stop-code"]


@pytest.mark.parametrize(
    ("error", "cause", "actions"),
    [
        ("CUDA error: an illegal memory access was encountered", "cuda-context-corrupt", ["restart", "done"]),
        ("Connection closed by peer [10.0.0.2]:4100", "peer-died", ["restart", "done"]),
        ("CUDA error: uncorrectable ECC error encountered", "gpu-hardware", ["stop"]),
        ("CUDA error: invalid device ordinal", "bad-device", ["stop"]),
        ("CUDA error: no kernel image is available for execution on the device", "arch-mismatch", ["stop"]),
    ],
)
def test_the_cause_decides(supervised, error, cause, actions):
    done = supervised.run(f"if not attempt: raise RuntimeError({error!r})")
    assert (supervised.column("cause")[0], supervised.column("action")) == (cause, actions)
    assert done.returncode == (actions == ["stop"])


def test_driver_shutting_down_after_the_work_is_not_restarted(supervised):
    source = """
print("Training finished", flush=True)
print("terminate called after throwing an instance of 'c10::Error'", file=sys.stderr)
print("  what():  CUDA error: driver shutting down", file=sys.stderr, flush=True)
os.abort()
"""
    assert supervised.run(source).returncode == 134
    assert (supervised.column("cause"), supervised.column("action")) == (["driver-shutdown"], ["stop"])


def test_driver_shutting_down_with_no_finish_in_the_log_is_restarted(supervised):
    source = """
if attempt: sys.exit()
for step in range(1, 4): print(f"step {step}/1000 loss 2.5", flush=True)
print("terminate called after throwing an instance of 'c10::Error'", file=sys.stderr)
print("  what():  CUDA error: driver shutting down", file=sys.stderr, flush=True)
os.abort()
"""
    done = supervised.run(source)
    assert supervised.column("cause") == ["driver-shutdown", None]
    assert supervised.column("action") == ["restart", "done"]
    assert "the work was done" not in " ".join(done.stderr.split())


def test_leftovers_are_gone_before_the_restart(supervised, jobs):
    source = """
if attempt:
    sys.exit(os.path.exists("/proc/" + open("worker").read()))
signal.signal(signal.SIGTERM, signal.SIG_IGN)
open("worker", "w").write(str(subprocess.Popen(["sleep", "999"], start_new_session=True).pid))
sys.exit(3)
"""
    assert supervised.run(source, "--max-restarts", 1).returncode == 0
    assert jobs.alive() == []


@pytest.mark.parametrize("version", ["3.8", "3.13"])
def test_a_segfault_leaves_the_stack_of_just_that_process(supervised, version):
    source = """
def crash_here(): os.kill(os.getpid(), signal.SIGSEGV)
if os.fork() == 0: os._exit(0)
if (worker := os.fork()) == 0: crash_here()
os.waitpid(worker, 0); print(worker); sys.exit(1)
"""
    done = supervised.run(source, "--max-restarts", 0, python=python(version))
    [dump] = (supervised.evidence / "attempt-0/stacks").iterdir()
    assert dump.name.endswith(f".pid{done.stdout.strip()}.txt")
    assert "crash_here" in dump.read_text()
    assert supervised.column("cause") == ["native-crash"]


def test_a_second_run_keeps_the_first_ones_evidence(supervised):
    for word in ("first", "second"):
        supervised.run(f"print({word!r})")
    assert (supervised.evidence / "attempt-0/output.log").read_text().startswith("first")
    assert (supervised.evidence / "run-2/attempt-0/output.log").read_text().startswith("second")


@pytest.mark.parametrize("when", ["before", "during"])
def test_a_full_evidence_disk_costs_only_the_evidence(supervised, jobs, when):
    private = ["unshare", "--user", "--map-root-user", "--mount"]
    if subprocess.run([*private, "true"], capture_output=True).returncode:
        pytest.skip("cannot make a mount namespace")
    supervised.evidence.mkdir()
    room = "nr_inodes=1" if when == "before" else "size=64k"
    mount = ["sh", "-c", f'mount -t tmpfs -o {room} none evidence && exec "$@"', "-"]
    source = """
subprocess.run("cat /dev/zero > evidence/filler", shell=True, stderr=subprocess.DEVNULL)
print("attempt", attempt)
if not attempt: raise RuntimeError("CUDA error: an illegal memory access was encountered")
"""
    done = jobs.run(*private, *mount, *supervised.command(source))
    assert (done.returncode, done.stdout) == (0, "attempt 0\nattempt 1\n")
    assert "cuda-context-corrupt" in done.stderr, done.stderr
    assert "No space left on device" in " ".join(done.stderr.split())


def test_a_command_that_cannot_be_run(jobs):
    missing, plain_file = (jobs.run(GPUDOCTOR, "run", "--", name) for name in ("no-such-program", os.devnull))
    assert (missing.returncode, plain_file.returncode) == (127, 126)
    assert "cannot run no-such-program" in missing.stderr
    assert list(jobs.folder.iterdir()) == []


@pytest.mark.parametrize("name", ["./train", "train"])
def test_a_script_that_names_no_interpreter_is_run_by_the_shell(jobs, name):
    (jobs.folder / "train").write_text('echo "trained $1"\n')
    (jobs.folder / "train").chmod(0o755)
    done = jobs.run(GPUDOCTOR, "run", "--", name, "a b", env={"PATH": f"{jobs.folder}:{os.defpath}"})
    assert (done.returncode, done.stdout) == (0, "trained a b\n")


def test_a_binary_that_the_kernel_refuses_is_not_given_to_the_shell(jobs):
    (jobs.folder / "train").write_bytes(b"\x7fELF\0\0\necho ran\n")
    (jobs.folder / "train").chmod(0o755)
    done = jobs.run(GPUDOCTOR, "run", "--", "./train")
    assert (done.returncode, done.stdout) == (126, "")
    assert "Exec format error" in done.stderr


@pytest.mark.parametrize(
    "options", [["--hang-after", "nan"], ["--max-restarts", "-1"], ["--evidence", f"{os.devnull}/below"]]
)
def test_bad_options_start_nothing(tmp_path, options):
    done = gpudoctor("run", *options, "--", sys.executable, "-c", "print('ran')", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")


@pytest.mark.parametrize("crash", ["os.kill(os.getpid(), signal.SIGSEGV)", "os.abort()"])
def test_a_native_crash_names_the_line_of_the_thread_that_crashed(supervised, crash):
    source = f"""
def bystander(): time.sleep(99)
def crash_here(): {crash}
threading.Thread(target=bystander, daemon=True).start()
crash_here()
"""
    assert "crash_here" in supervised.run(source, "--max-restarts", 0).stderr
    assert gpudoctor_json("explain", supervised.evidence)["chain"][-1]["function"] == "crash_here"


def test_a_supervised_job_is_not_advised_to_use_a_supervisor(supervised):
    said = " ".join(supervised.run("sys.exit(3)", "--max-restarts", 0).stderr.split())
    assert "no line that gpudoctor knows says why" in said and "under `gpudoctor run`" not in said
