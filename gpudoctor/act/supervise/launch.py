"""Start a job's command as the caller's shell would have started it."""

import errno
import os
import shutil
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence

from gpudoctor.act.supervise.relay import Relay
from gpudoctor.probes.proc.procfs import ProcFs
from gpudoctor.readers.proc.procfs import parse_status

_SHELLS = frozenset({"sh", "ash", "bash", "dash", "ksh", "zsh"})
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
_BYTES_TO_TELL_A_SCRIPT = 256


def launch(
    command: Sequence[str], environment: Mapping[str, str], relay: Relay, prepare: Callable[[], None]
) -> subprocess.Popen[bytes]:
    """Start `command` with its output going to `relay`. `prepare` runs in the child, before exec."""
    ignored = _ignored_by_caller()

    def enter() -> None:
        prepare()
        for signum in ignored:
            signal.signal(signum, signal.SIG_IGN)

    def start(words: Sequence[str]) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            words,
            stdout=relay.stdout,
            stderr=relay.stderr,
            env=environment,
            close_fds=False,  # Launchers hand descriptors down, as to MPI. Ours all close on exec.
            preexec_fn=enter,  # noqa: PLW1509 (the supervisor has no threads)
        )

    try:
        return start(command)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
        path = shutil.which(command[0], path=environment.get("PATH"))
        if path is None or _is_binary(path):
            raise
    # POSIX has a shell run an executable text file that lacks `#!`.
    return start(["/bin/sh", "--", path, *command[1:]])


def _is_binary(path: str) -> bool:
    """Whether the file is no script. A program for another architecture also fails with ENOEXEC."""
    with open(path, "rb") as file:
        return b"\0" in file.readline(_BYTES_TO_TELL_A_SCRIPT)


def _ignored_by_caller() -> list[signal.Signals]:
    """Which of the signals that Python ignores at start-up were already ignored before that.

    Python keeps no record, so the parent is the only witness. A shell hands on what it ignores. Other
    parents prove nothing: many ignore SIGPIPE themselves and reset it for their children.
    """
    proc, parent = ProcFs(), os.getppid()
    try:
        program = os.path.basename(os.readlink(proc.path(parent, "exe")))
    except OSError:
        return []
    if program not in _SHELLS:
        return []
    status = parse_status(proc.read(parent, "status") or b"")
    mask = int(status.get("SigIgn", ["0"])[0], 16)
    return [signum for signum in _IGNORED_BY_PYTHON if mask >> (signum - 1) & 1]
