"""The unfinished calls that a process group itself lists, which it does with the flight recorder off too."""

import time

from gpudoctor.model.collectives import Call
from gpudoctor.probes.job.collectives.cxx import (
    VECTOR_SIZE,
    WORD,
    Block,
    integers,
    is_object_pointer,
    read_block,
)
from gpudoctor.probes.job.collectives.torch_build import GlooClass, WorkClass
from gpudoctor.readers.collectives.recorder_entries import MOST_OPEN_CALLS
from gpudoctor.readers.collectives.watchdog import EQUAL_SIZED

_LONGEST_TIMEOUT_MS = 1 << 32
_LIST_NODE_HEADER = 2 * WORD
_UNSET = (1 << 64) - 1
_DEQUE_SIZE = 10 * WORD
_MOST_GLOO_THREADS = 256
# c10d::OpType, in order. A barrier on NCCL is an all_reduce.
_OPERATIONS = (
    "broadcast", "all_reduce", "all_reduce_coalesced", "reduce", "all_gather", "all_gather_into_tensor",
    "all_gather_coalesced", "gather", "scatter", "reduce_scatter", "all_to_all", "all_to_all", "send", "recv",
    "recv", "barrier", "reduce_scatter_tensor", "coalesced",
)  # fmt: skip


def gloo_calls(group: Block, counter: int, gloo: GlooClass) -> list[Call] | None:
    """The collectives that the group's threads work on. None if the group is not laid out as we expect.

    The tag shares a word with a flag. The threads' vector is before it, and a queue and their works follow.
    """
    word = gloo.tag_at - gloo.tag_at % WORD
    threads = group.vector(word - VECTOR_SIZE, _MOST_GLOO_THREADS * WORD)
    works = group.vector(word + WORD + _DEQUE_SIZE, _MOST_GLOO_THREADS * WORD)
    if not threads or not works or len(threads) != len(works):
        return None
    collectives = group.number(gloo.tag_at, 4)
    calls = []
    for address in filter(None, integers(works)):
        work = read_block(group.memory, address, gloo.number_at + WORD)
        number = work.number(gloo.number_at)
        # A work's number counts transfers too. Its place is certain if it is the newest, or there were none.
        if number == counter or 0 < number < counter == collectives:
            calls.append(Call(collectives - (counter - number), _operation(work, gloo.operation_at)))
    return sorted(calls, key=lambda call: call.seq)


def nccl_calls(group: Block, counter_at: int, work: WorkClass, boot: float | None) -> list[Call]:
    """The first few calls in the watchdog's list, and the last one."""
    head = _find_work_list(group, counter_at, work)
    if head is None:
        return []
    calls: list[Call] = []
    address, last = group.number(head), group.number(head + WORD)
    while address != group.address + head and len(calls) <= MOST_OPEN_CALLS:
        if len(calls) == MOST_OPEN_CALLS:
            address = last
        node = read_block(group.memory, address, _LIST_NODE_HEADER + work.number_at + 3 * WORD)
        if node.number(_LIST_NODE_HEADER) != work.vtable:
            break  # It ended while we read.
        calls.append(_call(node, work, boot))
        address = node.number(0)
    return calls


def _find_work_list(group: Block, counter_at: int, work: WorkClass) -> int | None:
    """The offset of the first std::list that holds a WorkNCCL. None if all are empty."""
    words = group.words()[: counter_at // WORD]
    for index in range(len(words) - 1):
        if not (is_object_pointer(words[index]) and is_object_pointer(words[index + 1])):
            continue
        node = read_block(group.memory, words[index], _LIST_NODE_HEADER + WORD)
        if node.words()[1:] == [group.address + index * WORD, work.vtable]:
            return index * WORD
    return None


def _call(node: Block, work: WorkClass, boot: float | None) -> Call:
    """A WorkNCCL has its timeout and start before its number, and flags and its input's size after it."""
    number_at = _LIST_NODE_HEADER + work.number_at
    call = Call(node.number(number_at), _operation(node, _LIST_NODE_HEADER + work.operation_at))
    elements = node.number(number_at + 2 * WORD)
    if call.op == "coalesced" and elements in (0, _UNSET):  # Which of the two depends on the release.
        call.op = "send"  # A batch of sends and receives, which has no one input.
    if call.op in EQUAL_SIZED and elements != _UNSET:
        call.shape = f"{elements} elements"
    started = node.number(number_at - WORD) / 1e9
    if boot is not None and 0 < started <= time.monotonic():
        call.created = boot + started
    # From 2.5, the timeout's temporary extension lies between it and the start.
    timeouts = (node.number(number_at - n * WORD) for n in (3, 2))
    call.timeout = next((ms / 1000 for ms in timeouts if 0 < ms < _LONGEST_TIMEOUT_MS), None)
    return call


def _operation(work: Block, offset: int) -> str | None:
    kind = work.number(offset, 1)
    return _OPERATIONS[kind] if kind < len(_OPERATIONS) else None
