"""Import torch once, then run the real torchrun in a fork for each line of input, and print its pid.

A line is the JSON of [folder, torchrun's arguments]. That torchrun forks its ranks instead of executing
Python anew, which saves seconds of imports for each. Everything else, and so the log, is torch's own.
"""

import contextlib
import ctypes
import gc
import importlib
import json
import os
import signal
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch.distributed.run
from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

_SLOW_IMPORTS = ("_dynamo", "distributed.fsdp", "distributed.pipelining", "distributed.tensor.parallel")


class ForkedRank(subprocess.Popen):
    def __init__(self, command, variables):
        self._variables = variables
        super().__init__(command)

    def _execute_child(self, command, *_):
        self.pid = os.fork()
        if self.pid == 0:
            run_rank(command[2:], self._variables)  # After "python -u".
        self._child_created = True


def run_rank(arguments, variables):
    """Run a script as Python would, and exit."""
    os.setsid()
    mock.patch.stopall()
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    os.environ.update(variables)
    sys.argv = list(arguments)
    script = compile(Path(arguments[0]).read_text(), arguments[0], "exec")
    try:
        exec(script, vars(sys.modules["__main__"]))
    except BaseException as error:
        error.__traceback__ = error.__traceback__.tb_next  # Without this frame.
        sys.excepthook(type(error), error, error.__traceback__)
    # Shut down as an interpreter does, without returning into torchrun. The script never ends well.
    ctypes.pythonapi.Py_Exit(1)


def run_launcher(folder, arguments):
    os.chdir(folder)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    log = os.open("job.log", os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    SubprocessHandler._popen = lambda _, command, variables: ForkedRank(command, variables)
    # Newer launchers look for GPUs, and after that no fork may use one.
    mock.patch("torch.cuda.is_available", return_value=False).start()
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")
    try:
        torch.distributed.run.main(arguments)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    os._exit(1)


def serve():
    for name in _SLOW_IMPORTS:
        with contextlib.suppress(ImportError):
            importlib.import_module(f"torch.{name}")
    gc.freeze()  # Or each fork's first collection copies the whole heap.
    for line in sys.stdin:
        launcher = os.fork()
        if launcher == 0:
            run_launcher(*json.loads(line))
        print(launcher, flush=True)
        os.waitpid(launcher, 0)


serve()
