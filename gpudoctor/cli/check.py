"""`gpudoctor check`"""

import math
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from gpudoctor.cli.options.common import Json
from gpudoctor.cli.options.html import Html, write_html
from gpudoctor.cli.options.nodes import over_nodes
from gpudoctor.collect.node.checkup import check_node
from gpudoctor.model.errors import UserError
from gpudoctor.render.checkup import print_checkup, prometheus_text
from gpudoctor.render.json import print_json
from gpudoctor.render.terminal import Screen

if TYPE_CHECKING:
    from gpudoctor.collect.cluster.fleet import Fleet

EXAMPLES = [
    "gpudoctor check",
    "gpudoctor check --hang-after 120 --watch 150 --json",
    "gpudoctor check --prometheus",
    "gpudoctor check --hostfile hosts.txt",
]


@over_nodes
def command(
    hang_after: Annotated[
        float,
        typer.Option(metavar="SECONDS", min=0, help="A stall is a problem once it is known to be this old."),
    ] = 300.0,
    watch: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, help="The longest to watch a stall to learn that.")
    ] = 20.0,
    prometheus: Annotated[
        bool, typer.Option("--prometheus", help="Print metrics in the text format.")
    ] = False,
    json: Json = False,
    html: Html = None,
    fleet: "Fleet | None" = None,
) -> None:
    """Check everything on this node at once.

    Changes nothing. Exits 1 on a problem, and otherwise 3 if something could not be looked at.
    """
    if prometheus and json:
        raise UserError("--prometheus and --json cannot be combined", "choose one")
    if not math.isfinite(hang_after + watch):
        raise UserError("--hang-after and --watch must be finite", "give a number of seconds")
    if prometheus and fleet:
        raise UserError("--prometheus describes a single node", "run it on each, or use --json")
    if fleet:
        from gpudoctor.collect.cluster.node_commands import check_fleet

        result = check_fleet(fleet, hang_after, watch)
    else:
        result = check_node(hang_after, watch)
    if json:
        print_json(result)
    elif prometheus:
        sys.stdout.buffer.write(prometheus_text(result).encode())
    elif fleet:
        from gpudoctor.render.nodes import print_checkup_by_node

        print_checkup_by_node(Screen(), result)
    else:
        print_checkup(Screen(), result)
    write_html(html, result)
    raise typer.Exit(result.exit_status)
