"""The option `--notify`."""

import shutil
from typing import Annotated

import typer

from gpudoctor.model.commands import split_command
from gpudoctor.model.errors import UserError

Notify = Annotated[
    str | None,
    typer.Option(
        metavar="COMMAND",
        help="Run this, with the event and report as JSON on its input, when the job stalls, restarts or ends.",
    ),
]


def notify_command(option: str | None) -> tuple[str, ...]:
    """Its words. A mistake is refused now, since later nobody would hear of it."""
    if option is None:
        return ()
    words = split_command("--notify", option)
    if shutil.which(words[0]) is None:
        raise UserError(
            f"--notify cannot run {words[0]!r}", "name an executable program; no shell reads the command"
        )
    return tuple(words)
