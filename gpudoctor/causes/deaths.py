"""Why a job ended."""

from gpudoctor.causes import deaths_gpu, deaths_host, deaths_peers, deaths_setup, noise
from gpudoctor.causes.entry import Cause

# Where one line has equally heavy signs of two causes, the earlier cause wins.
CAUSES: tuple[Cause, ...] = (
    *deaths_gpu.CAUSES,
    *deaths_setup.CAUSES,
    *deaths_host.CAUSES,
    *deaths_peers.CAUSES,
    *noise.CAUSES,
)

# A failure on the left shows itself as any of those on the right, which may well be logged first.
EXPLAINS: dict[str, frozenset[str]] = {
    code: frozenset(effects.split())
    for code, effects in {
        "gpu-hardware": "cuda-context-corrupt watchdog-stuck native-crash bad-device device-busy "
        "driver-mismatch network-error",
        "shm-exhausted": "dataloader-worker-died dataloader-timeout native-crash disk-full",
        "host-oom": "sigkill dataloader-worker-died native-crash",
        "fork-after-cuda": "dataloader-worker-died",
        "port-in-use": "rendezvous-failed",
    }.items()
}

# Faults of a node, a fabric or a scheduler: the rank that happens to report one is not to blame.
NOBODYS_FAULT = frozenset(
    {
        "shm-exhausted",
        "port-in-use",
        "network-error",
        "time-limit",
        "preempted",
        "driver-shutdown",
        "rendezvous-failed",
    }
)
