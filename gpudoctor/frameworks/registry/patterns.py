"""Pieces of regular expressions that log prefixes are made of."""

from collections.abc import Iterable

CLOCK = r"\d\d:\d\d:\d\d(?:[.,:]\d{1,9})?"
DATE = r"\d{4}[-/]\d\d[-/]\d\d|\d\d/\d\d/\d{2,4}"
STAMP = rf"(?:(?:{DATE})[T _])?{CLOCK}(?:Z| ?[+-]\d\d:?\d\d| UTC)?"
LEVEL = "DEBUG|INFO|WARNING|WARN|ERROR|CRITICAL|FATAL"
SOURCE = r"[\w./<>-]{1,200}:\d{1,6}"
NUMBER = r"\d{1,7}"

_NOTHING = "(?!)"


def any_of(patterns: Iterable[str]) -> str:
    """A pattern for whatever one of these matches. With none, it matches nothing."""
    return f"(?:{'|'.join(patterns) or _NOTHING})"
