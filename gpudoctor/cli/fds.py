"""`gpudoctor fds`"""

import sys
from typing import TYPE_CHECKING, Annotated

import typer
from msgspec.structs import replace

from gpudoctor.cli.options.common import Json
from gpudoctor.cli.options.holders import Gpus, User
from gpudoctor.cli.options.nodes import over_nodes
from gpudoctor.collect.node.holders import find_holders
from gpudoctor.collect.node.selection import uid_of
from gpudoctor.model.errors import UserError
from gpudoctor.model.holders import Holders, Selection

if TYPE_CHECKING:
    from gpudoctor.collect.cluster.fleet import Fleet

EXAMPLES = [
    "gpudoctor fds",
    "gpudoctor fds --gpu 3 --json",
    "gpudoctor fds /dev/nvidia0 --pids",
    "gpudoctor fds --hosts 'n[01-16]'",
]


@over_nodes
def command(
    devices: Annotated[
        list[str] | None,
        typer.Argument(metavar="[DEVICE]...", help="Only holders of these. Default: all GPUs."),
    ] = None,
    gpus: Gpus = None,
    user: User = None,
    pids: Annotated[bool, typer.Option("--pids", help="Print only the holders' pids, one a line.")] = False,
    json: Json = False,
    fleet: "Fleet | None" = None,
) -> None:
    """Show who holds the GPUs, and whose memory that is.

    Exits 1 on orphans, leaked memory or stray contexts, and 3 if too little could be seen to tell.
    """
    if pids and json:
        raise UserError("--pids and --json cannot be combined", "choose one")
    selection = Selection(devices=tuple(devices or ()), gpus=tuple(gpus or ()))
    if fleet:
        from gpudoctor.collect.cluster.node_commands import find_fleet_holders

        result, by_host = find_fleet_holders(fleet, selection, user)
    else:
        result, by_host = find_holders(replace(selection, uid=uid_of(user))), None
    if json:
        from gpudoctor.render.json import print_json

        print_json(result)
    else:
        _print(result, by_host, pids, filtered=bool(devices or user))
    raise typer.Exit(result.exit_status)


def _print(result: Holders, by_host: dict[str, Holders] | None, only_pids: bool, *, filtered: bool) -> None:
    from gpudoctor.render.holders import print_holders
    from gpudoctor.render.terminal import Screen

    if only_pids:
        sys.stdout.writelines(f"{one.host or ''} {one.pid}\n".lstrip() for one in result.holders)
        Screen(sys.stderr).gaps(result.gaps)
    elif by_host is None:
        print_holders(Screen(), result, filtered=filtered)
    else:
        from gpudoctor.render.nodes import print_holders_by_node

        print_holders_by_node(Screen(), by_host, result, filtered=filtered)
