"""`gpudoctor fds`"""

import sys
from typing import Annotated

import typer

from gpudoctor.cli.holder_options import Gpus, User
from gpudoctor.cli.options import Json
from gpudoctor.collect.holders import find_holders
from gpudoctor.collect.selection import uid_of
from gpudoctor.model.errors import UserError
from gpudoctor.model.holders import Selection

EXAMPLES = ["gpudoctor fds", "gpudoctor fds --gpu 3 --json", "gpudoctor fds /dev/nvidia0 --pids"]


def command(
    devices: Annotated[
        list[str] | None,
        typer.Argument(metavar="[DEVICE]...", help="Only holders of these. Default: all GPUs."),
    ] = None,
    gpus: Gpus = None,
    user: User = None,
    pids: Annotated[bool, typer.Option("--pids", help="Print only the holders' pids, one a line.")] = False,
    json: Json = False,
) -> None:
    """Show who holds the GPUs, and whose memory that is.

    Exits 1 on orphans, leaked memory or stray contexts, and 3 if too little could be seen to tell.
    """
    if pids and json:
        raise UserError("--pids and --json cannot be combined", "choose one")
    result = find_holders(Selection(devices=tuple(devices or ()), gpus=tuple(gpus or ()), uid=uid_of(user)))
    if json:
        from gpudoctor.render.json import print_json

        print_json(result)
    else:
        from gpudoctor.render.holders import print_holders
        from gpudoctor.render.terminal import Screen

        if pids:
            sys.stdout.writelines(f"{holder.pid}\n" for holder in result.holders)
            Screen(sys.stderr).gaps(result.gaps)
        else:
            print_holders(Screen(), result)
    raise typer.Exit(result.exit_status)
