"""Read a long log fast: all of its two ends, and in between only what lies around a rare word."""

import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from functools import cache

from ahocorasick_rs import BytesAhoCorasick, Implementation, MatchKind

from gpudoctor.readers.prefixes import Line
from gpudoctor.readers.repair import read_lines
from gpudoctor.readers.signs import match_sign

# Up to 64 literals are searched with SIMD, at five times the speed of a longer list.
RARE_WORDS = (
    "rror", "RROR", "xception", "raceback", "imeout", "imed out", "WARN ", "Xid (", "ailed", "FAILED",
    "illed", "ignal", "CANCEL", "atal", "atchdog", "Thread ", "thread #", 'File "', "of memory",
    "Of Memory", "exit", "Exit", "(Pdb", "aiting", "bort", "core dump", "oom-k", "oom_k", "OOM", "annot",
    "ould not", "nable to", "ttempt", "ssertion", "No space", "reempt", "erminate", "egmentation",
    "CUDA init", "OMP_NUM", "acquire", "Root Cause", "ismatch", "ast enqueued", "CPU", "to cpu",
    "fallen off", "esuming", "by peer", "hutting down",
    "DUE TO", "SIGTERM", "PREEMPT",
)  # fmt: skip
_STRUCTURE = re.compile(
    r'Traceback|File "|[Tt]hread (?:0x|\d|#)|(?:Error|Exception|Interrupt)(?::|$)|Xid \(|ast enqueued|FAILED$'
    r"|Root Cause|exit ?code|exit(?:s|ed) |closing signal|tasks? [\d,-]+: |[Kk]illed|core dump|ttempt|OMP_NUM"
    r"|esuming"
)
_TAIL_BLOCKS = 2
_BEFORE, _AFTER = 512, 2048  # Bytes read around a line that matters.
_SAMPLE = 1024  # Bytes read now and then, to see whether the job was getting on.
_BLOCKS_PER_SAMPLE = 64
_MOST_REPEATS = 20_000  # Of one line, numbers aside: enough for every rank of a large job to print it.
_MOST_SHAPES = 20_000


def skim(blocks: Iterable[bytes], file: str) -> Iterator[Line]:
    """`blocks` are UTF-8, and end at line ends."""
    skimmer = _Skimmer()
    waiting: deque[bytes] = deque()
    number = 1
    for block in blocks:
        waiting.append(block)
        if len(waiting) <= _TAIL_BLOCKS:
            continue
        block = waiting.popleft()  # noqa: PLW2901
        done = 0
        for start, stop in skimmer.stretches(block) if number > 1 else [(0, len(block))]:
            number += _line_ends(block[done:start])
            yield from read_lines(block[start:stop].decode(errors="replace"), file, number)
            done = start
        number += _line_ends(block[done:])
    if waiting:
        yield from read_lines(b"".join(waiting).decode(errors="replace"), file, number)


class _Skimmer:
    def __init__(self) -> None:
        self._matters: dict[bytes, bool] = {}
        self._repeats: Counter[bytes] = Counter()
        self._unsampled = 0
        self._owed = 0  # How far the last stretch reached into this block.

    def stretches(self, block: bytes) -> list[tuple[int, int]]:
        wanted = [(0, self._owed)] if self._owed else []
        stop = 0
        for _, hit, _ in _automaton().find_matches_as_indexes(block):
            if hit >= stop:
                start, stop = _line_start(block, hit), _line_stop(block, hit)
                if self._is_wanted(block[start:stop]):
                    wanted.append((max(0, start - _BEFORE), stop + _AFTER))
        self._owed = max(0, wanted[-1][1] - len(block)) if wanted else 0
        self._unsampled += 1
        if wanted or self._unsampled >= _BLOCKS_PER_SAMPLE:
            # After a find, the next block is sampled too.
            self._unsampled = _BLOCKS_PER_SAMPLE if wanted else 0
            wanted.append((max(0, len(block) - _SAMPLE), len(block)))
        merged: list[tuple[int, int]] = []
        for start, stop in sorted(wanted):
            if merged and start <= merged[-1][1]:
                merged[-1] = merged[-1][0], max(merged[-1][1], _line_stop(block, stop))
            else:
                merged.append((_line_start(block, start), _line_stop(block, stop)))
        return merged

    def _is_wanted(self, line: bytes) -> bool:
        shape = line[-1000:].translate(None, b"0123456789")
        if shape not in self._matters:
            if len(self._matters) >= _MOST_SHAPES:
                self._matters.clear()
                self._repeats.clear()
            text = line.decode(errors="replace").rstrip()
            match = match_sign(text)
            self._matters[shape] = match.sign.weight != "noise" if match else bool(_STRUCTURE.search(text))
        self._repeats[shape] += 1
        return self._matters[shape] and self._repeats[shape] <= _MOST_REPEATS


@cache
def _automaton() -> BytesAhoCorasick:
    words = [word.encode() for word in RARE_WORDS]
    return BytesAhoCorasick(words, MatchKind.LeftmostFirst, Implementation.DFA)


def _line_start(block: bytes, position: int) -> int:
    start = block.rfind(b"\n", 0, position) + 1
    return block.rfind(b"\r", start, position) + 1 or start  # A progress bar never ends its line.


def _line_stop(block: bytes, position: int) -> int:
    stop = block.find(b"\n", position) + 1 or len(block)
    return block.find(b"\r", position, max(position, stop - 2)) + 1 or stop


def _line_ends(data: bytes) -> int:
    return len(data) - len(data.replace(b"\n", b""))  # replace() uses memchr, and count() does not.
