"""What `gpudoctor run` says, beside the job's own output."""

from rich.table import Table
from rich.text import Text

from gpudoctor.model.report import Report
from gpudoctor.model.supervision import AttemptRow, Notice, RunEvent, Supervision
from gpudoctor.model.wording import duration, rank_list
from gpudoctor.render.report import print_report
from gpudoctor.render.terminal import Screen, plain

_ACTION_STYLES = {"done": "green", "restart": "yellow", "stop": "bold red"}


def print_event(screen: Screen, event: RunEvent) -> None:
    if isinstance(event, Notice):
        _say(screen, event.text)
    elif isinstance(event, Report):
        screen.print()
        print_report(screen, event)
        screen.print()
    else:
        _print_attempts(screen, event)


def _say(screen: Screen, text: str) -> None:
    # One line however long, so that it can be found in a log.
    screen.print(Text("gpudoctor: ", "bold"), plain(text), sep="", soft_wrap=True)


def _print_attempts(screen: Screen, supervision: Supervision) -> None:
    table = Table(box=None, header_style="bold", padding=(0, 0, 0, 2))
    for heading in ("attempt", "duration", "cause", "culprit"):
        table.add_column(heading, no_wrap=True)
    table.add_column("action", overflow="fold")
    for row in supervision.attempts:
        table.add_row(
            str(row.number),
            duration(row.seconds),
            plain(_cause(row)),
            rank_list(row.culprit_ranks) if row.culprit_ranks else "-",
            Text.assemble((row.action, _ACTION_STYLES[row.action]), ": ", plain(row.reason)),
        )
    for line in screen.render_lines(table, pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        text.rstrip()
        screen.print(text)
    screen.gaps(supervision.gaps)
    where = f"; the evidence is in {supervision.evidence}" if supervision.evidence else ""
    _say(screen, f"exit status {supervision.exit_status}{where}")


def _cause(row: AttemptRow) -> str:
    return row.cause or (f"status {row.status}" if row.status else "-")
