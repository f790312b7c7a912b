"""Find every process that has certain files open or mapped.

The time goes in the kernel, a few microseconds a descriptor, so the scan makes one call for each
and shares the processes out among the cores.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence

from msgspec import Struct

from gpudoctor.model.holders import Hold
from gpudoctor.model.process import Process
from gpudoctor.probes.deadline import NotTried, map_in_children, note_progress
from gpudoctor.probes.holders.descriptors import (
    Task,
    file_behind,
    has_own_descriptors,
    list_descriptors,
    not_shared,
    open_flags,
    open_paths,
)
from gpudoctor.probes.holders.devices import FileId, Files, Inode
from gpudoctor.probes.proc.procfs import ProcFs
from gpudoctor.readers.proc.procfs import text

_MOST_CHILDREN = 8
_LATER_WIDTHS = (8, 16, 32)  # A child that is stuck costs no CPU, so each round after a stall has more.
_SECONDS_WITHOUT_PROGRESS = 2.0
_GONE = (FileNotFoundError, ProcessLookupError)


class Scan(Struct):
    processes: dict[int, Process] = {}  # The holders, and those that are exiting.
    holds: dict[int, list[Hold]] = {}
    denied: set[int] = set()
    unread: dict[int, Exception] = {}  # Nothing is known of these, for this reason.
    unread_mappings: dict[int, Exception] = {}  # Their descriptors were read.

    @property
    def unfinished(self) -> set[int]:
        """The processes that we had the right to inspect, and still did not inspect in full."""
        return {*self.unread, *self.unread_mappings}

    def add(self, other: "Scan") -> None:
        self.processes |= other.processes
        self.holds |= other.holds
        self.denied |= other.denied


def scan(proc: ProcFs, wanted: Files, *, threads: bool, only: Sequence[int] = ()) -> Scan:
    """With `threads`, also look where fuser does not: at descriptors that only a thread has.

    It takes as long as the node needs, and gives up only on reads that make no progress.
    """
    scanner = _Scanner(proc, wanted, threads)
    pids = only or [pid for pid in proc.numbers() if pid != os.getpid()]
    found = Scan()
    failed = _scan_in_children(scanner, pids, found, maps=True)
    # Usually a process holds its memory lock, which blocks `maps` and nothing else.
    found.unread = _scan_in_children(scanner, sorted(failed), found, maps=False)
    found.unread_mappings = {pid: error for pid, error in failed.items() if pid not in found.unread}
    return found


def _scan_in_children(
    scanner: "_Scanner", pids: Sequence[int], found: Scan, maps: bool
) -> dict[int, Exception]:
    """Add to `found`, and return why each of the other pids gave no answer."""
    failed: dict[int, Exception] = {}
    for width in (min(len(os.sched_getaffinity(0)), _MOST_CHILDREN), *_LATER_WIDTHS):
        answers = map_in_children(
            lambda pid: scanner.scan(pid, maps),
            pids,
            _SECONDS_WITHOUT_PROGRESS,
            width=width,
            stop_at_stall=True,
        )
        for pid, answer in zip(pids, answers, strict=True):
            failed.pop(pid, None)
            if isinstance(answer, Exception):
                failed[pid] = answer
            elif answer:
                found.add(answer)
        pids = [pid for pid, error in failed.items() if isinstance(error, NotTried)]
    return failed


class _Scanner:
    def __init__(self, proc: ProcFs, wanted: Files, threads: bool) -> None:
        self._proc = proc
        self._wanted = wanted
        self._threads = threads
        self._links = ("root", "cwd", "exe") if any(f.device is None for f in wanted.files.values()) else ()
        self._unwanted: dict[str, set[bytes]] = {}  # Paths already ruled out, by mount namespace.
        self._cleared: Task | None = None  # The task just scanned, if it has no wanted descriptor.
        # The kernel compares tasks by their pids in our namespace, and /proc may be another's.
        self._can_compare = proc.link("self") == str(os.getpid())

    def scan(self, pid: int, maps: bool) -> Scan | None:
        """What one process holds. None, which is cheap to send, if there is nothing to say of it."""
        note_progress()
        found = Scan()
        try:
            self._scan_process(pid, maps, found)
        except PermissionError:
            self._note_denied(pid, found)
        except _GONE:
            self._note_if_exiting(pid, found)
        return found if found.processes or found.denied else None

    def _scan_process(self, pid: int, maps: bool, found: Scan) -> None:
        holds: dict[str, Hold] = {}
        with _opened(self._proc.path(pid)) as folder:
            if not self._scan_task(pid, folder, maps, holds):
                self._note_if_exiting(pid, found)
            if self._threads and os.stat("task", dir_fd=folder).st_nlink > 3:
                self._scan_threads(pid, maps, holds)
            if holds and (process := self._proc.process(pid)):
                os.stat("stat", dir_fd=folder)  # Fails if the pid has meanwhile gone to another process.
                found.processes[pid], found.holds[pid] = process, list(holds.values())

    def _scan_threads(self, pid: int, maps: bool, holds: dict[str, Hold]) -> None:
        process = self._proc.process(pid)
        if process is None:
            return
        main = self._proc.live_task(process)
        for tid in self._proc.numbers(pid, "task"):
            note_progress()
            if tid != pid and (tid == main or has_own_descriptors(main, tid)):
                with contextlib.suppress(*_GONE), _opened(self._proc.path(tid)) as folder:
                    self._scan_task(tid, folder, maps and tid == main, holds)

    def _scan_task(self, task: int, folder: int, maps: bool, holds: dict[str, Hold]) -> bool:
        """Add what it holds. False if it has no files at all, as when it is exiting."""
        cleared, self._cleared = self._cleared, None
        try:
            # Like reading `maps`, comparing two tasks waits for one that is stuck in `exec`.
            any_open = self._check_descriptors(task, folder, cleared if maps else None, holds)
        except (FileNotFoundError, PermissionError):
            # A task that has given up its memory belongs to root, whoever started it.
            if (process := self._proc.process(task)) and not process.exiting and not process.kernel_thread:
                raise
            return False
        finally:
            if cleared:
                os.close(cleared.folder)
        if any_open and not holds and self._can_compare:
            self._cleared = Task(task, os.dup(folder))
        if maps:
            self._check_mappings(_read_mappings(folder), holds)
        for link in self._links:
            if device := self._wanted.match("", file_behind(link.encode(), folder)):
                holds.setdefault(device, Hold(device=device)).links.append(link)
        return any_open

    def _check_descriptors(
        self, task: int, folder: int, cleared: Task | None, holds: dict[str, Hold]
    ) -> bool:
        """Whether the task has any descriptor. Those that it shares with the task `cleared` need no look."""
        unwanted = self._unwanted.setdefault(os.readlink("ns/mnt", dir_fd=folder), set())
        any_open = False
        with _opened("fd", folder) as fds:
            for batch in list_descriptors(fds):
                any_open = True
                for fd, link in open_paths(fds, not_shared(task, cleared, batch) if cleared else batch):
                    if link in unwanted:
                        continue
                    path, file = text(link), file_behind(b"%d" % fd, fds)
                    if device := self._wanted.match(path, file):
                        self._add_descriptor(task, fd, device, file, holds)
                    elif file and self._names_one_file(path):
                        unwanted.add(link)
        return any_open

    def _names_one_file(self, path: str) -> bool:
        """One path can stand for several files: detached mounts, deleted files, files mounted over."""
        return path != "/" and not path.endswith(")") and path not in self._wanted.files

    def _add_descriptor(
        self, task: int, fd: int, device: str, file: FileId | None, holds: dict[str, Hold]
    ) -> None:
        flags = open_flags(self._proc, task, fd)
        hold = holds.setdefault(device, Hold(device=device, path_only=True))
        hold.fds.append(fd)
        hold.writes |= flags & os.O_ACCMODE != os.O_RDONLY
        hold.path_only &= bool(flags & os.O_PATH)
        hold.other_node |= file is not None and file.inode not in self._wanted.names

    def _check_mappings(self, maps: bytes, holds: dict[str, Hold]) -> None:
        hints = [hint for hint in self._wanted.hints if hint in maps]
        for line in {line for hint in hints for line in _lines_with(hint, maps)}:
            note_progress()
            _, _, _, filesystem, number, *path = line.split(None, 5)
            major, minor = (int(part, 16) for part in filesystem.split(b":"))
            file = FileId(Inode(os.makedev(major, minor), int(number)), None)
            if device := self._wanted.match(text(b"".join(path)), file):
                holds.setdefault(device, Hold(device=device)).mapped = True

    def _note_denied(self, pid: int, found: Scan) -> None:
        process = self._proc.process(pid)
        if not (process and process.dead) and os.path.exists(self._proc.path(pid)):
            found.denied.add(pid)

    def _note_if_exiting(self, pid: int, found: Scan) -> None:
        if (process := self._proc.process(pid)) and process.exiting and not process.dead:
            found.processes[pid] = process


def _read_mappings(folder: int) -> bytes:
    """A task's `maps`, or nothing if it has gone. The kernel hands it over a page at a time."""
    pages = []
    with contextlib.suppress(PermissionError, *_GONE):
        maps = os.open("maps", os.O_RDONLY, dir_fd=folder)
        try:
            while page := os.read(maps, 1 << 16):
                pages.append(page)
                note_progress()
        finally:
            os.close(maps)
    return b"".join(pages)


def _lines_with(hint: bytes, content: bytes) -> Iterator[bytes]:
    end = 0
    while (position := content.find(hint, end)) >= 0:
        end = content.index(b"\n", position)
        yield content[content.rfind(b"\n", 0, position) + 1 : end]


@contextlib.contextmanager
def _opened(path: str, within: int | None = None) -> Iterator[int]:
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY, dir_fd=within)
    try:
        yield folder
    finally:
        os.close(folder)
