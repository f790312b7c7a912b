"""Carry a job's output to where ours goes, and remember its two ends for the diagnosis.

The relay is a process of its own. So output never waits for a look at the job, and it keeps flowing if the
supervisor is killed, where a pipe without a reader would kill the job too.
"""

import contextlib
import errno
import fcntl
import mmap
import os
import select
import signal
import stat
import struct
import termios
import threading
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

from gpudoctor.act.supervise.scratch import remove_when_unused
from gpudoctor.injob.kernel import PR_SET_NAME, prctl
from gpudoctor.model.findings import Gap
from gpudoctor.model.wording import count

_CHUNK = 1 << 16
_LONGEST_LINE = 1 << 16
_TOTAL = struct.Struct("=Q")
_LOSS = struct.Struct("=Qi")  # Bytes, and the latest errno.
_STREAMS = {1: "stdout", 2: "stderr"}
_WINDOW = bytes(8)  # struct winsize


class Transcript:
    """The first and the last bytes of a stream, in memory that forked processes share."""

    def __init__(self, head: int = 1 << 20, tail: int = 8 << 20) -> None:
        self._head, self._tail = head, tail
        self._total = mmap.mmap(-1, _TOTAL.size)
        self._bytes = mmap.mmap(-1, head + tail)

    def add(self, data: bytes) -> None:
        [total] = _TOTAL.unpack_from(self._total)
        while data:
            at = self._place(total)
            piece, data = data[: len(self._bytes) - at], data[len(self._bytes) - at :]
            self._bytes[at : at + len(piece)] = piece
            total += len(piece)
        _TOTAL.pack_into(self._total, 0, total)

    def read(self) -> bytes:
        [total] = _TOTAL.unpack_from(self._total)
        if total <= len(self._bytes):
            return self._bytes[:total]
        oldest = self._place(total)
        head = self._bytes[: self._head].rpartition(b"\n")[0]
        tail = self._bytes[oldest:] + self._bytes[self._head : oldest]
        tail = tail[tail.find(b"\n", 0, _LONGEST_LINE) + 1 :]
        return b"%s\ngpudoctor: %d bytes left out\n%s" % (head, total - len(head) - len(tail), tail)

    def last(self, size: int) -> bytes:
        """Up to `size` bytes from the end."""
        total: int = _TOTAL.unpack_from(self._total)[0]
        start = max(0, total - min(size, self._tail))
        at = self._place(start)
        first = self._bytes[at : at + total - start]
        return first + self._bytes[self._head : self._head + total - start - len(first)]

    def _place(self, offset: int) -> int:
        return offset if offset < self._head else self._head + (offset - self._head) % self._tail


class _Loss:
    """What one of our streams has refused to take, in memory that forked processes share."""

    def __init__(self, target: int) -> None:
        self._stream = _STREAMS[target]
        self._record = mmap.mmap(-1, _LOSS.size)

    def add(self, size: int, error: OSError) -> None:
        """Count lost bytes, and warn at the first."""
        before, _ = _LOSS.unpack_from(self._record)
        _LOSS.pack_into(self._record, 0, before + size, error.errno)
        if before:
            return
        warning = f"cannot write to {self._stream} ({error.strerror}); the job runs on, but loses output"
        with contextlib.suppress(OSError):
            os.write(2, f"gpudoctor: {warning}\n".encode())

    def gap(self) -> Gap | None:
        size, number = _LOSS.unpack_from(self._record)
        if not size:
            return None
        return Gap(
            f"{count(size, 'byte')} of the job's output",
            f"writing to {self._stream} failed ({os.strerror(number)})",
            f"send {self._stream} to a place with room; the attempt's output.log has the output's two ends",
        )


class _Channel(NamedTuple):
    source: int
    inlet: int  # The job's end.
    target: int
    loss: _Loss


class Relay:
    """Give `stdout` and `stderr` to the job, then call `handed_over`. It ends when the job's copies close."""

    def __init__(self, shares_group: bool, scratch: str | None) -> None:
        self.transcript = Transcript()
        # Two channels into one destination would reorder its lines.
        self._channels = [_open_channel(target) for target in ([1] if os.path.sameopenfile(1, 2) else [1, 2])]
        self.stdout, self.stderr = self._channels[0].inlet, self._channels[-1].inlet
        self._job_is_over = os.eventfd(0)
        supervisor = os.getpid()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                _serve(self._channels, self.transcript, self._job_is_over, shares_group)
                if scratch and os.getppid() != supervisor:
                    _tidy_up(scratch)
            finally:
                os._exit(0)
        for channel in self._channels:
            os.close(channel.source)

    def handed_over(self) -> None:
        for channel in self._channels:
            os.close(channel.inlet)

    def close(self) -> None:
        """Say that the job is over. A process that it left running must not keep the reader of our pipe waiting."""
        os.eventfd_write(self._job_is_over, 1)
        os.close(self._job_is_over)

    def gaps(self) -> list[Gap]:
        """The output that could not be passed on so far."""
        return [gap for channel in self._channels if (gap := channel.loss.gap())]


