"""A local, private folder for one run: for the ranks' trigger pipes, and for evidence without a home.

It must outlast the supervisor while ranks run, because torch aborts a rank whose pipe it cannot make. So the
supervisor and every rank hold a shared lock on it, and others remove it only when nobody does.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
import time
from typing import NamedTuple

from gpudoctor.injob.triggers import SCRATCH_PREFIX, hold_folder

_SECONDS_TO_TAKE_THE_LOCK = 60.0  # A younger folder may have been made but not locked yet.


class Scratch(NamedTuple):
    folder: str
    lock: int  # Our descriptor, which our helpers share.

    def remove_unless_held(self) -> None:
        """A rank that is left running still needs the folder. The relay or a later run then removes it."""
        with contextlib.suppress(OSError):
            fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(self.folder, ignore_errors=True)


def make_scratch() -> Scratch | None:
    """Make the folder and hold it for as long as we live. Returns None if there is nowhere to write."""
    for base in ("/dev/shm", None):
        with contextlib.suppress(OSError):
            folder = tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=base)
            if (lock := hold_folder(folder)) is not None:
                _remove_abandoned(os.path.dirname(folder))
                return Scratch(folder, lock)
            os.rmdir(folder)
    return None


def remove_when_unused(folder: str) -> None:
    """Wait until nobody holds the folder, and remove it. The caller must not hold it."""
    _remove_under_lock(folder, fcntl.LOCK_EX)


def _remove_abandoned(base: str) -> None:
    """Tidy up after earlier runs that were killed together with their relays."""
    with contextlib.suppress(OSError), os.scandir(base) as entries:
        for entry in entries:
            if entry.name.startswith(SCRATCH_PREFIX) and _is_ours_and_old(entry):
                _remove_under_lock(entry.path, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _is_ours_and_old(entry: os.DirEntry[str]) -> bool:
    try:
        found = entry.stat(follow_symlinks=False)
    except OSError:
        return False
    return found.st_uid == os.geteuid() and time.time() - found.st_mtime > _SECONDS_TO_TAKE_THE_LOCK


def _remove_under_lock(folder: str, operation: int) -> None:
    with contextlib.suppress(OSError):
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            fcntl.flock(fd, operation)
            shutil.rmtree(folder, ignore_errors=True)
        finally:
            os.close(fd)
