"""Commit a fault at a random Python call of this rank's main thread, when the benchmark orders one.

Between orders there is no profile function, thread or signal handler: a step only stores its number and
looks for a file. A fault adds one frame of ours to the stack, whose file and function have random names
and whose line is the same for every fault. This runs under the job's Python, which may be 3.9.
"""

import contextlib
import ctypes
import json
import mmap
import operator
import os
import queue
import random
import signal
import socket
import string
import struct
import subprocess
import sys
import threading
import time
import traceback
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

CYCLE_STEPS = 4  # The job does everything that it ever does within so many steps.
# The first step imports and initialises, and the next cycle's calls are counted.
READY_STEP = 1 + CYCLE_STEPS
STEP_COUNTER = struct.Struct("q")

_PROFILE_FUNCTION = """\
def {name}(frame, event, _):
    if task := pending(frame, event):
        with task as call:
            call()
"""


class Hook:
    def __init__(self, rank):
        self._order = Path(f"order-{rank}")
        with open(f"steps-{rank}", "r+b") as file:
            self._steps = mmap.mmap(file.fileno(), STEP_COUNTER.size)
        self._calls_in_cycle = 0

    def after_step(self, step):
        STEP_COUNTER.pack_into(self._steps, 0, step)
        if step == 1:
            sys.setprofile(self._count)
        if step == READY_STEP:
            sys.setprofile(None)
        if step >= READY_STEP and sys.getprofile() is None and self._order.exists():
            order = json.loads(self._order.read_text())
            self._order.unlink()
            sys.setprofile(_Fault(order, self._calls_in_cycle).profile_function())

    def _count(self, frame, event, _):
        self._calls_in_cycle += _is_jobs_call(frame, event)


class _Released(BaseException):
    """Ends a wait. Libraries do not catch it, since it is no Exception."""


class _Fault:
    def __init__(self, order, calls_in_cycle):
        self._order = order
        self._chance = random.Random(order["seed"])
        self._calls_left = int(self._chance.random() * calls_in_cycle)

    def profile_function(self):
        """Return a new function, in a file that passes for the user's or, half the time, for a library's."""
        folder = Path(self._chance.choice(["src", "lib/site-packages"]), self._word()).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        file, name = folder / f"{self._word()}.py", self._word()
        file.write_text(_PROFILE_FUNCTION.format(name=name))
        namespace = {"pending": self._pending}
        exec(compile(file.read_text(), str(file), "exec"), namespace)
        return namespace[name]

    def _pending(self, frame, event):
        if not _is_jobs_call(frame, event):
            return None
        self._calls_left -= 1
        if self._calls_left >= 0:
            return None
        sys.setprofile(None)
        return self._strike(frame)

    @contextlib.contextmanager
    def _strike(self, frame):
        """Yield the faulty call. SIGUSR2 ends it, and the job goes on as if it had returned."""
        with contextlib.ExitStack() as resources, contextlib.suppress(_Released):
            resources.callback(signal.signal, signal.SIGUSR2, signal.signal(signal.SIGUSR2, _release))
            call = self._chance.choice(self._forms(resources))
            _write_receipt(frame)
            yield call

    def _forms(self, resources):
        """Return the calls that commit this fault. None is a function of ours, whose name would show."""
        fault = self._order["fault"]
        if fault == "file":
            return self._file_forms()
        if fault == "socket":
            return self._socket_forms(resources)
        held = threading.Lock()
        held.acquire()
        return {
            "sleep": [partial(time.sleep, self._chance.uniform(600, 7200))],
            "lock": [held.acquire, threading.Event().wait, queue.Queue().get],
            "child": [
                partial(subprocess.run, ["sleep", "7200"]),
                partial(subprocess.check_output, ["tail", "-f", os.devnull]),
            ],
            "stop": [partial(signal.raise_signal, signal.SIGSTOP)],
            "exception": [
                partial(int, self._word()),
                partial(operator.getitem, {}, self._word()),
                partial(operator.truediv, 1, 0),
                partial(open, self._word()),
            ],
            "segfault": [partial(ctypes.memset, 0, 0, 1)],
            "kill": [partial(signal.raise_signal, signal.SIGKILL)],
        }[fault]

    def _file_forms(self):
        fifo = Path(self._word()).absolute()
        os.mkfifo(fifo)
        return [partial(open, fifo), partial(open, fifo, "w"), fifo.read_bytes]

    def _socket_forms(self, resources):
        client = resources.enter_context(contextlib.closing(HTTPConnection("127.0.0.1", self._order["port"])))
        client.request("GET", f"/{self._word()}")
        client.sock.settimeout(self._chance.choice([None, 3600]))
        return [client.getresponse, partial(socket.socket.recv, client.sock, 1)]

    def _word(self):
        return "".join(self._chance.choices(string.ascii_lowercase, k=8))


def _is_jobs_call(frame, event):
    return event == "call" and frame.f_code.co_filename != __file__


def _release(*_):
    raise _Released


def _write_receipt(frame):
    calls = [
        f"{one.f_code.co_filename}:{line} {one.f_code.co_name}" for one, line in traceback.walk_stack(frame)
    ]
    Path("receipt-draft").write_text(json.dumps({"pid": os.getpid(), "stack": calls[::-1]}))
    os.rename("receipt-draft", "receipt")
