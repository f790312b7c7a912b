"""Run tests/gpu offline with this Python's own torch, and pack all that they saw into one archive.

This script needs only the standard library, and installs nothing outside a temporary folder.
"""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent
TEST_TOOLS = ("pytest", "pytest-timeout")

BUDGET_SECONDS = 430  # With the time to stop and to pack, under eight minutes.
SECONDS_TO_STOP = 20
REHEARSAL_SLOWNESS = 6  # A rehearsal shares a few cores with other tests.

# It also brings torch's libraries into the page cache, so that the first test is not charged for that.
PROBE = """
import sys, torch, torch.distributed.run
print("Python", sys.version, "at", sys.executable)
print("torch", torch.__version__, "for CUDA", torch.version.cuda, flush=True)
torch.nn.Linear(8, 8).to(sys.argv[1])(torch.ones(8, 8, device=sys.argv[1])).sum().item()
if sys.argv[1] == "cuda":
    print(torch.cuda.get_device_name(), "with NCCL", torch.cuda.nccl.version())
"""
DESCRIBE_MACHINE = """
uname -a; id; cat /etc/os-release /proc/driver/nvidia/version /proc/sys/kernel/yama/ptrace_scope
ls -lR /dev/nvidia*; df -h /dev/shm; timeout 10 nvidia-smi -q; dmesg | grep -E 'NVRM|nvidia' | tail -n 100
"""


class CannotTest(Exception):
    """The message gives the cause and the fix."""


class Session:
    """One run: where it installs, where its results go, and how long it may still take."""

    def __init__(self, folder: Path, rehearse: bool) -> None:
        self.site = folder / "site"
        self.results = folder / "gpu-results"
        self.results.mkdir()
        self.device = "cpu" if rehearse else "cuda"
        self.slowness = REHEARSAL_SLOWNESS if rehearse else 1
        self.deadline = time.monotonic() + BUDGET_SECONDS * self.slowness

    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def run(self, command: list[str], log: str, variables: dict[str, str] | None = None) -> int:
        """Return the command's status. Its output is shown, and kept in the results as `log`."""
        tee = subprocess.Popen(["tee", "-i", self.results / log], stdin=subprocess.PIPE)
        child = subprocess.Popen(
            command,
            cwd=PROJECT,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **(variables or {})},
            stdin=subprocess.DEVNULL,
            stdout=tee.stdin,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            return child.wait(self.seconds_left())
        except subprocess.TimeoutExpired:
            raise CannotTest(f"The time ran out. See how far it came in {log}.") from None
        finally:
            stop(child)
            with contextlib.suppress(subprocess.TimeoutExpired):
                tee.communicate(timeout=2)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheels", type=Path, required=True, help="the folder from `make gpu-wheels`")
    parser.add_argument("--archive", type=Path, required=True, help="the .tar.gz to write")
    parser.add_argument("--rehearse", action="store_true", help="use gloo and stand-ins for the GPU")
    parser.add_argument("-k", default="", metavar="EXPRESSION", help="select tests, as in pytest")
    options = parser.parse_args()

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with open_archive(options.archive) as archive, tempfile.TemporaryDirectory(prefix="gpu-") as folder:
        session = Session(Path(folder), options.rehearse)
        try:
            require_device(session)
            install(session, options.wheels.resolve())
            return run_tests(session, options.k)
        except CannotTest as error:
            print(error, file=sys.stderr)
            return 2
        except KeyboardInterrupt:
            return 130
        finally:
            describe_machine(session.results / "machine.txt")
            archive.add(session.results, session.results.name)
            print(f"The reports, logs and evidence are in {options.archive}")


def open_archive(path: Path) -> tarfile.TarFile:
    """Open the archive before any test runs, so that a wrong path costs no time on the card."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return tarfile.open(path, "w:gz")
    except OSError as error:
        sys.exit(f"Cannot write {path} ({error.strerror}). Set GPU_ARCHIVE to another path.")


def require_device(session: Session) -> None:
    if session.run([sys.executable, "-c", PROBE, session.device], "torch.txt"):
        raise CannotTest(
            f"{sys.executable} cannot compute on a GPU. "
            "Use a machine with an NVIDIA GPU, and set PYTHON to a Python with a CUDA build of torch."
        )


def install(session: Session, wheels: Path) -> None:
    """Install this checkout and the test tools, with the pip that is among the wheels."""
    pip = next(wheels.glob("pip-*.whl"), None)
    if pip is None:
        raise CannotTest(f"{wheels} has no wheels. Run `make gpu-wheels` on a machine with a network.")
    command = [sys.executable, str(pip / "pip"), "install", "--no-index", f"--find-links={wheels}"]
    command += ["--quiet", "--no-cache-dir", "--root-user-action=ignore", "--no-warn-conflicts"]
    if session.run([*command, f"--target={session.site}", str(PROJECT), *TEST_TOOLS], "install.txt"):
        raise CannotTest(f"The wheels in {wheels} do not suffice. Run `make gpu-wheels` again.")
    if not shutil.which("fuser") and (wheels / "fuser").exists():
        shutil.copyfile(wheels / "fuser", session.site / "bin/fuser").chmod(0o755)


def run_tests(session: Session, selection: str) -> int:
    programs = [str(session.site / "bin"), os.path.dirname(sys.executable), *os.get_exec_path()]
    modules = filter(None, [str(session.site), os.environ.get("PYTHONPATH")])
    variables = {
        "PATH": os.pathsep.join(programs),
        "PYTHONPATH": os.pathsep.join(modules),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # The machine's own plugins may not fit our pytest.
        "GPU_TESTS_DEVICE": session.device,
        "GPU_TESTS_SLOWNESS": str(session.slowness),
        "GPU_TESTS_RESULTS": str(session.results),
        "GPU_TESTS_DEADLINE": str(session.deadline),
    }
    command = [sys.executable, "-m", "pytest", "tests/gpu", "-k", selection, "--confcutdir=tests/gpu"]
    command += ["-p", "pytest_timeout", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
    command += ["--verbose", "--tb=short", "--durations=0", "--durations-min=2"]
    return session.run([*command, f"--junit-xml={session.results}/junit.xml"], "pytest.txt", variables)


def stop(child: subprocess.Popen[bytes]) -> None:
    """End a command that still runs. SIGINT comes first, so that pytest ends its jobs and reports."""
    child.send_signal(signal.SIGINT)
    try:
        child.wait(SECONDS_TO_STOP)
    except subprocess.TimeoutExpired:
        child.kill()


def describe_machine(path: Path) -> None:
    with open(path, "wb") as out, contextlib.suppress(subprocess.TimeoutExpired):
        subprocess.run(["sh", "-c", DESCRIBE_MACHINE], stdout=out, stderr=out, timeout=15)


if __name__ == "__main__":
    sys.exit(main())
