"""Keep forked children from pinning their parent's GPU memory.

The driver frees a context when the last descriptor that refers to it closes. Inherited mappings do not
count, so a child that gives up the descriptors pins nothing, even if it never exits.
"""

from __future__ import annotations

import functools
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import overload

_DEVICES = "/dev/nvidia"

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

    It does nothing if the parent had not started CUDA, or if this process started CUDA through torch itself.
    """
    if callable(worker):
        return functools.partial(_release_then, worker)  # A closure would not pickle for spawned workers.
    if not _torch_owns_context():
        _release()
    return None


@functools.lru_cache(maxsize=None)
def guard_forks() -> None:
    """Do what `close_gpu_fds` does in every process forked from now on. Calling it again is harmless."""
    os.register_at_fork(after_in_child=_release)


def cuda_started() -> bool:
    """Whether the CUDA driver has started, in this process or in one that it was forked from."""
    return _torch_owns_context() or _maps_a_gpu()


def _release_then(worker_init_fn: Callable[[int], object], worker_id: int) -> None:
    close_gpu_fds(worker_id)
    worker_init_fn(worker_id)


def _release() -> None:
    fds = _gpu_fds()
    # NVML alone opens the same devices but maps none. It pins no memory, and would fail without them.
    if not fds or not _maps_a_gpu():
        return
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


def _maps_a_gpu() -> bool:
    with open("/proc/self/maps", "rb") as maps:
        return f" {_DEVICES}".encode() in maps.read()


def _torch_owns_context() -> bool:
    # False in a forked child, whatever its parent did.
    is_initialized = getattr(sys.modules.get("torch.cuda"), "is_initialized", None)
    return bool(is_initialized and is_initialized())
