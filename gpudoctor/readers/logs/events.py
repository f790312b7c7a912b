"""Turn one line, traceback or exit into an event, before we know whose rank it is."""

import re

from msgspec import Struct
from msgspec.structs import replace

from gpudoctor.causes.libraries import is_users
from gpudoctor.model.logs import Event, Weight
from gpudoctor.readers.collectives.watchdog import group_rank_in
from gpudoctor.readers.logs.exits import ProcessExit
from gpudoctor.readers.logs.tracebacks import Traceback
from gpudoctor.readers.logs.xid import read_xid
from gpudoctor.readers.text.prefixes import LogLine, Speaker, quote, time_of
from gpudoctor.readers.text.ranks import rank_numbers
from gpudoctor.readers.text.signs import Match, match_sign

_MERELY_WARNED = re.compile(
    r"\w+Warning: |(?i:\bretry|skipping|will try|trying again|falling back|recovered)"
)
_DYING = (
    "terminate called",
    "Fatal Python error",
    "Caught signal",
    "Signal: ",
    "*** SIG",
    "what():",
    "CANCELLED AT",
)
_KERNEL = re.compile(r"kernel: |\[ *\d+\.\d{6}\] |NVRM: |^\[\w{3} \w{3} [ \d]\d ")
_UPTIME = re.compile(r"\[ *(\d{1,12}\.\d{6})\] ")
_KILLED_PID = re.compile(r"Kill(?:ed)? process (\d{1,7})|,pid=(\d{1,7})|\[(\d{1,7})\]: segfault")
_OWN_RANK = re.compile(
    r"(?i)(?:(?:error|exception) (?:on|in) )?rank (\d{1,6})(?::| (?:failed|caught|hit|got)\b(?! to pass))"
)
_OOM_TASK = re.compile(r"([\w.-]+): tasks? (\d{1,6}): Out Of Memory")
_BY_SIGNAL: dict[int, tuple[str, Weight]] = {
    -9: ("sigkill", "cause"),
    -6: ("native-crash", "vague"),
    **dict.fromkeys((-4, -7, -8, -11), ("native-crash", "cause")),
}
_BY_XID_BLAME: dict[str, tuple[str, Weight]] = {
    "hardware": ("gpu-hardware", "cause"),
    "contained": ("gpu-hardware", "cause"),
    "application": ("cuda-context-corrupt", "vague"),
    "unknown": ("xid", "noise"),  # It weighs nothing, but has a note of its own: it may not be harmless.
}
_GIST = 160  # Characters.
_LEAD_IN = 100  # Characters of a long line to quote before the words that matter.


class RawEvent(Struct, gc=False):
    event: Event
    speaker: Speaker
    group_rank: int | None = None  # The "[Rank 1]" of torch's watchdog, global only in the default group.
    first: int = 0  # Positions in the log of its first and last appearance.
    last: int = 0


def line_clue(line: LogLine) -> RawEvent | None:
    if "Xid" in line.text and (raw_event := _xid_clue(line)):
        return raw_event
    if not (match := match_sign(line.whole)):
        return None
    raw_event = _clue(line, match)
    event = raw_event.event
    event.fatal = any(mark in line.text for mark in _DYING)
    if event.weight in ("cause", "vague", "echo", "timeout") and not event.fatal and not event.kernel:
        quiet = line.level in ("I", "D") or "NCCL INFO" in line.whole
        if (quiet and event.weight != "timeout") or _MERELY_WARNED.search(line.text, 0, 1000):
            event.weight = "hint"
    if event.kernel and (found := _KILLED_PID.search(line.text)):
        raw_event.speaker = Speaker(
            line.speaker.file, pid=int(found[found.lastindex or 0]), host=line.speaker.host
        )
    elif found := _OOM_TASK.search(line.text, 0, 300):
        raw_event.speaker = Speaker(line.speaker.file, task=int(found[2]), host=found[1])
    elif line.speaker.rank is None and not line.level and (found := _OWN_RANK.match(line.text)):
        raw_event.speaker = replace(line.speaker, rank=int(found[1]))
    return raw_event


