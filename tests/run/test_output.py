"""Output, input and the terminal must work as they do without us."""

import fcntl
import json
import os
import select
import shlex
import struct
import subprocess
import termios

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpudoctor.act.supervise.relay import Transcript
from tests.support.cli import wait_until


class Terminal:
    """An interactive shell with job control, on a terminal of its own."""

    def __init__(self, jobs):
        self.master, slave = os.openpty()
        self.resize(30, 100)
        self.shell = jobs.start(
            *["bash", "--norc", "--noediting", "+o", "history", "-i"],
            stdin=slave,
            stdout=slave,
            stderr=slave,
            env={"PS1": "shell> ", "TERM": "xterm"},
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(slave)
        self._unread = b""
        self.expect("shell> ")

    def resize(self, rows, columns):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def type(self, keys):
        os.write(self.master, keys.encode())

    def run(self, command, redirection=""):
        self.type(f"{shlex.join(map(str, command))} {redirection}\n")

    def expect(self, text):
        while text.encode() not in self._unread:
            assert select.select([self.master], [], [], 90)[0], self._unread
            self._unread += os.read(self.master, 4096)
        before, _, self._unread = self._unread.partition(text.encode())
        return before.decode()

    def status(self):
        self.expect("shell> ")
        self.type("echo status=$?=$((6*7))\n")
        return int(self.expect("=42").rpartition("=")[2])


@pytest.fixture
def terminal(jobs):
    opened = Terminal(jobs)
    yield opened
    os.close(opened.master)


def test_bytes_pass_unchanged_and_at_once(supervised):
    source = "os.write(1, b'\\x1b[31m\\xff\\r50%\\0'); os.write(2, b'err'); os.write(1, os.read(0, 99))"
    child = supervised.start(source, text=False, stdin=subprocess.PIPE, bufsize=0)
    assert child.stdout.read(99) == b"\x1b[31m\xff\r50%\0"
    assert child.stderr.read(99) == b"err"
    assert child.communicate(b"typed")[0] == b"typed"


def test_streams_that_share_a_destination_keep_their_order(supervised):
    done = supervised.run("for n in range(500): os.write(1 + n % 2, b'%d\\n' % n)", stderr=subprocess.STDOUT)
    assert done.stdout.split()[:500] == [str(number) for number in range(500)]


def test_the_job_finds_out_when_its_reader_has_gone(supervised):
    source = "signal.signal(signal.SIGPIPE, signal.SIG_DFL)\nwhile True: os.write(1, b'y\\n')"
    child = supervised.start(source, "--max-restarts", 0)
    child.stdout.close()
    assert child.wait(90) == 141


@pytest.mark.parametrize("action", ["SIG_DFL", "SIG_IGN"])
def test_no_restart_into_a_broken_pipe(supervised, action):
    child = supervised.start(f"signal.signal(signal.SIGPIPE, signal.{action})\nwhile True: print('y')")
    child.stdout.close()
    assert child.wait(90)
    assert supervised.column("reason") == ["nothing reads the job's output any more"]


@pytest.mark.parametrize("closing", [">&-", "2>&-", "<&- >&- 2>&-"])
def test_closed_streams_are_no_error(supervised, jobs, closing):
    command = supervised.command("print('out'); print('err', file=sys.stderr)")
    assert jobs.run("sh", "-c", f'exec "$@" {closing}', "-", *command).returncode == 0
    assert supervised.column("action") == ["done"]


def test_output_lost_on_a_full_disk_is_reported_and_the_job_runs_on(supervised):
    with open("/dev/full", "w") as full:
        child = supervised.start(
            "print('one', flush=True); input(); print('two')", stdout=full, stdin=subprocess.PIPE
        )
    assert "cannot write to stdout (No space left on device)" in child.stderr.readline()
    said = " ".join(child.communicate("\n")[1].split())
    assert child.returncode == 0
    assert "8 bytes of the job's output" in said
    assert "cannot write" not in said
    [gap] = json.loads((supervised.evidence / "attempts.json").read_text())["gaps"]
    assert "No space left on device" in gap["why"]
    assert (supervised.evidence / "attempt-0/output.log").read_text().startswith("one\ntwo\n")


def test_a_flood_of_output_is_kept_by_its_ends(supervised):
    source = """
print("the beginning", flush=True)
for _ in range(200): os.write(1, (b"x" * 1023 + b"\\n") * 1024)
print("the end")
"""
    assert supervised.run(source, stdout=subprocess.DEVNULL).returncode == 0
    log = (supervised.evidence / "attempt-0/output.log").read_text()
    assert len(log) < 10 << 20
    assert log.startswith("the beginning\n")
    assert log.endswith("x\nthe end\ngpudoctor: the job exited with status 0\n")


@given(st.lists(st.lists(st.integers(0, 999), max_size=30), max_size=12))
def test_a_transcript_holds_whole_lines_from_both_ends(chunks):
    transcript = Transcript(head=20, tail=40)
    for chunk in chunks:
        transcript.add(b"".join(b"%d\n" % number for number in chunk))
    whole = b"".join(b"%d\n" % number for chunk in chunks for number in chunk)
    if len(whole) <= 60:
        assert transcript.read() == whole
    else:
        head, _, rest = transcript.read().partition(b"gpudoctor: ")
        tail = rest.partition(b"\n")[2]
        assert whole.startswith(head) and len(head) > 15
        assert whole.endswith(b"\n" + tail) and len(tail) > 35


def test_a_terminal_stays_one_and_keeps_its_size(supervised, terminal):
    source = """
print("ttys", *map(os.isatty, range(3)), "\\x1b[1mbold")
while (size := os.get_terminal_size()).columns != 132:
    print("size", *size); time.sleep(0.05)
print("resized", *size)
"""
    terminal.run(supervised.command(source), "2>errors")
    terminal.expect("ttys True True False \x1b[1mbold\r\nsize 100 30\r\n")
    terminal.resize(50, 132)
    terminal.expect("resized 132 50")
    assert terminal.status() == 0


def test_a_debugger_prompt_works_and_is_never_taken_for_a_hang(supervised, terminal):
    terminal.run(supervised.command("answer = 41\nbreakpoint()\nprint('resumed')", "--hang-after", 1))
    terminal.expect("(Pdb) ")
    terminal.expect("has waited at a prompt")
    terminal.type("\x03")
    terminal.expect("(Pdb) ")
    terminal.type("p answer * 3\nc\n")
    terminal.expect("123")
    terminal.expect("resumed")
    assert terminal.status() == 0
    assert len(supervised.column("action")) == 1


def test_ctrl_z_suspends_and_ctrl_c_arrives_once(supervised, terminal):
    source = """
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
print("pid", os.getpid(), "ready")
signal.sigwait([signal.SIGINT])
sys.exit(4 if signal.sigtimedwait([signal.SIGINT], 1) else 3)
"""
    terminal.run(supervised.command(source))
    job = psutil.Process(int(terminal.expect(" ready").split()[-1]))
    terminal.type("\x1a")
    terminal.expect("shell> ")
    wait_until(lambda: job.status() == psutil.STATUS_STOPPED)
    terminal.type("fg\n")
    wait_until(lambda: job.status() != psutil.STATUS_STOPPED)
    terminal.type("\x03")
    assert terminal.status() == 3
    assert supervised.column("reason") == ["told to stop by signal 2 (SIGINT)"]
