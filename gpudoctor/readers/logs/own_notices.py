"""Recover an attempt's end and its verdict from gpudoctor's own sentences, where no record of it is at hand.

Release 0.1 kept no end.json in its evidence folders, and a scheduler's log holds only what we printed.
These sentences are in files that people keep, so a wording must stay here after it has changed elsewhere.
"""

import re
from itertools import takewhile

from gpudoctor.causes.catalogue import CATALOGUE
from gpudoctor.model.logs import OwnVerdict
from gpudoctor.model.run_end import EndRecord
from gpudoctor.readers.text.prefixes import LogLine, quote
from gpudoctor.readers.text.ranks import rank_numbers

RESTART_NOTICE = r"gpudoctor: starting attempt \d+"
SKIM_MARKS = ("gpudoctor: (?:the job|attempt)", "HUNG |STALLED ")

_END = re.compile(
    r"gpudoctor: (?:attempt \d+ failed: )?the job (?:exited with status (?P<status>\d{1,3})\b"
    r"|was killed by signal (?P<signal>\d{1,2})\b|was told to stop by (?P<stop>.{1,40})|was ended by the supervisor"
    r"|has .{1,100}; saving the evidence and ending it)"
)
_HEADLINE = re.compile(r"(?:(?P<hang>HUNG|STALLED)(?: [\d.]+ [a-z]+)*|FAILED|STOPPED|UNCLEAR)  (?=\S)")
_CODE = re.compile(r"\s*\[([a-z-]{1,40})\]$")
_CULPRITS = re.compile(r"ranks? (\d[\d, -]{0,200})")
_MOST_REPORT_LINES = 60
_MOST_CHAIN_LINES = 8
_LABELS = ("Job ", "Seen ", "Output ")


def end_in_notice(text: str) -> EndRecord | None:
    if not (found := _END.search(text)):
        return None
    if found["status"]:
        return EndRecord(returncode=int(found["status"]))
    if found["signal"]:
        return EndRecord(returncode=-int(found["signal"]))
    if found["stop"]:
        return EndRecord(stop_signal=found["stop"])
    return EndRecord(ended_by_supervisor=True)


class ReportReader:
    """Takes our own reports out of a log. They quote errors and stacks, which must not be read twice."""

    def __init__(self) -> None:
        self._reports: list[tuple[int, list[LogLine]]] = []  # Of hangs, each with its position.
        self._current: list[LogLine] = []

    def feed(self, line: LogLine, position: int, supervised: bool) -> bool:
        """Return whether the line is part of a report. Only a supervised job's "FAILED" is surely ours."""
        if 0 < len(self._current) < _MOST_REPORT_LINES and line.text[:2] in ("", "  "):
            self._current.append(line)
            return True
        found = _HEADLINE.match(line.text)
        self._current = [line] if found and (supervised or _code_in(line.text)) else []
        if found and found["hang"] and self._current:
            self._reports.append((position, self._current))
        return bool(self._current)

    def hangs(self) -> list[tuple[int, OwnVerdict]]:
        return [(position, _verdict_in(lines)) for position, lines in self._reports]


def _code_in(headline: str) -> str | None:
    found = _CODE.search(headline[-60:])
    return found[1] if found and found[1] in CATALOGUE else None


def _verdict_in(lines: list[LogLine]) -> OwnVerdict:
    wrapped = list(takewhile(lambda line: line.text, lines))
    headline = " ".join(line.text.strip() for line in wrapped)
    sentence = quote(_CODE.sub("", _HEADLINE.sub("", headline[:1000], count=1)))
    culprits = _CULPRITS.match(sentence)
    chain = takewhile(lambda line: not line.text.lstrip().startswith(_LABELS), lines[len(wrapped) :])
    return OwnVerdict(
        code=_code_in(headline),
        headline=sentence,
        ranks=rank_numbers(culprits[1].replace(" ", "").strip(",-")) if culprits else [],
        citation=lines[0].cite(),
        lines=[line.cite() for line in chain if line.text][:_MOST_CHAIN_LINES],
    )