def exception_clue(traceback: Traceback) -> RawEvent:
    line = traceback.exception
    if line is None:
        event = _event(traceback.start, None, "echo")
        event.detail = "a traceback that is cut off before its exception"
        raw_event = RawEvent(event, traceback.start.speaker)
    elif match := match_sign(line.whole, traceback.frames):
        raw_event = _clue(line, match)
    else:
        raw_event = RawEvent(_event(line, "user-exception", "vague"), line.speaker)
    event = raw_event.event
    raw_event.speaker = traceback.owner
    event.raised, event.fatal = True, traceback.fatal
    event.frame = next(filter(is_users, traceback.frames), None)
    if event.weight in ("wait", "noise"):
        event.code, event.weight, event.remedy = "user-exception", "vague", None
    elif event.weight in ("hint", "fallback") and event.fatal:
        event.weight = "cause"  # It was raised, whatever the same words mean in a warning.
    if traceback.ignored and event.code != "driver-shutdown":
        event.weight = "hint"
    return raw_event


def exit_clue(line: LogLine, ended: ProcessExit) -> RawEvent:
    meaning = None if ended.ordered else _BY_SIGNAL.get(ended.status)
    event = _event(line, *meaning) if meaning else _event(line, None, "echo")
    event.fatal = ended.certain
    event.status = None if ended.ordered else ended.status
    event.detail = f"killed by signal {-ended.status}" if ended.status < 0 else f"exit status {ended.status}"
    return RawEvent(event, ended.speaker)


def _xid_clue(line: LogLine) -> RawEvent | None:
    if not (xid := read_xid(line.text)):
        return None
    event = _event(line, *_BY_XID_BLAME.get(xid.kind.blame, ("harmless-noise", "noise")))
    event.detail = f"{xid.name} on {xid.address}: {xid.kind.meaning}"
    event.remedy = event.detail if event.code == "harmless-noise" else xid.kind.remedy
    if xid.kind.blame == "contained":
        event.restart_helps = True
    event.kernel = True
    # A hardware fault's pid is often a bystander's.
    pid = xid.pid if xid.kind.blame == "application" else None
    return RawEvent(event, Speaker(line.speaker.file, pid=pid, host=line.speaker.host))


def _clue(line: LogLine, match: Match) -> RawEvent:
    sign = match.sign
    start = line.text.find(sign.literal)
    event = _event(line, match.code, sign.weight, start if start > _LEAD_IN else 0)
    event.remedy, event.restart_helps = sign.remedy, sign.restart_helps
    event.kernel = bool(_KERNEL.search(line.whole, 0, 100))
    if "<ranks>" in sign.pattern and (found := re.search(sign.pattern, line.whole)):
        event.named = rank_numbers(found["ranks"])
    return RawEvent(event, line.speaker, group_rank_in(line.whole) if event.weight != "noise" else None)


def _event(line: LogLine, code: str | None, weight: Weight, start: int = 0) -> Event:
    citation = line.cite(start)
    uptime = _UPTIME.search(line.whole, 0, 100)
    return Event(
        code=code,
        weight=weight,
        citation=citation,
        detail=_gist(citation.text),
        time=time_of(line.whole),
        uptime=float(uptime[1]) if uptime else None,
    )


def _gist(text: str) -> str:
    """The first sentence, without the path of the C++ file that raised it."""
    text = re.sub(r"\[[^\]]*\.(?:cc|cpp|h):\d+\] (?:\. )?|^what\(\): +", "", text)
    sentence = re.split(r"(?<=[a-z\])]{2})\. ", text, maxsplit=1)[0]
    return quote(sentence if len(sentence) <= _GIST else f"{sentence[:_GIST].rsplit(' ', 1)[0]}...")
