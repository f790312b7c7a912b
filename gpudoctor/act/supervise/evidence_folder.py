"""The folder that `run` fills and `explain` reads. Failing to write it never stops the job."""

import contextlib
import errno
import itertools
import os
import re
import time
from collections.abc import Collection

import msgspec

from gpudoctor.act.supervise.scratch import make_scratch
from gpudoctor.collect.saved import write_private
from gpudoctor.model.errors import UserError
from gpudoctor.model.findings import Gap
from gpudoctor.probes.deadline import NoAnswer, in_child

_SECONDS = 10.0
_LOST = "some evidence"
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_CRASH_FILE = re.compile(r"(?:rank\d+\.)?(.*)\.pid(\d+)\.txt")


class EvidenceFolder:
    """It holds:

    attempts.json
    attempt-N/report.json, output.log, end.json, evidence.json, stacks/, recorder/
    run-2/...    a later run that was given the same folder
    """

    def __init__(self, wanted: str | None) -> None:
        self.gaps: list[Gap] = []
        self.path: str | None = None
        self.made_at = time.time()
        self._named_by_us = not wanted
        self._stalled = False
        self._scratch = make_scratch()
        self.scratch = self._scratch.folder if self._scratch else None
        name = wanted or time.strftime("gpudoctor-%Y%m%d-%H%M%S")
        try:
            self.path = in_child(lambda: _claim(os.path.abspath(name)), _SECONDS)
        except (OSError, NoAnswer) as error:
            if wanted and isinstance(error, OSError) and error.errno not in _DISK_FULL:
                self.close()
                problem = f"cannot keep evidence in {wanted} ({_why(error)})"
                raise UserError(problem, "give --evidence a folder that you can write") from error
            self._lose(f"cannot make {name} ({_why(error)})")

    def begin(self, name: str) -> str | None:
        """Make the attempt's folder, with those that the job writes into."""
        if self.path is None or self._stalled:
            return None
        folder = f"{self.path}/{name}"
        try:
            in_child(lambda: _make_attempt(folder), _SECONDS)
        except (OSError, NoAnswer) as error:
            self._stalled = isinstance(error, NoAnswer)
            self._lose(f"cannot make {folder} ({_why(error)})")
            return None
        return folder

    def keep(self, name: str, data: bytes) -> bool:
        if self.path is None or self._stalled:
            return False
        try:
            write_private(f"{self.path}/{name}", data)
        except UserError as error:
            self._stalled = isinstance(error.__cause__, NoAnswer)
            self._lose(error.problem)
            return False
        return True

    def keep_json(self, name: str, value: object) -> None:
        self.keep(name, msgspec.json.format(msgspec.json.encode(value), indent=2) + b"\n")

    def discard(self, name: str) -> None:
        if self.path and not self._stalled:
            with contextlib.suppress(OSError, NoAnswer):
                in_child(lambda: os.unlink(f"{self.path}/{name}"), _SECONDS)

    def spill(self, name: str, data: bytes) -> str:
        """Put aside what the folder had no room for, and return its path."""
        if self.scratch is None:
            raise OSError(errno.ENOSPC, "there is no room for it on any disk")
        with open(f"{self.scratch}/{name}", "wb") as file:
            file.write(data)
        return file.name

    def remove_if_empty(self) -> None:
        """For a job that never started."""
        if self.path:
            with contextlib.suppress(OSError):
                for name in ("attempt-0/stacks", "attempt-0/recorder", "attempt-0"):
                    os.rmdir(f"{self.path}/{name}")
                if self._named_by_us:
                    os.rmdir(self.path)

    def close(self) -> None:
        if self._scratch:
            self._scratch.remove_unless_held()

    def _lose(self, why: str) -> None:
        if not any(gap.what == _LOST for gap in self.gaps):
            self.gaps.append(Gap(_LOST, why, "give --evidence a writable disk with room"))


def remove_empty_crash_files(folder: str) -> None:
    """Every Python process opens one in case it crashes, and a long job forks thousands."""

    def remove() -> None:
        for entry in os.scandir(f"{folder}/stacks"):
            found = _CRASH_FILE.fullmatch(entry.name)
            ended = found and found[1] == os.uname().nodename and not os.path.exists(f"/proc/{found[2]}")
            if ended and entry.stat(follow_symlinks=False).st_size == 0:
                os.unlink(entry.path)

    with contextlib.suppress(OSError, NoAnswer):
        in_child(remove, _SECONDS)


def has_crash_file(folder: str, pids: Collection[int | None]) -> bool:
    """Whether one of these processes has made its file, which shows that our hook ran. True if we cannot tell."""
    with contextlib.suppress(OSError, NoAnswer):
        names = in_child(lambda: os.listdir(f"{folder}/stacks"), _SECONDS)
        owners = {int(found[2]) for found in map(_CRASH_FILE.fullmatch, names) if found}
        return not owners.isdisjoint(pids)
    return True


def _claim(folder: str) -> str:
    """Never write over another run, whether it is earlier or on another node."""
    os.makedirs(folder, 0o700, exist_ok=True)
    for run in itertools.count(1):
        path = folder if run == 1 else f"{folder}/run-{run}"
        with contextlib.suppress(FileExistsError):
            if run > 1:
                os.mkdir(path, 0o700)
            os.mkdir(f"{path}/attempt-0", 0o700)
            break
    return path


def _why(error: Exception) -> str:
    return str(error.strerror if isinstance(error, OSError) else error)


def _make_attempt(folder: str) -> None:
    for path in (folder, f"{folder}/stacks", f"{folder}/recorder"):
        os.makedirs(path, 0o700, exist_ok=True)
