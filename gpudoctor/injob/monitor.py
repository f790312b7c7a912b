"""`fork_and_monitor`: a rank that restarts itself."""

from __future__ import annotations

import os

from .attempts import MONITORED
from .gpu_fds import cuda_started

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable


def fork_and_monitor(
    *, max_restarts: int = 3, restart_delay: float = 1.0, clean_exit_codes: Iterable[int] = ()
) -> None:
    """Fork, return in the child, and from the parent start a new child whenever that one fails.

    Call it first in a training script. The parent never returns: it passes signals on, ends whatever
    a failed child leaves behind, and exits with the last child's status (128+N for a signal).

    In a distributed launch every rank must call it. When one fails, all restart together, each attempt
    with a new store on a new MASTER_PORT. Below another `fork_and_monitor` it returns at once.

    Args:
        max_restarts: Give up after this many restarts.
        restart_delay: Seconds before the first restart. It doubles each time, up to a minute.
        clean_exit_codes: Statuses besides 0 that end the job instead of restarting it.

    Raises:
        RuntimeError: CUDA has already started, or this is not the main thread.
    """
    if max_restarts < 0 or not restart_delay >= 0:
        raise ValueError("max_restarts and restart_delay must not be negative")
    if MONITORED in os.environ:  # Spawned workers run the script's first lines again.
        return
    if cuda_started():
        raise RuntimeError(
            "fork_and_monitor() was called after CUDA had started, and a forked child could not use the "
            "GPU; call it before anything that touches CUDA, torch.cuda.is_available() included"
        )
    import threading

    if threading.current_thread() is not threading.main_thread():
        raise RuntimeError("fork_and_monitor() must be called from the main thread")
    from .restarter import Restarter

    Restarter(max_restarts, restart_delay, frozenset(clean_exit_codes)).run()
