"""After a success, see to what the job left running: an upload, a checkpoint's writer, a monitor.

Neither rest nor age proves that such a process is of no more use, so only `reap`'s proven orphans are ended.
The wait is for the others' sake: a scheduler or a container ends them as soon as we exit.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence

from gpudoctor.diagnose.waits.activity import activity_of, total_of
from gpudoctor.injob.signals import Signals
from gpudoctor.model.holders import Selection
from gpudoctor.model.process import Process
from gpudoctor.model.reaping import Target
from gpudoctor.model.stacks import CounterSample
from gpudoctor.model.supervision import Notice
from gpudoctor.model.wording import duration, listing
from gpudoctor.probes.deadline import NoAnswer, in_child
from gpudoctor.probes.proc.procfs import ProcFs
from gpudoctor.probes.proc.sockets import tcp_sockets, tcp_sockets_of
from gpudoctor.probes.proc.threads import read_counters

LONGEST_WAIT = 600.0  # A busy monitor must not keep an allocation for ever.
QUIET_SECONDS = 10.0  # An upload may wait this long for its server between two parts.
_SECONDS_BEFORE_TELLING = 1.0  # Python's own helpers exit a moment after their parent.
_SECONDS_BETWEEN_READINGS = 2.0
_SECONDS_BETWEEN_POLLS = 0.05
_SECONDS_TO_END = 3.0


def await_leftovers(find: Callable[[], list[Process]], signals: Signals) -> Iterator[Notice]:
    """Wait while the processes that `find` returns are at work."""
    start = worked_at = time.monotonic()
    read_at, before = start - _SECONDS_BETWEEN_READINGS + _SECONDS_BEFORE_TELLING, None
    while (left := find()) and not signals.stop:
        now = time.monotonic()
        if now - worked_at > QUIET_SECONDS or now - start > LONGEST_WAIT:
            return
        if now - read_at >= _SECONDS_BETWEEN_READINGS:
            if before is None:
                patience = f"waiting up to {duration(LONGEST_WAIT)} while that is at work"
                yield Notice(f"the job has finished, and left {_names(left)} running; {patience}")
            after = _read(left)
            if before is not None and _did_work(before, after):
                worked_at = now
            read_at, before = now, after
        signals.wait(_SECONDS_BETWEEN_POLLS)
    if left:
        yield Notice(f"ending {_names(left)}, as we were told to stop")


def end_orphans(find: Callable[[], list[Process]]) -> Iterator[Notice]:
    """End the proven orphans among the processes that `find` returns, and name all that stay."""
    if not find():
        return
    from gpudoctor.act.reap.on_node import carry_out, plan_reaping

    plan = plan_reaping(Selection(uid=os.getuid()))
    holders = {one.pid for one in plan.targets} | {one.pid for one in plan.spared}
    ours = {one.pid for one in find()}
    plan.targets = [one for one in plan.targets if one.pid in ours]
    if ended := [one for one in carry_out(plan, _SECONDS_TO_END).targets if not one.left]:
        yield Notice(f"ended {_names(ended)}, which the job had left as orphans on a GPU")
    if left := find():
        yield Notice(f"leaving {_names(left)} running")
    if holding := [str(one.pid) for one in left if one.pid in holders]:
        yield Notice(
            f"a GPU is still held by pid {listing(holding)}; to free it, run `gpudoctor reap {' '.join(holding)}`"
        )


def _names(processes: Sequence[Process | Target]) -> str:
    return listing([f"{one.name} (pid {one.pid})" for one in processes], 4)


def _read(processes: Sequence[Process]) -> dict[int, CounterSample]:
    """Return each process's totals by pid. The kernel does not count send() and recv() as I/O, so we add them."""

    def read() -> dict[int, CounterSample]:
        proc, sockets, totals = ProcFs(), tcp_sockets(), {}
        for pid in (process.pid for process in processes):
            traffic = sum((one.sent or 0) + (one.received or 0) for one in tcp_sockets_of(proc, pid, sockets))
            if counters := [*read_counters(proc, pid).values()]:
                totals[pid] = total_of([*counters, CounterSample(0.0, io_bytes=traffic)])
        return totals

    with contextlib.suppress(NoAnswer, OSError):
        return in_child(read, _SECONDS_BETWEEN_READINGS)
    return {}


def _did_work(before: dict[int, CounterSample], after: dict[int, CounterSample]) -> bool:
    for pid in before.keys() & after.keys():
        activity = activity_of([before[pid], after[pid]], whole_process=True)
        if activity and (activity.computes or activity.moves_data):
            return True
    return False
