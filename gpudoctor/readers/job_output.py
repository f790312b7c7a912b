"""Two things that only the supervisor needs from a job's output: how far it got, and its ranks' statuses."""

import re

from gpudoctor.injob.children import exit_status

_COLOUR = re.compile(rb"\x1b\[[\d;]*m")
_COUNTER = re.compile(
    rb"(?<![a-z])(?:(epoch)|step|iter(?:ation)?|batch(?:_idx)?|update)['\"]?[ =:#\[(]{0,10}(\d{1,12})"
    rb"|\| *(\d{1,12})/\d+ \[\d"  # A tqdm bar.
)
# What comes before a total, a setting, or the place that it resumed from.
_NOT_A_COUNTER = re.compile(
    rb"(?:max|num|total|last|per|every|warmup|save|log|eval|micro)[ _-]?\Z"
    rb"|(?:resum|restor|load(?:ed|ing)|start|continu|from)[^\r\n]*\Z"
)
_REACH = 60
_RANK_STATUS = re.compile(rb"exitcode {0,4}: (-?\d{1,3})\b|exits with return code = (-?\d{1,3})\b")


def read_position(output: bytes) -> tuple[int, int] | None:
    """The highest epoch and step in it. Steps may count from the start of each epoch."""
    lowered = _COLOUR.sub(b"", output).lower()
    epoch, highest = 0, None
    for found in _COUNTER.finditer(lowered):
        if _NOT_A_COUNTER.search(lowered, max(0, found.start() - _REACH), found.start()):
            continue
        number = int(found[2] or found[3])
        epoch, step = (number, 0) if found[1] else (epoch, number)
        highest = max(highest or (0, 0), (epoch, step))
    return highest


def read_rank_statuses(output: bytes) -> frozenset[int]:
    """torchrun exits with 1 whatever its ranks did, but lists their statuses."""
    return frozenset(exit_status(int(found[1] or found[2])) for found in _RANK_STATUS.finditer(output))
