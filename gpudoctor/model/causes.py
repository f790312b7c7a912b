"""The public part of the catalogue."""

from msgspec import Struct

from gpudoctor.model.findings import Result


class CauseEntry(Struct):
    code: str
    kind: str
    title: str
    explanation: str
    remedies: list[str]
    restart_helps: bool | None


class Causes(Result, kw_only=True):
    causes: list[CauseEntry]
