"""The pipes through which `gpudoctor run` asks NCCL ranks for their flight recorders.

torch's `DumpPipe` (ProcessGroupNCCL.hpp) unlinks and makes `{stem}{rank}.pipe`, and throws if either
fails. Children of a rank may form NCCL worlds of their own and reuse rank numbers, so each process gets
a stem of its own.
"""

from __future__ import annotations

import fcntl
import os

TRIGGER_FOLDER = "GPUDOCTOR_TRIGGER_FOLDER"
SCRATCH_PREFIX = "gpudoctor-scratch-"

_STEM = "TORCH_NCCL_DEBUG_INFO_PIPE_FILE"


def offer_trigger_pipe() -> None:
    """Have torch make a pipe in the supervisor's folder, unless the user has named another place."""
    if _stem_is_ours():  # Inherited, perhaps from another node.
        del os.environ[_STEM]
    folder = os.environ.get(TRIGGER_FOLDER)
    if not folder or "RANK" not in os.environ or _STEM in os.environ:
        return
    if hold_folder(folder) is not None and os.access(folder, os.W_OK | os.X_OK):
        _name_stem(folder)
        os.register_at_fork(after_in_child=_rename_stem)


def hold_folder(folder: str) -> int | None:
    """Keep a scratch folder from being tidied away until this process and its forks have ended.

    Returns the descriptor that has the lock, or None if it could not be had.
    """
    try:
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        return None
    try:
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        os.close(fd)
        return None
    return fd


def dump_name(pipe: str) -> str:
    """The name of the file that a rank writes when the pipe of this name is written to."""
    return pipe.split(".")[-2]


def _stem_is_ours() -> bool:
    return f"/{SCRATCH_PREFIX}" in os.environ.get(_STEM, "")


def _name_stem(folder: str) -> None:
    os.environ[_STEM] = f"{folder}/pid{os.getpid()}.rank_"


def _rename_stem() -> None:
    if _stem_is_ours():
        _name_stem(os.path.dirname(os.environ[_STEM]))
