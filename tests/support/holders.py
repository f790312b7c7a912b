"""Start small processes that hold stand-in GPUs, in a sandbox."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

from tests.support.cli import gpudoctor_json, wait_until

_PRELUDE = """
import ctypes, os, signal, sys, time
libc = ctypes.CDLL(None)

def gpu(path="/dev/nvidia0", flags=os.O_RDWR):
    return os.open(path, flags)

def map_only(path="/dev/nvidia0"):
    fd = gpu(path)
    libc.mmap(None, ctypes.c_long(4096), 1, 2, fd, ctypes.c_long(0))
    os.close(fd)

def name(text):
    libc.prctl(15, text if isinstance(text, bytes) else text.encode())

def rest():
    while True:
        time.sleep(1000)

def fork(title=None, then=rest):
    done, doing = os.pipe()
    if pid := os.fork():
        os.close(doing), os.read(done, 1), os.close(done)
        return pid
    if title:
        name(title)
    os.close(done), os.close(doing)
    then()
    os._exit(0)

def ready(*pids):
    os.write(1, " ".join(map(str, (os.getpid(), *pids))).encode() + b"\\n")
"""


def program(code):
    """Source with the helpers above. It calls `ready(child, ...)`, and then stays."""
    return f"{_PRELUDE}\n{textwrap.dedent(code)}\nrest()\n"


def start(code, *, prefix=(), env=None, **options):
    """Run `program(code)` in a session of its own; return the pids that it announces."""
    return launch([*prefix, sys.executable, "-S", "-c", program(code)], env=env, **options)


def launch(argv, *, env=None, **options):
    options.setdefault("start_new_session", True)
    child = subprocess.Popen(
        argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, env={**os.environ, **(env or {})}, **options
    )
    pids = [int(word) for word in child.stdout.readline().split()]
    assert pids, f"{argv[0]} ended before it was ready"
    return pids


def orphans(setup="gpu()", count=2, **options):
    """A dead rank's pid, and those of the named workers that it forked."""
    rank, *workers = start(f"{setup}\nready(*[fork('pt_data_worker') for _ in range({count})])", **options)
    kill(rank)
    return rank, workers


def kill(pid):
    os.kill(pid, 9)
    wait_until(lambda: not alive(pid))


def state(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0].decode()
    except (FileNotFoundError, ProcessLookupError):
        return None


def alive(pid):
    return state(pid) not in (None, "Z", "X")


def holders(*arguments, **options):
    return by_pid(gpudoctor_json("fds", *arguments, **options)["holders"])


def by_pid(items):
    return {item["pid"]: item for item in items}


def codes(result):
    return [finding["code"] for finding in result["findings"]]
