"""Options of the commands that look at a live job."""

from typing import Annotated

import typer

from gpudoctor.collect.live import Look
from gpudoctor.model.errors import UserError

Pid = Annotated[
    int | None,
    typer.Argument(
        metavar="[PID]", min=1, help="Any process of the job. Without it, every training job on this node."
    ),
]
Native = Annotated[
    bool, typer.Option("--native", help="Add C and C++ frames. This pauses each rank for about a second.")
]
Faulthandler = Annotated[
    bool,
    typer.Option(
        "--faulthandler", help="Signal for stacks, in a job that called gpudoctor.enable_stack_dumps()."
    ),
]


def look_from(window: float | None, native: bool, faulthandler: bool) -> Look:
    if native and faulthandler:
        raise UserError("faulthandler has no native frames", "give either --native or --faulthandler")
    return Look(window=window, native=native, stacks="faulthandler" if faulthandler else "py-spy")
