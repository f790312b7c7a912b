"""What people and scripts write above a stack dump, such as `== rank 3 ==` or `$ py-spy dump -p 70`."""

import re

from msgspec.structs import replace

from gpudoctor.readers.text.prefixes import Speaker
from gpudoctor.readers.text.ranks import rank_numbers

_AND = r"(?:,? and |, ?| ?[-\u2013] ?|\.\.)"
_RANKS = re.compile(
    rf"(?i)(?<![a-z])(?<!node.)(local[ _-]?)?ranks?[ =:_#]{{0,2}}(\d+(?:{_AND}(?:rank ?)?\d+)*)"
)
_PID = re.compile(
    r"(?i)(?:\bpid[ =:]{1,2}| -p ?|pystack remote |attaching to process |[gp]stack |/proc/)(\d{1,7})\b"
)
# A job's own "rank 0 is saving" may stand above any rank's dump, so a title must look like one.
_LIKE_A_TITLE = re.compile(
    r"(?i)^[=#*$(-]|:\W*$|\b(?:pid|stacks?|dumps?|py-spy|pystack|gdb|trace|identical|same|looks?|shows?)\b"
    r"|^\W*(?:local.)?ranks?[^a-z]*$|RANK="
)
_LIKE_OUTPUT = re.compile(r"\b(?:loss|step|epoch|iter\w*)[ =:]+\d|NCCL|rror|exitcode")
_TITLE_WITH_A_NUMBER = re.compile(rb"(?im)^(?:[=#*$(-].{0,80}|Process |.{0,20}\brank\W?)\d+(?::|\W{0,80}$)")
_NEAREST = 3


def names_a_process(lines: bytes) -> bool:
    """Whether any of the lines may be a title that tells one dump from another just like it."""
    return _TITLE_WITH_A_NUMBER.search(lines) is not None


def titled(speaker: Speaker, lines: list[str]) -> tuple[Speaker, list[int]]:
    """`speaker` with what the `lines` above its dump add, and the ranks if several had that same stack."""
    if sum(bool(_PID.search(line) and _RANKS.search(line)) for line in lines) > 1:
        return speaker, []  # A table of all the ranks.
    ranks: list[int] = []
    for title in lines[-_NEAREST:]:
        if len(pids := _PID.findall(title)) == 1:
            speaker = replace(speaker, pid=int(pids[0]))
        if _LIKE_OUTPUT.search(title) or not _LIKE_A_TITLE.search(title):
            continue
        mentions = _RANKS.findall(title)
        numbers = [text for local, text in mentions if not local]
        if len(numbers) == 1 and speaker.rank is None:
            ranks = rank_numbers(numbers[0])
        elif len(mentions) == 1 and not numbers and mentions[0][1].isdecimal():
            speaker = replace(speaker, local_rank=int(mentions[0][1][:6]))
    return (replace(speaker, rank=ranks[0]), []) if len(ranks) == 1 else (speaker, ranks)
