"""The result of `check`: one line for each thing that can be wrong with a node."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from gpudoctor.model.findings import Exit, Finding, Gap, Result

Status = Literal["ok", "note", "problem", "unknown"]


class Measure(Struct, frozen=True):
    """A number behind a line, for those who graph it."""

    name: str
    value: float
    labels: dict[str, str] = {}


class Check(Struct, kw_only=True):
    name: str
    status: Status
    summary: str
    command: str | None = None  # It goes deeper.
    findings: list[Finding] = []
    gaps: list[Gap] = []
    measures: list[Measure] = []
    host: str | None = None

    @classmethod
    def of(
        cls,
        name: str,
        if_fine: str,
        findings: Sequence[Finding] = (),
        gaps: Sequence[Gap] = (),
        command: str | None = None,
        measures: Sequence[Measure] = (),
    ) -> "Check":
        """A problem outranks a gap, and a gap a note. Give only the gaps that could hide a problem."""
        ranked = sorted(findings, key=lambda finding: ("error", "warning", "info").index(finding.severity))
        check = cls(
            name=name, status="ok", summary=if_fine, findings=ranked, gaps=[*gaps], measures=[*measures]
        )
        if gaps and not (ranked and ranked[0].severity != "info"):
            check.status, check.summary = "unknown", f"{gaps[0].what}: {gaps[0].why}. Fix: {gaps[0].fix}"
        elif ranked:
            check.status = "note" if ranked[0].severity == "info" else "problem"
            check.summary = ranked[0].summary + (f" (and {len(ranked) - 1} more)" if len(ranked) > 1 else "")
            check.command = command or next(iter(ranked[0].commands), None)
        return check


class Checkup(Result, kw_only=True):
    checks: list[Check] = []

    @property
    def exit_status(self) -> Exit:
        statuses = {check.status for check in self.checks}
        return Exit.PROBLEM if "problem" in statuses else Exit.UNCLEAR if "unknown" in statuses else Exit.OK


class KernelLine(Struct, frozen=True):
    age: float | None  # In seconds; None where the log has no times.
    text: str


class OpenFiles(Struct, frozen=True):
    pid: int | None  # None for the system as a whole.
    name: str
    count: int
    limit: int
