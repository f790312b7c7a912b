"""A job's processes, from their start until they end or have stood still for too long."""

import contextlib
import errno
import math
import time
from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

from gpudoctor.act.supervise.launch import launch
from gpudoctor.act.supervise.leftovers import await_leftovers
from gpudoctor.act.supervise.memory_record import MemoryRecord
from gpudoctor.act.supervise.relay import Relay
from gpudoctor.act.supervise.this_node import ThisNode
from gpudoctor.act.supervise.watcher import AttemptAccess, Observation, Watcher
from gpudoctor.diagnose.supervision.limits import StallLimits, pause_between_looks
from gpudoctor.injob.children import Children
from gpudoctor.injob.signals import Signals
from gpudoctor.model.evidence import Evidence
from gpudoctor.model.findings import Gap
from gpudoctor.model.memory_report import MemoryNews
from gpudoctor.model.output import OutputSample
from gpudoctor.model.stall import Stall
from gpudoctor.model.supervision import Notice, Plan
from gpudoctor.probes.deadline import abandon
from gpudoctor.readers.logs.live_output import TAIL_BYTES, sample_of

_SECONDS_BETWEEN_POLLS = 0.25
_PAUSE_AFTER_CTRL_C = 3.0
_SECONDS_TO_DRAIN = 2.0
_SECONDS_BEFORE_STALE = 10.0


class CannotStart(Exception):
    def __init__(self, program: str, error: OSError) -> None:
        super().__init__(f"cannot run {program} ({error.strerror}); check its name, its permissions and PATH")
        self.status = 127 if error.errno == errno.ENOENT else 126  # As a shell has it.


class Supervisor(NamedTuple):
    """What all attempts share."""

    plan: Plan
    signals: Signals
    children: Children
    nodes: ThisNode


class RunningJob:
    def __init__(self, supervisor: Supervisor, environment: Mapping[str, str], scratch: str | None) -> None:
        self._plan, self._signals, self._children, self._nodes = supervisor
        self.limits = StallLimits(self._plan)
        self.memory = MemoryRecord()
        self._watcher: Watcher | None = None
        self._was_let_go = False
        self._relay = Relay(self._signals.shares_group, scratch)
        self._children.spared.add(self._relay.pid)
        try:
            self._process = launch(self._plan.command, environment, self._relay, self._signals.enter_job)
        except OSError as error:
            raise CannotStart(self._plan.command[0], error) from error
        finally:
            self._relay.handed_over()
        self._children.started(self._process.pid)

    @property
    def alive(self) -> bool:
        return self._children.job is not None

    @property
    def returncode(self) -> int | None:
        return self._children.returncode

    def output(self) -> bytes:
        return self._relay.transcript.read()

    def last_output(self) -> bytes:
        return self._relay.transcript.last(TAIL_BYTES)

    def lost_output(self) -> list[Gap]:
        return self._relay.gaps()

    def watch(self) -> Iterator[Observation | MemoryNews]:
        """Yield each look, until the job ends, our patience does, or it is time to stop."""
        try:
            while self.alive and not self.limits.exhausted and time.monotonic() < self._signals.stop_by:
                self._start_watcher()
                self._signals.wait(_SECONDS_BETWEEN_POLLS, self._children.job)
                self._children.collect()
                yield from self._news()
                if self._signals.stop_was_typed and self.limits.stall.state == "prompt":
                    self._signals.stop_by = math.inf  # To a debugger, Ctrl-C only clears the line.
        finally:
            self._stop_watcher()

    def memory_at_death(self) -> Evidence | None:
        return self.memory.at_death(self._process.pid)

    def let_go(self) -> Iterator[Notice]:
        """After a success: wait for the job's last work, and leave running all but its orphans."""
        yield from await_leftovers(self._nodes.leftovers, self._signals)
        if not self._signals.stop:
            yield from self._nodes.end_orphans()
            self._was_let_go = True

    def clear_up(self) -> str | None:
        """End all of it unless it was let go, and let its last output through. Returns why we cannot restart."""
        obstacle = None if self._was_let_go else self._nodes.clear_up()
        self._process.returncode = self.returncode  # Or `subprocess` would try to collect it again.
        self._relay.close()
        # A relay whose reader is slow finishes without us.
        give_up = time.monotonic() + _SECONDS_TO_DRAIN
        while self._relay.pid in self._children.spared and time.monotonic() < give_up:
            self._children.collect()
            self._signals.wait(0.01)
        return obstacle

    def _start_watcher(self) -> None:
        """Start the watcher, or restart it with a new pause: after Ctrl-C we must soon know of a prompt."""
        pause = _PAUSE_AFTER_CTRL_C if self._signals.stop_was_typed else pause_between_looks(self._plan)
        if self._watcher and self._watcher.pid in self._children.spared and self._watcher.pause == pause:
            return
        self._stop_watcher()
        with contextlib.suppress(OSError):  # The node is out of memory or of processes, for now.
            access = AttemptAccess(
                partial(self._nodes.look, self._process.pid),
                self._sample_output,
                partial(self._nodes.look_here, self._process.pid),
                self.memory,
            )
            self._watcher = Watcher(access, self._plan, pause)
            self._children.spared.add(self._watcher.pid)

    def _stop_watcher(self) -> None:
        if self._watcher and self._watcher.pid in self._children.spared:
            self._children.spared.remove(self._watcher.pid)
            abandon(self._watcher.pid)
        self._watcher = None

    def _news(self) -> Iterator[Observation | MemoryNews]:
        if self._watcher is None:
            return
        for observation in self._watcher.news():
            if isinstance(observation, MemoryNews):
                self.memory.note(observation)
                yield observation
                continue
            if time.monotonic() - observation.at > _SECONDS_BEFORE_STALE:
                # We were suspended, and perhaps a part of the job with us, for which the rest waited.
                self._stop_watcher()
                self.limits.stall = Stall()
                return
            self.limits.note(observation.stall, observation.report)
            yield observation

    def _sample_output(self) -> OutputSample:
        return sample_of(self._relay.transcript.last(TAIL_BYTES), time.time())
