"""One srun, ssh or other command, and how far the collector on each of its nodes has come."""

import contextlib
import os
import re
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from gpudoctor.probes.deadline import abandon, die_with_parent
from gpudoctor.probes.memory_limits import TOO_LITTLE
from gpudoctor.probes.remote.wire import WireLine, own_version, read_line, release_name
from gpudoctor.readers.proc.procfs import text
from gpudoctor.readers.text.secrets import mask_text

SECONDS_FOR_STRAGGLERS = 3.0  # A failing srun ends its healthy tasks too, some ten seconds in.

_MOST_REPLY = 1 << 26
_MOST_NOISE = 4096
_READS_AT_A_TIME = 64  # A node that never stops printing must not starve the others.
_NOT_FOUND = re.compile(r"gpudoctor.*(?:not found|no such file)|no module named '?gpudoctor", re.IGNORECASE)
_AFTERWORD = re.compile(r"srun: error: .*tasks? [\d,-]+: Exited|command terminated with exit code")

Trouble = Literal["unreachable", "missing", "version", "slow", "no-client", "not-received", "no-memory"]


class Limits(NamedTuple):
    patience: float  # For a node to start the collector, and again beyond what its work needs.
    hold: float  # The longest that a collector waits for the others.
    work: float


class Packed(NamedTuple):
    reply: bytes
    machine: str  # Equal for two names of one node.
    started_at: float


class Silence(NamedTuple):
    trouble: Trouble
    why: str


class _Leg(Struct):
    deadline: float
    machine: str | None = None
    started_at: float | None = None
    reply: bytearray = bytearray()
    outcome: Packed | Silence | None = None


