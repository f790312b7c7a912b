"""Peel off what launchers, loggers and log viewers put before a line, and learn from it who is speaking."""

import re
from datetime import datetime
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from gpudoctor.model.findings import Citation
from gpudoctor.readers.text.secrets import mask_text

_QUOTE_LENGTH = 240


class Speaker(Struct, frozen=True, gc=False, cache_hash=True):
    """All that a line tells about the process that wrote it. Only `rank` is a global rank."""

    file: str = ""
    section: str = ""  # The name of the file that was pasted into `file` here.
    rank: int | None = None
    local_rank: int | None = None
    task: int | None = None  # srun's or mpirun's number: a rank, or a node under `srun torchrun`.
    pid: int | None = None
    host: str | None = None


class LogLine(Struct, gc=False):
    number: int
    whole: str
    text: str  # Without the prefixes, but with its own indentation.
    speaker: Speaker
    level: str = ""  # The logger's, as one letter: D, I, W, E, C or F.

    def cite(self, start: int = 0) -> Citation:
        return Citation(self.speaker.file, self.number, quote(self.text[start:]))


_CLOCK = r"\d\d:\d\d:\d\d(?:[.,:]\d{1,9})?"
_DATE = r"\d{4}[-/]\d\d[-/]\d\d|\d\d/\d\d/\d{2,4}"
_STAMP = rf"(?:(?:{_DATE})[T _])?{_CLOCK}(?:Z| ?[+-]\d\d:?\d\d| UTC)?"
_MONTHS = "Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec".split()  # noqa: SIM905
_MONTH = "|".join(_MONTHS)
_LEVEL = "DEBUG|INFO|WARNING|WARN|ERROR|CRITICAL|FATAL"
_SOURCE = r"[\w./<>-]{1,200}:\d{1,6}"
_NUMBER = r"\d{1,7}"

# A group's name, up to any digit, is the field that it fills.
_SHAPES = (
    rf"\[rank(?P<rank>{_NUMBER})\]:",
    rf"\[(?i:(?:global[ _])?rank)[ :=_]{{0,2}}(?P<rank1>{_NUMBER})(?:/\d+)?\]:?",
    rf"(?i:rank) ?(?P<rank2>{_NUMBER})(?::(?= )| \|)",
    rf"\[(?:[\w.@-]{{1,80}},(?:mpirank:)?)?(?P<task>{_NUMBER})(?:,[\w-]+)?\] ?<std(?:out|err)>:",
    rf" {{0,3}}(?P<task1>{_NUMBER}):(?= |$)(?! <?\w+(?:::| as )| main$)",  # srun, not a Rust backtrace
    r"\[(?P<host>[A-Za-z][\w.-]{0,60}):(?P<local_rank>\d{1,2})\]:",
    r"\[[a-z_]{1,30}(?P<local_rank1>\d{1,2})\]:",
    r"\[(?P<host1>[A-Za-z][\w.-]{0,60}):(?P<pid>\d{3,7})(?: *:\d+(?::\d+)?)?\]",  # Open MPI, UCX
    rf"(?P<host2>[\w.-]{{1,80}}):(?P<pid1>{_NUMBER}):\d+ \[\d+\]",  # NCCL; the bracket is a device.
    # Ray and vLLM
    rf"\((?:\w{{0,30}}Worker\w{{0,9}}?(?: rank=|(?<!\d)_TP)(?P<rank3>{_NUMBER})(?:_EP\d+)? "
    rf"|[\w.:<> -]{{0,80}}?)"
    rf"pid=(?P<pid2>{_NUMBER})(?:, ip=(?P<host3>[\d.]+))?\)",
    r"[\w./-]{0,200}?(?:(?<![a-z_-])rank[_-]?(?P<rank5>\d{1,6}))?\.(?:log|out|err)[:-](?:\d+[:-])?",  # grep
    r" {1,8}(?=\[(?:rank|default)\d)",
    r"\((?:raylet|autoscaler)[^)]{0,60}\)",
    rf"\[{_STAMP}(?: TP(?P<rank4>{_NUMBER})(?: EP\d+)?|(?: [A-Z]{{2,4}}\d+)+"
    rf"|: (?P<level>{_LEVEL})/[\w-]+)?\]:?",
    rf"{_STAMP}(?: std(?:out|err) [FP]|:(?= )| +[|-](?= )|\t)?",
    rf"(?:{_MONTH}) [ \d]\d {_CLOCK}(?: (?P<host4>[\w.-]+) [\w.@/-]+(?:\[\d+\])?:)?",  # syslog
    rf"\[\w{{3}} (?:{_MONTH}) [ \d]\d {_CLOCK} \d{{4}}\]|(?:<\d>)?\[ *\d+\.\d{{6}}\]|kernel:",
    rf"\[?(?P<level1>[DIWEF])(?:\d{{3,4}} {_CLOCK}(?: +\d+)?)? {_SOURCE}\]",  # glog and c10
    rf"(?P<level2>{_LEVEL}) \d\d-\d\d {_CLOCK} \[?{_SOURCE}\]",  # vLLM
    rf"\[(?P<level3>{_LEVEL})(?:\|{_SOURCE})? *\](?: \[{_SOURCE}(?::[\w<>]+)?\])?",
    rf"(?:[\w.]{{1,80}}(?: -|:) )?\[?(?P<level4>{_LEVEL})(?:\]|:[a-z_][\w.]*:| +[|-](?= )| {_SOURCE} --)",
    r"(?P<level5>DEBUG|INFO|WARNING|ERROR)(?::|(?= ))",
    r"(?!step|epoch|iter)(?P<host5>[a-z][a-z_.-]{0,40}\d[a-z\d_.-]{0,40}|\d+\.\d+\.\d+\.\d+):(?= |$)",  # pdsh
    r"(?P<host6>[a-z][\w.-]{0,60}[-_]\d+) +\|",  # docker compose
    r"\[(?:pod/)?(?P<host7>[a-z][\w.-]{0,80})/[\w.-]+\]",  # kubectl
    rf"[^\t]{{1,80}}\t[^\t]{{1,80}}\t(?={_STAMP})|##\[\w+\]",  # GitHub Actions
    r">(?= |>|$)|\[\d+\](?= |$)| *\d+\t",  # Markdown quoting, and a viewer's line numbers
)
_PREFIX = re.compile(f"(?:{'|'.join(_SHAPES)}) ?")
_FIELDS = {index: name.rstrip("0123456789") for name, index in _PREFIX.groupindex.items()}
_MOST_PREFIXES = 10

