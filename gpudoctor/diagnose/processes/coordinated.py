"""Jobs that no launcher numbered, whose processes are connected to one coordinator, as JAX's are."""

import re
from collections import defaultdict
from collections.abc import Container, Iterator

from gpudoctor.diagnose.processes.launches import add_launchers
from gpudoctor.diagnose.processes.roles import can_be_rank
from gpudoctor.diagnose.processes.tree import ProcessTree
from gpudoctor.model.job import Job, Placement
from gpudoctor.model.process import Coordinator, Process

_NUMBER = re.compile(r"(?:--?[\w-]+=)?([0-9]{1,7})")  # `3` or `--process_id=3`.


def coordinated_jobs(tree: ProcessTree, taken: Container[int]) -> list[Job]:
    """Every such job among the processes that are not `taken`."""
    groups: dict[Coordinator, list[Process]] = defaultdict(list)
    for process in tree.table.values():
        coordinator = process.coordinator
        if coordinator and coordinator.clients > 1 and process.pid not in taken and can_be_rank(process):
            groups[coordinator].append(process)
    return [_job(coordinator, ranks, tree) for coordinator, ranks in groups.items()]


def _job(coordinator: Coordinator, ranks: list[Process], tree: ProcessTree) -> Job:
    """The process that runs the coordinator is number 0. Where nothing tells the others', all go by their pids."""
    by_birth = sorted(ranks, key=lambda one: (one.start_ticks, one.pid))
    stated = _numbers_in_commands(coordinator, ranks)
    numbers = stated or _numbers_by_birth(coordinator, by_birth)
    job = Job(
        places={one.pid: Placement("rank", numbers.get(one.pid)) for one in by_birth},
        # Without numbers, the ranks that we see would pass for ranks that we do not.
        world_size=max(coordinator.clients, 1 + max(numbers.values())) if numbers else None,
        numbered_by_launcher=bool(stated),
    )
    add_launchers(job, tree)
    return job


def _numbers_in_commands(coordinator: Coordinator, ranks: list[Process]) -> dict[int, int]:
    """By pid, from the argument that differs in every process and is 0 for the coordinator's."""
    pids = [rank.pid for rank in ranks]
    for column in _numeric_arguments(ranks):
        numbers = dict(zip(pids, column, strict=True))
        # One that has exited leaves a hole, so the largest may equal the count of the clients.
        if numbers.get(coordinator.pid) == 0 and max(column) <= coordinator.clients:
            if len(set(column)) == len(column):
                return numbers
    return {}


def _numeric_arguments(ranks: list[Process]) -> Iterator[list[int]]:
    """The values at each place in the commands where all of them have a number."""
    for words in zip(*(rank.command for rank in ranks), strict=False):
        numbers = [int(found[1]) for word in words if (found := _NUMBER.fullmatch(word))]
        if len(numbers) == len(words):
            yield numbers


def _numbers_by_birth(coordinator: Coordinator, by_birth: list[Process]) -> dict[int, int]:
    """A loop starts them in order. If number 0 was not the first, it was no such loop."""
    others = [one.pid for one in by_birth if one.pid != coordinator.pid]
    if by_birth[0].pid == coordinator.pid or coordinator.clients == 2:
        return {pid: number for number, pid in enumerate([coordinator.pid, *others])}
    return {}