class Connection:
    def __init__(
        self,
        argv: Sequence[str],
        environment: Mapping[str, str] | None,
        hosts: Sequence[str],
        limits: Limits,
        go: bytes,
        bundle: bytes = b"",
    ) -> None:
        """Start the command, and send it the bundle. Raises OSError if the command cannot be started."""
        self._process = subprocess.Popen(
            argv,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=environment,
            start_new_session=True,  # With no terminal, nothing can prompt.
            preexec_fn=die_with_parent,  # noqa: PLW1509 (one system call, which takes no lock)
        )
        assert self._process.stdin and self._process.stdout and self._process.stderr
        self._stdin, self._unsent, self._go = self._process.stdin, memoryview(bundle), go
        self._stdout = self._process.stdout.fileno()
        self.open_fds = {self._stdout, self._process.stderr.fileno()}
        for fd in (*self.open_fds, self._stdin.fileno()):
            os.set_blocking(fd, False)
        self._limits = limits
        self._only = hosts[0] if len(hosts) == 1 else None
        self._legs = {host: _Leg(time.monotonic() + limits.patience) for host in hosts}
        self._unfinished_line = self._stderr = self._banner = b""
        self.last_ready_at: float | None = None

    @property
    def settled(self) -> bool:
        return not self._legs

    @property
    def dialling(self) -> bool:
        """Some node's collector has yet to say that it is there."""
        return any(leg.machine is None for leg in self._legs.values())

    @property
    def exited(self) -> bool:
        return self._process.poll() is not None

    @property
    def sending_fd(self) -> int | None:
        return self._stdin.fileno() if self._unsent else None

    @property
    def held_too_long(self) -> bool:
        return self.last_ready_at is not None and time.monotonic() > self.last_ready_at + self._limits.hold

    def release(self) -> None:
        """Send the line on which the collectors start. Until one is ready, the bundle's reader could take it."""
        if self._go and self.last_ready_at is not None and not self._unsent:
            self._unsent, self._go = memoryview(self._go), b""
            for leg in self._legs.values():
                if leg.machine is not None and leg.started_at is None:
                    leg.deadline = time.monotonic() + self._limits.patience
            self._send()

    def outcomes(self) -> Iterator[tuple[str, Packed | Silence]]:
        """Take in what has arrived, and give up each node whose part is over."""
        exited = self.exited  # Before reading, so that its last words are among what we read.
        for fd in list(self.open_fds):
            self._read(fd)
        self._send()
        now = time.monotonic()
        # A large step takes its time to start, so nobody is late while nodes keep coming.
        arriving = self.last_ready_at is not None and now < self.last_ready_at + SECONDS_FOR_STRAGGLERS
        for host, leg in list(self._legs.items()):
            if leg.outcome or exited or (now > leg.deadline and not arriving):
                del self._legs[host]
                yield host, leg.outcome or (self._last_words() if exited else self._overdue(leg))

    def close(self) -> None:
        if not self.exited:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)  # srun outlives SIGTERM when a node is cut off.
            with contextlib.suppress(PermissionError):  # It runs under sudo.
                abandon(self._process.pid)
            self._process.returncode = -signal.SIGKILL
        for stream in filter(None, (self._process.stdin, self._process.stdout, self._process.stderr)):
            stream.close()

    def _send(self) -> None:
        """Write what the pipe will take. A node that is receiving is not late."""
        if not self._unsent:
            return
        try:
            self._unsent = self._unsent[os.write(self._stdin.fileno(), self._unsent) :]
        except BlockingIOError:
            return
        except BrokenPipeError:  # Its last words will say why.
            self._unsent = memoryview(b"")
        if not (self._unsent or self._go):
            self._stdin.close()
        for leg in self._legs.values():
            leg.deadline = max(leg.deadline, time.monotonic() + self._limits.patience)

    def _read(self, fd: int) -> None:
        with contextlib.suppress(BlockingIOError):
            for _ in range(_READS_AT_A_TIME):
                if not (chunk := os.read(fd, 1 << 16)):
                    self.open_fds.remove(fd)
                    return
                if fd == self._stdout:
                    self._take(chunk)
                else:
                    self._stderr = (self._stderr + chunk)[-_MOST_NOISE:]

    def _take(self, chunk: bytes) -> None:
        *lines, rest = (self._unfinished_line + chunk).split(b"\n")
        self._unfinished_line = rest[-_MOST_NOISE:]
        for raw in lines:
            if not (line := read_line(raw)):
                self._banner = raw[-_MOST_NOISE:].strip() or self._banner
            elif (leg := self._legs.get(self._only or line.node)) and not leg.outcome:
                self._advance(leg, line)

    def _advance(self, leg: _Leg, line: WireLine) -> None:
        now = time.monotonic()
        if line.version != own_version():
            theirs, ours = release_name(line.version), release_name(own_version())
            leg.outcome = Silence("version", f"it has gpudoctor {theirs}, and this is {ours}")
        elif line.kind == "ready" and leg.machine is None:
            leg.machine, leg.deadline = line.data.decode(), now + self._limits.hold + self._limits.patience
            self.last_ready_at = now
        elif line.kind == "started" and leg.started_at is None:
            leg.started_at, leg.deadline = now, now + self._limits.work + self._limits.patience
        elif line.kind == "working" and leg.started_at is not None:
            leg.deadline = now + self._limits.work + self._limits.patience
        elif line.kind == "data" and len(leg.reply) < _MOST_REPLY:
            leg.reply += line.data
        elif line.kind == "end":
            leg.outcome = Packed(bytes(leg.reply), leg.machine or "", leg.started_at or now)

    def _overdue(self, leg: _Leg) -> Silence:
        if leg.started_at is None:
            return Silence("unreachable", f"no answer within {self._limits.patience:g} s")
        seconds = self._limits.work + self._limits.patience
        return Silence("slow", f"gpudoctor started there, but had not finished after {seconds:.0f} s")

    def _last_words(self) -> Silence:
        lines = [line.strip() for line in text(self._stderr or self._banner).splitlines()]
        telling = [line for line in lines if line and not _AFTERWORD.match(line)]
        status = self._process.returncode
        why = (
            mask_text(telling[-1])[:200].rstrip(".")
            if telling
            else f"it ended with status {status} and no answer"
        )
        if any("No such command" in line for line in lines):
            return Silence("version", "its gpudoctor has no collector")
        if any(TOO_LITTLE in line for line in lines):
            return Silence("no-memory", TOO_LITTLE)
        if "--send: " in why:
            return Silence("not-received", why)
        missing = status == 127 or any(map(_NOT_FOUND.search, lines))
        return Silence("missing" if missing else "unreachable", why)
