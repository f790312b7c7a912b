"""Log lines that signal a cause."""

from msgspec import Struct


class LineSign(Struct, frozen=True):
    literal: str
