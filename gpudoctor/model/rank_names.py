"""Tell a process's rank from other things of that name, such as the rank of a LoRA matrix."""

import re
from collections.abc import Container

_OF_A_PROCESS = re.compile(
    r"(?i:(?<![a-z])(?:local|global|world|node|process|get|my|parallel|group|dist|ddp|[dtpec]p)_rank|rank_zero)"
    r"|\brank(?:\(\)| %|(?=.*world_size))|'(?:[A-Z]*MPI?X?_)?RANK'"
)
_RANK = re.compile(r"(?i)(?<![a-z])rank(?![a-z])")
# The branch for one number: that of `rank == 0` or `rank in (-1, 0)`, or the other one of `rank != 0`.
_FOR_ONE_RANK = re.compile(
    r"(?i)^if (?!not \().*rank (?:==|in .-1,) (\d+)|^(?:else of|if not \().*rank (?:!=|> (?=0\b)) ?(\d+)"
)


def has_vague_rank(code: str) -> bool:
    """Whether `code` names a rank without saying whose, as `rank` and `config.adapter_rank` do."""
    return _RANK.search(_OF_A_PROCESS.sub("", code)) is not None


def singles_out(test: str, ranks: Container[int]) -> bool:
    """Whether `test`, a thread's `rank_test`, shows why `ranks` alone came to a line.

    A vague rank does only where the test asks for the very number that one of them has.
    """
    if not has_vague_rank(test):
        return True
    found = _FOR_ONE_RANK.search(test)
    return found is not None and int(found[1] or found[2]) in ranks
