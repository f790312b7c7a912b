"""Keep forked children from pinning their parent's GPU memory.

The driver frees a context when the last descriptor that refers to it closes. Inherited mappings do not
count, so a child that gives up the descriptors pins nothing, even if it never exits.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys

from . import kernel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import overload

_DEVICES = "/dev/nvidia"

_at_fork: set[int] | None = None  # The CUDA descriptors that we were forked with, if this module saw that.

if TYPE_CHECKING:

    @overload
    def close_gpu_fds(worker: int | None = None) -> None: ...
    @overload
    def close_gpu_fds(worker: Callable[[int], object]) -> Callable[[int], None]: ...


def close_gpu_fds(worker: int | Callable[[int], object] | None = None) -> Callable[[int], None] | None:
    """Give up the GPU descriptors that this forked worker inherited.

    Pass it to a DataLoader as it is, or wrapped around your own function:

        DataLoader(data, num_workers=4, worker_init_fn=gpudoctor.close_gpu_fds)
        DataLoader(data, num_workers=4, worker_init_fn=gpudoctor.close_gpu_fds(seed_worker))

    It does nothing if the parent had not started CUDA, and never touches a descriptor that this process
    opened itself, as a spawned worker does.
    """
    if callable(worker):
        return functools.partial(_release_then, worker)  # A closure would not pickle for spawned workers.
    if not _torch_owns_context():
        with contextlib.suppress(OSError):  # Pinned memory is better than a dead worker.
            _release(_inherited_cuda_fds())
    return None


@functools.lru_cache(maxsize=None)
def guard_forks() -> None:
    """Do what `close_gpu_fds` does in every process forked from now on. Calling it again is harmless."""
    os.register_at_fork(after_in_child=_release_all)


def cuda_started() -> bool:
    """Whether the CUDA driver has started, in this process or in one that it was forked from."""
    return _torch_owns_context() or _maps_a_gpu()


def _release_then(worker_init_fn: Callable[[int], object], worker_id: int) -> None:
    close_gpu_fds(worker_id)
    worker_init_fn(worker_id)


def _release_all() -> None:
    with contextlib.suppress(OSError):
        _release(_cuda_fds())


def _note_fork() -> None:
    global _at_fork  # noqa: PLW0603
    _at_fork = None
    with contextlib.suppress(OSError):
        _at_fork = set(_cuda_fds())


def _inherited_cuda_fds() -> list[int]:
    fds = _cuda_fds()
    if _at_fork is not None:
        return [fd for fd in fds if fd in _at_fork]
    # We were spawned, or this module was first loaded after the fork.
    if not fds or not kernel.forked_without_exec() or not _maps_a_gpu(os.getppid()):
        return []
    from .inheritance import shared_with_parent

    return [fd for fd in fds if shared_with_parent(fd)]


def _cuda_fds() -> list[int]:
    fds = _gpu_fds()
    # NVML alone opens the same devices but maps none. It pins no memory, and would fail without them.
    return fds if fds and _maps_a_gpu() else []


def _release(fds: list[int]) -> None:
    # Closing would free the numbers, and libcuda would then write to whichever file took them.
    null = os.open(os.devnull, os.O_RDWR)
    for fd in fds:
        os.dup2(null, fd, inheritable=False)
    os.close(null)


def _gpu_fds() -> list[int]:
    fds = []
    for name in os.listdir("/proc/self/fd"):
        try:
            if os.readlink(f"/proc/self/fd/{name}").startswith(_DEVICES):
                fds.append(int(name))
        except FileNotFoundError:  # The listing's own descriptor.
            continue
    return fds


def _maps_a_gpu(pid: int | str = "self") -> bool:
    with open(f"/proc/{pid}/maps", "rb") as maps:
        return f" {_DEVICES}".encode() in maps.read()


def _torch_owns_context() -> bool:
    # False in a forked child, whatever its parent did.
    is_initialized = getattr(sys.modules.get("torch.cuda"), "is_initialized", None)
    return bool(is_initialized and is_initialized())


os.register_at_fork(after_in_child=_note_fork)
