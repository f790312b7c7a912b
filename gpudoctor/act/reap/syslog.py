"""Leave a trace of each kill, for whoever wonders where their process went."""

import contextlib
import os
import syslog
from collections.abc import Sequence

from gpudoctor.probes.deadline import NoAnswer, in_child

_SECONDS = 1.0


def log(lines: Sequence[str]) -> None:
    """Write to syslog if there is one. A stalled log daemon blocks its writers, so this has a deadline."""
    who = f"gpudoctor[{os.getpid()}]"

    def write() -> None:
        syslog.openlog(who, facility=syslog.LOG_USER)
        for line in lines:
            syslog.syslog(syslog.LOG_NOTICE, ascii(line)[1:-1])

    if lines:
        with contextlib.suppress(NoAnswer):
            in_child(write, _SECONDS)
