"""`gpudoctor reap`"""

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer
from msgspec.structs import replace

from gpudoctor.act.reap.on_node import carry_out, plan_reaping
from gpudoctor.cli.options.common import Json
from gpudoctor.cli.options.holders import Gpus, User
from gpudoctor.cli.options.nodes import over_nodes
from gpudoctor.collect.node.selection import uid_of
from gpudoctor.model.errors import UserError
from gpudoctor.model.holders import Selection
from gpudoctor.model.reaping import Reaping
from gpudoctor.render.json import print_json
from gpudoctor.render.reaping import print_outcome, print_plan
from gpudoctor.render.terminal import Screen

if TYPE_CHECKING:
    from gpudoctor.collect.cluster.fleet import Fleet

EXAMPLES = [
    "gpudoctor reap --dry-run",
    "gpudoctor reap --yes --job 4242",
    "gpudoctor reap 31337",
    "gpudoctor reap --hosts 'n[01-16]'",
]


@over_nodes
def command(
    pids: Annotated[
        list[int] | None,
        typer.Argument(
            metavar="[PID]...", min=1, max=1 << 22, help="End these holders instead, even doubtful ones."
        ),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the plan and signal nothing.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    gpus: Gpus = None,
    user: User = None,
    job: Annotated[
        str | None, typer.Option("--job", metavar="SLURM_ID", help="Only this Slurm job's processes.")
    ] = None,
    grace: Annotated[
        float, typer.Option("--grace", metavar="SECONDS", min=0, help="Time between SIGTERM and SIGKILL.")
    ] = 5.0,
    json: Json = False,
    fleet: "Fleet | None" = None,
) -> None:
    """End the orphans that pin GPU memory.

    Only DataLoader and compile workers whose creator is proven gone are ended, unless you name a pid.
    A live rank's worker, a system daemon and a process that holds no GPU are never ended.
    """
    if not math.isfinite(grace):
        raise UserError(f"--grace cannot be {grace}", "give a number of seconds")
    selection = Selection(
        pids=tuple(pids or ()),
        gpus=tuple(gpus or ()),
        slurm_job=None if job is None else _job_number(job),
    )
    plan, go_ahead = _plan(selection, user, fleet)
    result = plan
    acting = bool(plan.targets) and not dry_run
    screen = Screen(sys.stderr if json else None)
    if not json or (acting and not yes):
        print_plan(screen, plan)
    if acting and (yes or _agreed()):
        result = go_ahead(grace)
        if not json:
            print_outcome(screen, plan, result)
    if json:
        print_json(result)
    raise typer.Exit(result.exit_status)


def _job_number(text: str) -> str:
    """Not left to int(), which reads the array task 4242_7 as job 42427."""
    if not (text.isascii() and text.isdigit()):
        fix = "give the job's own $SLURM_JOB_ID, which `gpudoctor fds` shows; each array task has one"
        raise UserError(f"--job takes a plain number, not '{text}'", fix)
    return text.lstrip("0") or "0"


def _plan(
    selection: Selection, user: str | None, fleet: "Fleet | None"
) -> tuple[Reaping, Callable[[float], Reaping]]:
    """The plan, and what carries it out with a given grace."""
    if fleet:
        from gpudoctor.act.reap.on_fleet import FleetReaping

        reaping = FleetReaping(fleet, selection, user)
        return reaping.plan, reaping.carry_out
    plan = plan_reaping(replace(selection, uid=uid_of(user)))
    return plan, partial(carry_out, plan)


def _agreed() -> bool:
    if not (sys.stdin and sys.stdin.isatty()):
        raise UserError("there is no terminal to ask on, so nothing was signalled", "pass --yes to go ahead")
    print("End them? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
