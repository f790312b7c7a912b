"""The kernel's view of a real process's threads."""

import sys

from gpudoctor.probes.proc.procfs import ProcFs
from gpudoctor.probes.proc.threads import read_threads
from tests.support.cli import wait_until
from tests.support.jobs import jobs  # noqa: F401


class LoadedNode(ProcFs):
    """Its threads have just woken, and queue for a CPU during the first few reads."""

    reads_awake = 3

    def read(self, *parts):
        if parts[-1] == "syscall" and self.reads_awake:
            self.reads_awake -= 1
            return b"running\n"
        return super().read(*parts)


def test_a_poller_that_is_caught_awake_is_still_seen_to_sleep(jobs):  # noqa: F811
    sleeper = jobs.start(sys.executable, jobs.script("time.sleep(3600)"))

    def main_call(proc):
        [(thread, _)] = read_threads(proc, sleeper.pid)
        return thread.syscall.name

    wait_until(lambda: main_call(ProcFs()).endswith("nanosleep"))
    assert main_call(LoadedNode()).endswith("nanosleep")