def reader_has_gone() -> bool:
    """Whether our stdout or stderr is a pipe that nothing reads any more."""
    poller = select.poll()
    for fd in (1, 2):
        poller.register(fd, 0)
    return any(events & select.POLLERR for _, events in poller.poll(0))


def _open_channel(target: int) -> _Channel:
    """A terminal for a terminal, and a pipe for anything else. Input never passes through us."""
    with contextlib.suppress(termios.error, OSError):
        modes = termios.tcgetattr(target)
        modes[1] &= ~termios.OPOST  # The real terminal translates newlines; once is enough.
        channel = _Channel(*os.openpty(), target, _Loss(target))
        termios.tcsetattr(channel.inlet, termios.TCSANOW, modes)
        _copy_window(channel)
        return channel
    return _Channel(*os.pipe(), target, _Loss(target))


def _copy_window(channel: _Channel) -> bool:
    """Returns whether its size changed."""
    with contextlib.suppress(OSError):
        size = fcntl.ioctl(channel.target, termios.TIOCGWINSZ, _WINDOW)
        if size != fcntl.ioctl(channel.source, termios.TIOCGWINSZ, _WINDOW):
            fcntl.ioctl(channel.source, termios.TIOCSWINSZ, size)
            return True
    return False


def _serve(channels: list[_Channel], transcript: Transcript, job_is_over: int, shares_group: bool) -> None:
    # No signal meant for the job or for the supervisor may cut the output short.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    prctl(PR_SET_NAME, b"output-relay")
    if not shares_group:
        os.setpgid(0, 0)
    lock = threading.Lock()
    pumps = [
        threading.Thread(target=_pump, args=(channel, transcript, lock, job_is_over)) for channel in channels
    ]
    for channel, pump in zip(channels, pumps, strict=True):
        os.close(channel.inlet)
        pump.start()
    if shares_group:
        threading.Thread(target=_follow_window, args=(channels,)).start()
    for pump in pumps:
        pump.join()


def _tidy_up(scratch: str) -> None:
    """Remove a killed supervisor's scratch folder once the job has no more use for it."""
    # That drops our share of the folder's lock, and lets our readers see the end of the output.
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            os.close(int(name))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    remove_when_unused(scratch)


def _follow_window(channels: list[_Channel]) -> NoReturn:
    while True:
        signal.sigwait([signal.SIGWINCH, signal.SIGCONT])
        if sum(map(_copy_window, channels)):
            os.killpg(0, signal.SIGWINCH)  # The job may have asked before we had copied the size.


def _pump(channel: _Channel, transcript: Transcript, lock: threading.Lock, job_is_over: int) -> None:
    unfinished = b""  # Held back from the transcript only, so that the two streams do not mix in a line.
    # A terminal's end is EIO. If our reader has gone, the job must find that out as it would without us.
    with contextlib.suppress(OSError):
        for chunk in _chunks(channel, job_is_over):
            data = unfinished + chunk
            line_end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1  # A progress bar's lines end in \r.
            end = len(data) if len(unfinished) > _LONGEST_LINE else line_end
            with lock:
                transcript.add(data[:end])
            unfinished = data[end:]
            _write_all(channel, chunk)
    with lock:
        transcript.add(unfinished and unfinished + b"\n")
    os.close(channel.source)
    _let_go_of_pipe(channel.target)  # The other stream may stay open for long.


def _chunks(channel: _Channel, job_is_over: int) -> Iterator[bytes]:
    poller = select.poll()
    for fd in (channel.source, job_is_over):
        poller.register(fd, select.POLLIN)
    while True:
        if channel.source not in dict(poller.poll()):  # The job's own output has all been passed on.
            poller.unregister(job_is_over)
            _let_go_of_pipe(channel.target)
        elif chunk := os.read(channel.source, _CHUNK):
            yield chunk
        else:
            return


def _let_go_of_pipe(target: int) -> None:
    """Nobody waits for the end of a file or a terminal, so those go on taking output."""
    mode = os.fstat(target).st_mode
    if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
        nowhere = os.open(os.devnull, os.O_WRONLY)
        for fd in [fd for fd in _STREAMS if os.path.sameopenfile(fd, target)]:
            os.dup2(nowhere, fd)


def _write_all(channel: _Channel, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(channel.target, data) :]
        except BlockingIOError:
            select.select([], [channel.target], [])
        except OSError as error:
            if error.errno == errno.EPIPE:
                raise
            # A full disk, or a terminal that has hung up: lose the output rather than the job.
            channel.loss.add(len(data), error)
            return
