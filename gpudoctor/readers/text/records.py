"""The fields of a log record, under the names that log services and structured loggers give them."""

import re
from collections.abc import Iterator, Mapping
from datetime import datetime, timezone
from functools import lru_cache

import msgspec
from msgspec import Struct

from gpudoctor.readers.text.decoding import decode

# Names are as `plain_name` spells them. Of several in one record, the first listed counts.
MESSAGE_NAMES = (
    "log",
    "message",
    "msg",
    "textpayload",
    "line",
    "raw",
    "logmessage",
    "logentry",
    "logs",
    "lines",
)
VAGUE_MESSAGE_NAMES = ("body", "content", "text", "event")  # Data sets have these too, but with no time.
_TRACEBACK_NAMES = ("excinfo", "exception", "stacktrace", "traceback", "pycallstack")
_TIME_NAMES = ("timestamp", "time", "ts", "tsns", "realtimetimestamp", "timegenerated", "datetime", "date")
_HOST_NAMES = ("podname", "pod", "hostname", "host")
_STREAM_NAMES = ("logstreamname", "logstream")
_HOST = re.compile(r"\w[\w.-]{0,252}", re.ASCII)
_EARLIEST, _LATEST = 1e9, 1e10  # The years 2001 to 2286. Smaller numbers are durations or counts.


class Record(Struct, gc=False):
    """One message, which may have several lines."""

    text: str
    number: int = 0  # The line of the file on which it stands.
    time: float | None = None  # Seconds since the epoch.
    host: str | None = None
    stream: str = ""  # The service's name for the output that it came from.


def fields_of(record: Mapping[str, object]) -> dict[str, object]:
    """The values in a record and in its nested objects, by plain name. The outermost of a name counts."""
    return dict(reversed(list(_leaves(record))))


def _leaves(record: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    todo = [record]
    for one in todo:
        for key, value in one.items():
            if isinstance(value, dict):
                todo.append(value)
            else:
                yield plain_name(key), value


@lru_cache(maxsize=1024)
def plain_name(key: str) -> str:
    """`@message`, `MESSAGE` and `jsonPayload.message` are all `message`. A note in brackets is left out."""
    if key == "@log":
        return "loggroup"  # CloudWatch's name for it, while Docker's `log` is the message.
    return "".join(filter(str.isalnum, key.partition("(")[0].rpartition(".")[2].lower()))


def record_of(fields: Mapping[str, object]) -> Record | None:
    """None if no field is a message."""
    time = next(filter(None, (seconds_of(fields[name]) for name in _TIME_NAMES if name in fields)), None)
    message = _first_text(fields, MESSAGE_NAMES if time is None else MESSAGE_NAMES + VAGUE_MESSAGE_NAMES)
    if message is None:
        return None
    if traceback := _first_text(fields, _TRACEBACK_NAMES):
        message = f"{message.rstrip()}\n{traceback}"
    return Record(message, time=time, host=host_of(fields), stream=_first_text(fields, _STREAM_NAMES) or "")


def host_of(fields: Mapping[str, object]) -> str | None:
    host = _first_text(fields, _HOST_NAMES)
    return host if host and _HOST.fullmatch(host) else None


def _first_text(fields: Mapping[str, object], names: tuple[str, ...]) -> str | None:
    """An empty text only if there is no other: a table has every column in every row."""
    texts = [text for name in names if name in fields and (text := _text_of(fields[name])) is not None]
    return next(filter(None, texts), "") if texts else None


def _text_of(value: object) -> str | None:
    if isinstance(value, str):
        return value
    if not value or not isinstance(value, list):
        return None
    if all(isinstance(item, str) for item in value):
        return "\n".join(item.removesuffix("\n") for item in value)
    # The journal writes a message that has colour codes as its bytes.
    is_bytes = all(isinstance(item, int) and item in range(256) for item in value)
    return decode(bytes(value)) if is_bytes else None


def seconds_of(value: object) -> float | None:
    """An RFC 3339 time, or one since the epoch in any unit. Other dates may have day and month either way round."""
    try:
        if isinstance(value, str) and ":" in value:
            moment = msgspec.convert(value.strip(), datetime)
            number = moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()
        else:
            number = msgspec.convert(value, float, strict=False)
    except (ValueError, OverflowError, msgspec.ValidationError):
        return None
    in_any_unit = (number / per_second for per_second in (1, 1e3, 1e6, 1e9))
    return next((seconds for seconds in in_any_unit if _EARLIEST <= seconds < _LATEST), None)