_TIME = re.compile(
    rf"(?:\d{{4}}[-/](\d\d)[-/]|\b[DIWEF](\d\d?)(?=\d\d )|\b(\d\d)-"
    rf"|\b({_MONTH}) +)(\d\d?)[T _](\d\d):(\d\d):(\d\d)"
)


def read_line(number: int, whole: str, file: str) -> LogLine:
    position, level = 0, ""
    told: list[tuple[str, str]] = []
    for _ in range(_MOST_PREFIXES):
        found = _PREFIX.match(whole, position)
        if not found:
            break
        position = found.end()
        if (last := found.lastindex) is None:
            continue
        for index in range(max(1, last - 2), last + 1):
            if not (value := found[index]):
                continue
            if _FIELDS[index] == "level":
                level = value[0]
            # After a c10 stamp, "[Rank 1]" is a number within some process group.
            elif not (_FIELDS[index] == "rank" and ".cpp:" in whole[: found.start()]):
                told.append((_FIELDS[index], value))
    return LogLine(number, whole, whole[position:], _speaker(file, tuple(told)), level)


def has_prefix(text: str) -> bool:
    return _PREFIX.match(text) is not None


def time_of(text: str) -> float | None:
    """The first date and time in `text`, as seconds into its year."""
    if not (found := _TIME.search(text, 0, 400)):
        return None
    month = _MONTHS.index(found[4]) + 1 if found[4] else int(found[1] or found[2] or found[3])
    try:
        moment = datetime(2000, month, int(found[5]), int(found[6]), int(found[7]), int(found[8]))
    except ValueError:
        return None
    return (moment - datetime(2000, 1, 1)).total_seconds()


def quote(text: str) -> str:
    """`text` as we may print and save it: short, and without credentials."""
    return _quote(text.strip()[: 2 * _QUOTE_LENGTH])


@lru_cache(maxsize=1024)
def _quote(text: str) -> str:
    text = mask_text(text)
    return text if len(text) <= _QUOTE_LENGTH else text[: _QUOTE_LENGTH - 3] + "..."


@lru_cache(maxsize=16384)
def _speaker(file: str, told: tuple[tuple[str, str], ...]) -> Speaker:
    speaker = Speaker(file)
    for field, value in reversed(told):  # The outermost prefix has the last word.
        speaker = replace(speaker, **{field: value if field == "host" else int(value)})
    return speaker
