"""Walk up and down a process table."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from gpudoctor.model.process import Process


class ProcessTree:
    def __init__(self, table: Mapping[int, Process]) -> None:
        self.table = table
        self._children: dict[int, list[Process]] = defaultdict(list)
        for process in table.values():
            self._children[process.parent].append(process)

    def ancestors(self, process: Process) -> Iterator[Process]:
        """Nearest first. A table read while pids are reused can hold a loop."""
        seen = {process.pid}
        while (parent := self.table.get(process.parent)) and parent.pid not in seen:
            seen.add(parent.pid)
            yield (process := parent)

    def children(self, process: Process) -> list[Process]:
        return self._children.get(process.pid, [])

    def descendants(self, process: Process) -> list[Process]:
        """Parents before their children."""
        found = [process]
        for member in found:
            found += (child for child in self.children(member) if child is not process)
        return found[1:]
