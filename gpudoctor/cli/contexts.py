"""`gpudoctor contexts`"""

from typing import Annotated

import typer

from gpudoctor.cli.options.common import Json
from gpudoctor.collect.node.contexts import find_contexts
from gpudoctor.render.contexts import print_contexts
from gpudoctor.render.json import print_json
from gpudoctor.render.terminal import Screen

EXAMPLES = ["gpudoctor contexts", "gpudoctor contexts 1196 --json"]


def command(
    pid: Annotated[
        int | None, typer.Argument(metavar="[PID]", min=1, help="Any process of one job. Default: every job.")
    ] = None,
    json: Json = False,
) -> None:
    """Show which ranks sit on a GPU that is not theirs."""
    result = find_contexts(pid)
    if json:
        print_json(result)
    else:
        print_contexts(Screen(), result)
    raise typer.Exit(result.exit_status)
