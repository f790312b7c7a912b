from typing import Annotated

import typer

from gpudoctor.cli.look_options import Faulthandler, Native, Pid, look_from
from gpudoctor.cli.options import Json
from gpudoctor.collect.live import observe
from gpudoctor.diagnose.merging import merge_stacks
from gpudoctor.model.errors import UserError
from gpudoctor.model.findings import Exit
from gpudoctor.render.json import print_json
from gpudoctor.render.stacks import print_stacks
from gpudoctor.render.terminal import Screen

EXAMPLES = ["gpudoctor stacks 4242", "gpudoctor stacks 4242 --all --native"]


def command(
    pid: Pid = None,
    show_idle: Annotated[
        bool, typer.Option("--all", help="Show idle workers and helper threads too.")
    ] = False,
    native: Native = False,
    faulthandler: Faulthandler = False,
    json: Json = False,
) -> None:
    """Show a job's stacks, merged, the odd ones first."""
    jobs = observe(pid, look_from(0, native, faulthandler))
    if len(jobs) != 1:
        names = ", ".join(job.job or "" for job in jobs)
        raise UserError(
            f"there are {len(jobs)} jobs here: {names}" if jobs else "there is no training job here",
            "give a pid of one",
        )
    stacks = merge_stacks(jobs[0])
    print_json(stacks) if json else print_stacks(Screen(), stacks, show_idle)
    raise typer.Exit(Exit.OK if stacks.groups else Exit.UNCLEAR)
