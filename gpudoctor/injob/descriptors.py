"""Descriptor numbers that the job's own files do not get.

faulthandler keeps a bare number, and writes to whatever is behind it when a signal comes. A job may close
every descriptor and open others. But the kernel gives out the lowest free number, and none at or above
the soft RLIMIT_NOFILE. So ours go at the top of the range, and the soft limit is kept below them.
"""

from __future__ import annotations

import fcntl
import os
import resource

_NUMBERS = 2  # The stack-dump marker and the crash file.
# The kernel's table takes 8 bytes for each number up to the highest in use, and every fork copies it.
_LARGEST_TABLE = 1 << 16
_FIRST_AFTER_STDERR = 3


def move_out_of_reach(fd: int, number: int | None = None) -> int:
    """Close `fd`, and return a copy with a number that the job's files will not get.

    `number` is an earlier result, whose file is to be replaced. Raises OSError if there is no room.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        _set_limits(hard, hard)
        if number is None:
            lowest = max(min(hard, _LARGEST_TABLE) - _NUMBERS, _FIRST_AFTER_STDERR)
            number = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, lowest)
        else:
            os.dup2(fd, number, inheritable=False)
        # Lowering a larger limit would take more from the job than the numbers that we occupy.
        if soft <= _LARGEST_TABLE:
            soft = min(soft, number)
        return number
    finally:
        os.close(fd)
        _set_limits(soft, hard)


def _set_limits(soft: int, hard: int) -> None:
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    except ValueError as error:  # Python's name for EPERM and EINVAL here.
        raise OSError(str(error)) from error
