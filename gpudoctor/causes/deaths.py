"""Why a job ended."""

from gpudoctor.causes import (
    deaths_gpu,
    deaths_host,
    deaths_limits,
    deaths_peers,
    deaths_program,
    deaths_scheduler,
    deaths_setup,
    noise,
)
from gpudoctor.causes.entry import Cause

# Where one line has equally heavy signs of two causes, the earlier cause wins.
CAUSES: tuple[Cause, ...] = (
    *deaths_gpu.CAUSES,
    *deaths_setup.CAUSES,
    *deaths_limits.CAUSES,
    *deaths_host.CAUSES,
    *deaths_scheduler.CAUSES,
    *deaths_program.CAUSES,
    *deaths_peers.CAUSES,
    *noise.CAUSES,
)
