"""Folders that take long to build, kept in the user's cache between test runs."""

import fcntl
import os
import shutil
import subprocess
from pathlib import Path


class Unavailable(Exception):
    """This machine lacks something that the pretend GPU needs. The message says what."""


def cached(name, build):
    """Return the cache's folder of this name, after `build(folder)` has filled it once.

    A virtual environment cannot be moved, so it is built in place and marked when it is whole.
    What an interrupted build left has no mark, and is thrown away. A second builder waits for the first.
    """
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpudoctor-tests"
    folder = root / name
    mark = folder / ".complete"
    root.mkdir(parents=True, exist_ok=True)
    with open(root / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if mark.exists():
            return folder
        if folder.exists():
            shutil.rmtree(folder)
        folder.mkdir()
        # A tool may outlive a builder that was killed. It must keep the lock for as long as it writes.
        os.set_inheritable(lock.fileno(), True)
        build(folder)
        mark.touch()
    return folder


def run(*command, **variables):
    """Run a build tool and return its output. If it fails, the error holds all that it printed."""
    words = list(map(str, command))
    done = subprocess.run(
        words,
        env={**os.environ, **variables},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        close_fds=False,
    )
    if done.returncode:
        raise RuntimeError(f"{' '.join(words)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout
