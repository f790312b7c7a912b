"""Read a rank's process-group objects, which count collectives even where the flight recorder is off.

A group's threads sleep on a condition variable inside the group, or inside a helper that points to it, and
the kernel tells the address that a thread sleeps on. So no heap is searched, and no thread's name matters.
"""

import contextlib
import platform
import time
from collections.abc import Iterable, Iterator

from msgspec import Struct

from gpudoctor.model.collectives import Call
from gpudoctor.probes.job.collectives.cxx import (
    STRING_SIZES,
    WORD,
    Block,
    integers,
    is_object_pointer,
    read_block,
)
from gpudoctor.probes.job.collectives.open_calls import gloo_calls, nccl_calls
from gpudoctor.probes.job.collectives.torch_build import GLOO, NCCL, GlooClass, TorchBuild
from gpudoctor.probes.proc.process_memory import Memory
from gpudoctor.probes.proc.procfs import ProcFs
from gpudoctor.readers.proc.syscalls import parse_syscall

_PAGE = 4096
_GROUP_SIZE = 4096  # No build's is larger.
_HELPER_SIZE = 160  # Between a helper's pointer to its group and its condition variable.
_OPTIONS_SIZE = 512
_LATEST_RANK_AT = 128
_MOST_RANKS = 1 << 20
# Before 2.4 NCCL's counter includes every send and receive, and up to 2.5 every batch of them.
_COUNTS_SENDS_APART = (2, 4)
_COUNTS_BATCHES_APART = (2, 6)
# A group that has never made a batch: no state, the device `cuda` with no index, and no communicator.
_NEVER_BATCHED = b"\0\0\0\0\1\xff"


class Group(Struct, kw_only=True):
    address: int
    backend: str
    name: str  # Empty where the build keeps none.
    description: str
    rank: int  # Within the group.
    size: int
    counter: int | None
    counter_address: int | None = None
    counts_transfers: bool = True
    transfers: int = 0  # How many sends and receives gloo has made.
    open_calls: list[Call] | None = None  # None for a backend whose list we cannot read.


