"""Search the processes whose memory rises for the containers that hold it."""

import contextlib
import re
import time
from collections.abc import Collection, Sequence
from itertools import product
from typing import NamedTuple

from gpudoctor.frameworks.registry.stacks import bare_name, is_users
from gpudoctor.model.memory import Container
from gpudoctor.model.stacks import Frame
from gpudoctor.probes.deadline import NoAnswer, in_child
from gpudoctor.probes.job.collector import find_runtime
from gpudoctor.probes.job.memory.census import Census, Found
from gpudoctor.probes.job.memory.gauges import Suspects
from gpudoctor.probes.job.memory.objects import Objects
from gpudoctor.probes.job.pyspy import NoStacks, dump_variables
from gpudoctor.probes.proc.as_owner import become_owner, line_that_adds, line_that_bounds
from gpudoctor.probes.proc.process_memory import Memory
from gpudoctor.probes.proc.procfs import ProcFs
from gpudoctor.probes.window import Window
from gpudoctor.readers.stacks.pyspy_json import Variable

# As shares of the window. Early on a rise is mostly noise, and later too little time is left to count. The ranks
# of a job run one program, so a few speak for all.
_EARLIEST_SEARCHES = (0.1, 0.25, 0.4, 0.5)
_SPARE_SEARCHES, _LAST_SEARCH = 0.55, 0.7
_SHARE_FOR_OWN_CODE = 0.15
_CPU_SHARE_FOR_LIBRARIES, _MOST_CPU_SECONDS = 0.1, 5.0
_COUNTS = 8  # In a window.
_SECONDS_A_TURN, _MOST_TURNS = 0.1, 400
_SECONDS_FOR_SOURCES = 3.0
_MOST_LINES = 3
_LOADS = re.compile(r"__(post_)?init__|setup|prepare_data|from_pretrained|_?(pre)?load(_\w+)?|read_\w+")
_FETCHES_A_BATCH = ("__iter__", "__next__", "__getitem__", "__getitems__", "_worker_loop")


class UnknownPython(Exception):
    def __str__(self) -> str:
        return "we cannot read the objects of this build of Python"


class Heaps(NamedTuple):
    containers: list[Container]
    searched: list[int]
    failures: dict[int, Exception]  # With NoStacks, all was searched but the local variables.
    loading: dict[int, str]  # As in `Share.loading`.


class _Search:
    def __init__(self, proc: ProcFs, window: Window, stack: contextlib.ExitStack) -> None:
        self._proc, self._window, self._stack = proc, window, stack
        self.censuses: dict[int, Census] = {}
        self.failures: dict[int, Exception] = {}
        self._loading: dict[int, Variable] = {}
        self._cpu_left = min(_MOST_CPU_SECONDS, _CPU_SHARE_FOR_LIBRARIES * window.seconds)

    def take_turn(self, suspects: Sequence[int]) -> None:
        """Begin with another suspect if it is time to, or else search the likeliest further."""
        tried, share = (
            self.censuses.keys() | self.failures.keys(),
            self._window.elapsed / self._window.seconds,
        )
        untried = [pid for pid in suspects if pid not in tried]
        if share > _LAST_SEARCH or not suspects:
            return
        if untried and len(tried) < len(_EARLIEST_SEARCHES) and share >= _EARLIEST_SEARCHES[len(tried)]:
            try:
                self._begin(untried[0])
            except (OSError, UnknownPython) as error:
                self.failures[untried[0]] = error
        elif self._cpu_left > 0 and (pid := next((pid for pid in suspects if pid in self.censuses), None)):
            began = time.process_time()
            self.censuses[pid].search_on(2 * _SECONDS_A_TURN)
            self._cpu_left -= time.process_time() - began

    def count(self) -> None:
        for census in self.censuses.values():
            census.count()

    def still_loading(self) -> dict[int, str]:
        found = {}
        for pid, argument in self._loading.items():
            with contextlib.suppress(NoStacks):
                if argument == _loading_call(dump_variables(pid)):
                    found[pid] = argument.frame.function
        return found

    def _begin(self, pid: int) -> None:
        memory = self._stack.enter_context(Memory(self._proc, pid))
        runtime = find_runtime(memory)
        census = Census(Objects(memory, runtime), pid) if runtime else None
        if census is None or not census.readable:
            raise UnknownPython
        try:
            variables = dump_variables(pid)
        except NoStacks as error:
            variables, self.failures[pid] = [], error
        census.search_own(variables, _SHARE_FOR_OWN_CODE * self._window.seconds)
        self.censuses[pid] = census
        if argument := _loading_call(variables):
            self._loading[pid] = argument


def _loading_call(variables: Sequence[Variable]) -> Variable | None:
    """The first variable of a function that loads or builds something. Its address tells one call from the next."""
    for one in variables:
        function = bare_name(one.frame)
        if not one.in_main_thread or function in _FETCHES_A_BATCH:
            return None
        if _LOADS.fullmatch(function):
            return one
    return None


def search_heaps(
    proc: ProcFs, pythons: Sequence[int], ranks: Collection[int], window: Window, suspects: Suspects
) -> Heaps:
    """Search each suspect once, and count its containers until the window closes. It can block: use a child."""
    with contextlib.ExitStack() as stack:
        search, count_due = _Search(proc, window, stack), 0.0
        for _ in window.ticks(max(_SECONDS_A_TURN, window.seconds / _MOST_TURNS)):
            likeliest = [pid for pid in suspects.likeliest() if pid in pythons]
            # A rank that leaks may not show it yet, while its items fit in what malloc had kept.
            if window.elapsed >= _SPARE_SEARCHES * window.seconds:
                likeliest += [pid for pid in pythons if pid in ranks and pid not in likeliest]
            search.take_turn(likeliest)
            if window.elapsed >= count_due and window.left:
                count_due = window.elapsed + window.seconds / _COUNTS
                search.count()
            for census in search.censuses.values():
                census.count_growing()
        search.count()
        found = {pid: census.growing() for pid, census in search.censuses.items()}
    containers = [container for pid, own in found.items() for container in _with_lines(proc, pid, own)]
    return Heaps(containers, list(search.censuses), search.failures, search.still_loading())


def _with_lines(proc: ProcFs, pid: int, found: Sequence[Found]) -> list[Container]:
    """The containers, and for the first few the lines that add to each and bound it, where the source can be read."""

    def read() -> list[Container]:
        become_owner(proc, pid)
        for container, files in found[:_MOST_LINES]:
            # A queue's items are in `queue.queue`, but the line that adds to it names only the queue.
            names = re.findall(r"\w+", container.name)[:-3:-1]
            function = container.owner.rpartition(".")[2] if container.scope == "local" else None
            # A line of the user's says more than the library's method that it calls.
            tries = sorted(product(names, files), key=lambda pair: not is_users(Frame("", pair[1])))
            for name, file in tries:
                if line := line_that_adds(file, name, function):
                    container.file, container.line, container.source = line
                    # A library's queue has a line that takes items out, whether or not anybody calls it.
                    if is_users(Frame("", file)):
                        others = [one for one in files if one != file and is_users(Frame("", one))]
                        container.bound = line_that_bounds(line[:2], name, container.length, others)
                    break
        return [one.container for one in found]

    with contextlib.suppress(NoAnswer, OSError, KeyError):
        return in_child(read, _SECONDS_FOR_SOURCES) if found else []
    return [one.container for one in found]
