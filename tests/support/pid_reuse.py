"""Try to trick `reap` into signalling the wrong process. Use it in a sandbox."""

import contextlib
import ctypes
import os
import random
import select
import signal
import time
from pathlib import Path
from typing import NamedTuple

from gpudoctor.act.reap.on_node import carry_out
from gpudoctor.act.reap.safe_kill import pinned
from gpudoctor.collect.node.holders import survey_holders
from gpudoctor.diagnose.holders.describe import judge_holders
from gpudoctor.diagnose.holders.reap_plan import choose_targets
from gpudoctor.model.gpus import Driver
from gpudoctor.model.holders import Selection
from gpudoctor.probes.proc.procfs import ProcFs
from tests.support.cli import wait_until

_libc = ctypes.CDLL(None)
_CHURNING_DECOYS = 8


class Tally(NamedTuple):
    wrong_signals: int
    orphans_left: int
    pids_reused: int


def take_pid(pid):
    """Start a live trainer's worker under a pid that has just been given up."""
    wait_until(lambda: not os.path.exists(f"/proc/{pid}"))
    while True:
        Path("/proc/sys/kernel/ns_last_pid").write_text(str(pid - 1))
        worker = _worker()
        if worker == pid:
            return
        _dismiss(worker)
        wait_until(lambda: not os.path.exists(f"/proc/{pid}"))


def reap_amid_reuse(rounds):
    """In each round one of two planned orphans dies at a random moment, and a decoy takes its pid."""
    chance = random.Random(0)
    orders_in, orders_out = os.pipe()
    reports_in, reports_out = os.pipe()
    if os.fork() == 0:
        _forever(lambda: _play_decoys(orders_in, reports_out))
    wrong = left = reused = 0
    for _ in range(rounds):
        victim, orphan = _orphan(), _orphan()
        victim_ticks = ProcFs().process(victim).start_ticks
        orphan_pidfd = os.pidfd_open(orphan)
        found = judge_holders(survey_holders(), Driver(state="absent"), Selection())
        plan = choose_targets(found, ())
        wrong += sum(target.pid not in (victim, orphan) for target in plan.targets)
        os.write(orders_out, b"%d %d %f" % (victim, victim_ticks, chance.uniform(0, 0.04)))
        carry_out(plan, grace=30)
        os.read(reports_in, 16)
        os.write(orders_out, b"done")
        wrong += int(os.read(reports_in, 16))
        reused += 1
        left += not select.select([orphan_pidfd], [], [], 0)[0]
        os.close(orphan_pidfd)
    return Tally(wrong, left, reused)


def _play_decoys(orders, reports):
    """As a live trainer, replace workers all the time, and count those that another process has signalled."""
    decoys = [_worker() for _ in range(_CHURNING_DECOYS)]
    victim, ticks, delay = os.read(orders, 64).split()
    stop, signalled = time.monotonic() + float(delay), 0
    while time.monotonic() < stop:
        signalled += _dismiss(decoys.pop(0))
        decoys.append(_worker())
    with pinned([(int(victim), int(ticks))]) as [handle], contextlib.suppress(ProcessLookupError):
        handle.send(signal.SIGUSR1)
    if int(victim) in decoys:  # The churn has already come round to its pid.
        decoys.remove(int(victim))
    else:
        take_pid(int(victim))
    os.write(reports, b"taken")
    os.read(orders, 16)
    os.write(reports, b"%d" % (signalled + sum(map(_dismiss, [*decoys, int(victim)]))))


def _worker():
    """A child with a worker's name and a GPU."""
    done, doing = os.pipe()
    if pid := os.fork():
        os.close(doing), os.read(done, 1), os.close(done)
        return pid
    _libc.prctl(15, b"pt_data_worker")
    os.open("/dev/nvidia0", os.O_RDWR)
    os.close(doing), os.close(done)
    return _forever(signal.pause)


def _orphan():
    pid_in, pid_out = os.pipe()
    if (rank := os.fork()) == 0:
        os.write(pid_out, b"%d" % _worker())
        os._exit(0)
    os.waitpid(rank, 0)
    pid = int(os.read(pid_in, 16))
    os.close(pid_in), os.close(pid_out)
    return pid


def _dismiss(pid):
    """End a child. True if another signal had got there first."""
    os.kill(pid, signal.SIGUSR1)
    return os.waitpid(pid, 0)[1] != signal.SIGUSR1


def _forever(step):
    try:
        while True:
            step()
    finally:
        os._exit(1)