def find_groups(proc: ProcFs, pid: int, memory: Memory, build: TorchBuild) -> set[int]:
    """The addresses of the groups that have a sleeping thread."""
    vtables = set(build.group_classes)
    found: set[int] = set()
    nearby: set[int] = set()
    for futex in set(_futexes(proc, pid)) if vtables else ():
        block = _memory_before(memory, futex - futex % WORD)
        words = block.words()
        if not vtables.isdisjoint(words):
            found |= {block.address + index * WORD for index, word in enumerate(words) if word in vtables}
        nearby.update(filter(is_object_pointer, words[-_HELPER_SIZE // WORD :]))
    return found | {address for address in nearby if read_block(memory, address, WORD).number(0) in vtables}


def read_groups(
    memory: Memory, build: TorchBuild, addresses: Iterable[int], boot: float | None
) -> list[Group]:
    """The groups that are still at these addresses. `boot` is when the process's monotonic clock began."""
    groups = (_group(read_block(memory, address, _GROUP_SIZE), build, boot) for address in sorted(addresses))
    return [group for group in groups if group]


def monotonic_start(proc: ProcFs, pid: int) -> float | None:
    """The wall-clock time at which a process's monotonic clock read 0. None in another time namespace."""
    if proc.link(pid, "ns", "time") != proc.link("self", "ns", "time"):
        return None
    return time.time() - time.monotonic()


def find_members(memory: Memory, group: Group, global_rank: int) -> list[int] | None:
    """A sub-group's global ranks, from the options that it points to."""
    block = read_block(memory, group.address, _GROUP_SIZE)
    for pointer in dict.fromkeys(filter(is_object_pointer, block.words())):
        options = read_block(memory, pointer, _OPTIONS_SIZE)
        words = options.words()
        for index in range(len(words) - 2):
            if words[index + 1] - words[index] != group.size * WORD:
                continue
            ranks = integers(options.vector(index * WORD, group.size * WORD) or b"")
            if len(set(ranks)) == group.size and ranks[group.rank] == global_rank and _are_ranks(ranks):
                return ranks
    return None


def _are_ranks(numbers: list[int]) -> bool:
    return min(numbers) >= 0 and max(numbers) < _MOST_RANKS


def _futexes(proc: ProcFs, pid: int) -> Iterator[int]:
    for tid in proc.numbers(pid, "task"):
        if raw := proc.read(pid, "task", tid, "syscall"):
            name, arguments = parse_syscall(raw, platform.machine())
            # A timed wait that a stop has interrupted goes on as restart_syscall.
            if name in ("futex", "restart_syscall"):
                yield arguments[0]


def _memory_before(memory: Memory, end: int) -> Block:
    """As much as a group can take, or the part of it that is mapped."""
    for size in (_GROUP_SIZE, end % _PAGE):
        with contextlib.suppress(OSError):
            return Block(memory, end - size, memory.read(end - size, size))
    return Block(memory, end, b"")


def _group(block: Block, build: TorchBuild, boot: float | None) -> Group | None:
    kind = build.group_classes.get(block.number(0))
    rank_at = _find_rank(block) if kind else None
    if kind is None or rank_at is None:
        return None
    name, description = _names(block, rank_at)
    group = Group(
        address=block.address,
        backend=kind.backend,
        name=name,
        description=description,
        rank=block.number(rank_at, 4),
        size=block.number(rank_at + 4, 4),
        counter=block.number(kind.counter_at) if kind.counter_at else None,
        counter_address=block.address + kind.counter_at if kind.counter_at else None,
    )
    if not (name and kind.counter_at):  # Without a name, it cannot be matched with its peers.
        return group
    if kind.backend == NCCL:
        group.counts_transfers = not _counts_transfers_apart(block, kind.counter_at, build)
        if build.work_class:
            group.open_calls = nccl_calls(block, kind.counter_at, build.work_class, boot)
    elif kind.backend == GLOO and build.gloo_class:
        _add_gloo_calls(group, block, block.number(kind.counter_at), build.gloo_class)
    return group


def _add_gloo_calls(group: Group, block: Block, counter: int, gloo: GlooClass) -> None:
    """gloo's counter includes transfers, but the tag that it gives each collective is equal on all ranks."""
    group.open_calls = gloo_calls(block, counter, gloo)
    if group.open_calls is not None:
        group.counter, group.counts_transfers = block.number(gloo.tag_at, 4), False
        group.counter_address = block.address + gloo.tag_at
        group.transfers = max(0, counter - group.counter)


def _find_rank(block: Block) -> int | None:
    """The offset of the rank, which the size follows. Only reference counts come before them."""
    for offset in range(2 * WORD, _LATEST_RANK_AT, WORD):
        if block.number(offset, 4) < block.number(offset + 4, 4) < _MOST_RANKS:
            if not is_object_pointer(block.number(offset)) or not block.memory.peek(block.number(offset), 1):
                return offset
    return None


def _names(block: Block, rank_at: int) -> tuple[str, str]:
    """The group's name and description, which follow its rank, size and debug level."""
    name_at = rank_at + 2 * WORD
    for string_size in STRING_SIZES:
        if (name := block.string(name_at, string_size)) is not None:
            return name, block.string(name_at + string_size, string_size) or ""
    return "", ""


def _counts_transfers_apart(block: Block, counter_at: int, build: TorchBuild) -> bool:
    if build.version is None or build.version < _COUNTS_SENDS_APART:
        return False
    if build.version >= _COUNTS_BATCHES_APART:
        return True
    return any(
        block.data.startswith(_NEVER_BATCHED, offset) and not block.number(offset + WORD, 2 * WORD)
        for offset in range(0, counter_at, WORD)
    )
