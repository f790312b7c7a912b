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
from gpudoctor.probes.deadline import map_in_children
from gpudoctor.probes.descriptors import file_behind, has_own_descriptors, open_flags, open_paths
from gpudoctor.probes.devices import FileId, Files, Inode
from gpudoctor.probes.procfs import ProcFs
from gpudoctor.readers.procfs import text

_BATCH = 32
_MOST_CHILDREN = 8
_SECONDS_PER_BATCH = 2.0
_SECONDS_PER_PASS = 15.0
_GONE = (FileNotFoundError, ProcessLookupError)


class Scan(Struct):
    processes: dict[int, Process] = {}  # The holders, and those that are exiting.
    holds: dict[int, list[Hold]] = {}
    denied: set[int] = set()
    blocked: set[int] = set()  # Reading their mappings, or even their descriptors, did not return.

    def add(self, other: "Scan") -> None:
        self.processes |= other.processes
        self.holds |= other.holds
        self.denied |= other.denied


def scan(proc: ProcFs, wanted: Files, *, threads: bool, only: Sequence[int] = ()) -> Scan:
    """With `threads`, also look where fuser does not: at descriptors that only a thread has."""
    scanner = _Scanner(proc, wanted, threads)
    pids = only or [pid for pid in proc.numbers() if pid != os.getpid()]
    found = Scan()
    slow = _scan_in_children(scanner, pids, _BATCH, found, maps=True)
    # Usually one process holds its memory lock, which blocks `maps` and nothing else.
    found.blocked = set(_scan_in_children(scanner, slow, 1, found, maps=True))
    _scan_in_children(scanner, sorted(found.blocked), 1, found, maps=False)
    return found


def _scan_in_children(
    scanner: "_Scanner", pids: Sequence[int], size: int, found: Scan, maps: bool
) -> list[int]:
    """Add to `found`, and return the pids that gave no answer."""
    batches = [pids[start : start + size] for start in range(0, len(pids), size)]
    answers = map_in_children(
        lambda batch: scanner.scan(batch, maps),
        batches,
        _SECONDS_PER_BATCH,
        width=min(len(os.sched_getaffinity(0)), _MOST_CHILDREN) if size > 1 else _MOST_CHILDREN,
        total_seconds=_SECONDS_PER_PASS if size > 1 else 2 * _SECONDS_PER_BATCH,
    )
    unanswered: list[int] = []
    for batch, answer in zip(batches, answers, strict=True):
        if isinstance(answer, Exception):
            unanswered += batch
        else:
            found.add(answer)
    return unanswered


class _Scanner:
    def __init__(self, proc: ProcFs, wanted: Files, threads: bool) -> None:
        self._proc = proc
        self._wanted = wanted
        self._threads = threads
        self._links = ("root", "cwd", "exe") if any(f.device is None for f in wanted.files.values()) else ()
        self._unwanted: dict[str, set[bytes]] = {}  # Paths already ruled out, by mount namespace.
        self._last_without: int | None = None  # The last task found to have no wanted descriptor.

    def scan(self, pids: Sequence[int], maps: bool) -> Scan:
        found = Scan()
        for pid in pids:
            try:
                self._scan_process(pid, maps, found)
            except PermissionError:
                self._note_denied(pid, found)
            except _GONE:
                self._note_if_exiting(pid, found)
        return found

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
            if tid != pid and (tid == main or has_own_descriptors(main, tid)):
                with contextlib.suppress(*_GONE), _opened(self._proc.path(tid)) as folder:
                    self._scan_task(tid, folder, maps and tid == main, holds)

    def _scan_task(self, task: int, folder: int, maps: bool, holds: dict[str, Hold]) -> bool:
        """Add what it holds. False if it has no files at all, as when it is exiting."""
        try:
            any_open = self._check_descriptors(task, folder, holds)
        except (FileNotFoundError, PermissionError):
            # A task that has given up its memory belongs to root, whoever started it.
            if (process := self._proc.process(task)) and not process.exiting and not process.kernel_thread:
                raise
            return False
        if maps:
            self._check_mappings(self._proc.read(task, "maps") or b"", holds)
        for link in self._links:
            if device := self._wanted.match("", file_behind(link.encode(), folder)):
                holds.setdefault(device, Hold(device=device)).links.append(link)
        return any_open

    def _check_descriptors(self, task: int, folder: int, holds: dict[str, Hold]) -> bool:
        unwanted = self._unwanted.setdefault(os.readlink("ns/mnt", dir_fd=folder), set())
        with _opened("fd", folder) as fds:
            paths = open_paths(task, fds, unwanted, self._last_without)
            for name, raw in paths or ():
                if raw in unwanted:
                    continue
                path, file = text(raw), file_behind(name, fds)
                if device := self._wanted.match(path, file):
                    self._add_descriptor(task, int(name), device, file, holds)
                # One path can stand for several files: detached mounts, deleted files, files mounted over.
                elif file and path != "/" and not path.endswith(")") and path not in self._wanted.files:
                    unwanted.add(raw)
        if paths is not None and not holds:
            self._last_without = task
        return paths is not None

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
