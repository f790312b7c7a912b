"""Which attempt this is, and a store whose keys belong to it alone."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from torch.distributed import Store

ATTEMPT = "GPUDOCTOR_ATTEMPT"
MONITORED = "GPUDOCTOR_MONITORED"  # Set below `fork_and_monitor`.
AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"

_RENDEZVOUS = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def attempt() -> int:
    """The number of this attempt: 0 at first, and higher after each restart.

    It counts the restarts of `gpudoctor run`, torchrun and `fork_and_monitor`. Where they are nested it
    skips numbers, so that none is used twice.
    """
    number = int(os.environ.get(ATTEMPT) or 0)
    if MONITORED in os.environ:
        return number
    per_launch = int(os.environ.get("TORCHELASTIC_MAX_RESTARTS") or 0) + 1
    return number * per_launch + int(os.environ.get("TORCHELASTIC_RESTART_COUNT") or 0)


def attempt_store(timeout: float = 1800.0) -> Store:
    """A `torch.distributed` store, shared by all ranks, that holds no key of an earlier attempt.

    Use it for your own barriers and keys, or as `init_process_group(store=...)`. It needs RANK,
    WORLD_SIZE, MASTER_ADDR and MASTER_PORT, as torchrun sets them. `timeout` is in seconds.
    """
    if missing := missing_variables():
        raise RuntimeError(f"attempt_store() needs {', '.join(missing)}; start the job with torchrun")
    from torch.distributed import PrefixStore

    return PrefixStore(f"gpudoctor/attempt-{attempt()}", connect(timeout))


def missing_variables() -> list[str]:
    return [name for name in _RENDEZVOUS if not os.environ.get(name)]


def hosts_store() -> bool:
    """Rank 0 serves the store, unless torchrun's agent does."""
    return int(os.environ["RANK"]) == 0 and os.environ.get(AGENT_STORE) != "True"


def connect(timeout: float) -> Store:
    from datetime import timedelta

    from torch.distributed import TCPStore

    return TCPStore(
        os.environ["MASTER_ADDR"],
        int(os.environ["MASTER_PORT"]),
        is_master=hosts_store(),
        timeout=timedelta(seconds=timeout),
        wait_for_workers=False,
        multi_tenant=True,  # `init_process_group` serves on the same port.
    )
