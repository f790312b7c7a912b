"""Run the collector on many nodes, so that all start together and none can hold up the rest.

What is bounded is the number of connections being set up, since that is what loads a controller or a
bastion. A node that is ready frees its place, and waits until the others are ready too.
"""

import math
import resource
import select
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gpudoctor.causes.site import SITE_CAUSES
from gpudoctor.model.cluster import Request, Task
from gpudoctor.probes.remote.connection import SECONDS_FOR_STRAGGLERS, Connection, Limits, Packed, Silence
from gpudoctor.probes.remote.payload import Payload
from gpudoctor.probes.remote.routes import Route
from gpudoctor.probes.remote.wire import own_version, pack

_MOST_CALLS = 1024  # Each is a process of some megabytes.
_FDS_A_CALL = 3
_SPARE_FDS = 64
_SECONDS_TO_HANG_UP = 1.0
_SECONDS_TO_CLEAN_UP = 5.0  # A node has to remove what it was sent.
_TICK_MILLISECONDS = 20


class RouteChoice(NamedTuple):
    """Positions among the routes, and among the commands that may be gpudoctor."""

    route: int = 0
    command: int = 0


class RemoteAccess(NamedTuple):
    routes: Sequence[Route]  # Each is the fall-back of the one before.
    commands: Sequence[str]
    patience: float
    width: int
    payload: Payload | None = None  # Sent to each node, and run in place of the commands.


class HostResult(NamedTuple):
    host: str
    way: RouteChoice
    packed: Packed | None
    silences: dict[str, Silence]  # By the name of each route that failed.


class FanOut:
    def __init__(
        self,
        reach: RemoteAccess,
        ways: dict[str, RouteChoice],
        task: Callable[[str], Task] | Task,
        work: float,
    ) -> None:
        """Ask each host of `ways`, starting with the way given. A function gives each its own task."""
        self._reach, self._task = reach, task
        self._limits = Limits(reach.patience, reach.patience * math.ceil(len(ways) / reach.width), work)
        self._queue: deque[tuple[RouteChoice, list[str]]] = deque()
        self._calls: dict[Connection, RouteChoice] = {}
        self._lingering: dict[Connection, float] = {}
        self._silences: dict[str, dict[str, Silence]] = defaultdict(dict)
        self._fd_limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._most_calls = max(1, min(_MOST_CALLS, (self._fd_limits[1] - _SPARE_FDS) // _FDS_A_CALL))
        self._released = False
        self._seconds_to_hang_up = _SECONDS_TO_CLEAN_UP if reach.payload else _SECONDS_TO_HANG_UP
        self._enqueue(ways)

    def outcomes(self) -> Iterator[HostResult]:
        """Yield each node's as it comes."""
        _allow_fds(self._most_calls * _FDS_A_CALL + _SPARE_FDS)
        try:
            while self._queue or self._calls or self._lingering:
                ended = [*self._dial(), *self._listen()]
                again = {host: onward for host, way, end in ended if (onward := self._onward(host, way, end))}
                self._enqueue(again)
                self._release_when_ready()
                for host, way, end in ended:
                    if host not in again:
                        yield HostResult(
                            host, way, end if isinstance(end, Packed) else None, self._silences[host]
                        )
        finally:
            for call in (*self._calls, *self._lingering):
                call.close()
            resource.setrlimit(resource.RLIMIT_NOFILE, self._fd_limits)  # A supervised job inherits them.

    def _enqueue(self, ways: dict[str, RouteChoice]) -> None:
        together: dict[RouteChoice, list[str]] = defaultdict(list)
        for host, way in ways.items():
            together[way].append(host)
        for way, hosts in together.items():
            route = self._reach.routes[way.route]
            if not route.takes_many:
                self._queue += ((way, [host]) for host in hosts)
                continue
            for group in route.groups(hosts):
                if len(group) > 1 and not callable(self._task):
                    self._queue.append((way, group))
                else:
                    self._enqueue(dict.fromkeys(group, way._replace(route=way.route + 1)))

    def _dial(self) -> Iterator[tuple[str, RouteChoice, Silence]]:
        room = min(
            self._reach.width - sum(call.dialling for call in self._calls),
            self._most_calls - len(self._calls) - len(self._lingering),
        )
        for _ in range(min(room, len(self._queue))):
            way, hosts = self._queue.popleft()
            route = self._reach.routes[way.route]
            task = self._task(hosts[0]) if callable(self._task) else self._task
            host, hold = hosts[0] if len(hosts) == 1 else None, self._limits.hold + self._limits.patience
            word, line = _in_public_and_private(Request(task, host, hold, SITE_CAUSES))
            payload = self._reach.payload
            program = payload.receiver if payload else self._reach.commands[way.command]
            argv = route.argv(hosts, f"{program} collect {own_version()} {word}")
            bundle = payload.data if payload else b""
            try:
                call = Connection(argv, route.environment, hosts, self._limits, line, bundle)
                self._calls[call] = way
            except OSError as error:
                silence = Silence("no-client", f"it cannot be run here ({error.strerror})")
                yield from ((host, way, silence) for host in hosts)

    def _listen(self) -> Iterator[tuple[str, RouteChoice, Packed | Silence]]:
        poller = select.poll()
        for fd in (fd for call in self._calls for fd in call.open_fds):
            poller.register(fd, select.POLLIN)
        for fd in filter(None, (call.sending_fd for call in self._calls)):
            poller.register(fd, select.POLLOUT)
        poller.poll(_TICK_MILLISECONDS)
        for call, way in list(self._calls.items()):
            yield from ((host, way, end) for host, end in call.outcomes())
            if call.settled:
                # A step that is killed at once would show as cancelled in the job's accounts.
                del self._calls[call]
                self._lingering[call] = time.monotonic() + self._seconds_to_hang_up
        for call, until in list(self._lingering.items()):
            if call.exited or time.monotonic() > until:
                del self._lingering[call]
                call.close()

    def _onward(self, host: str, way: RouteChoice, end: Packed | Silence) -> RouteChoice | None:
        """The next thing to try. No other route can mend what is wrong on the node itself."""
        if isinstance(end, Packed):
            return None
        self._silences[host][self._reach.routes[way.route].name] = end
        if end.trouble in ("missing", "version") and way.command + 1 < len(self._reach.commands):
            return way._replace(command=way.command + 1)
        if end.trouble in ("missing", "unreachable", "no-client") and way.route + 1 < len(self._reach.routes):
            return RouteChoice(way.route + 1)
        return None

    def _release_when_ready(self) -> None:
        ready_at = max((call.last_ready_at or 0.0 for call in self._calls), default=0.0)
        if ready_at and not self._released:
            stragglers = any(call.dialling for call in self._calls)
            waited = not stragglers or time.monotonic() - ready_at > SECONDS_FOR_STRAGGLERS
            self._released = waited and (not self._queue or len(self._calls) >= self._most_calls)
        for call in self._calls:
            if self._released or call.held_too_long:
                call.release()


def _in_public_and_private(request: Request) -> tuple[str, bytes]:
    """The word for the collector's command line, and the line for its input."""
    if request.is_private:
        return pack(Request(None, request.host, request.hold)), f"{pack(request)}\n".encode()
    return pack(request), b"\n"


def _allow_fds(wanted: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, wanted)), hard))
