"""gpudoctor run"""

import contextlib
import math
import os
import sys
from typing import Annotated

import typer

from gpudoctor.act.supervise.loop import supervise
from gpudoctor.act.supervise.running_job import CannotStart
from gpudoctor.cli.options.notify import Notify, notify_command
from gpudoctor.model.supervision import Notice, Plan, RunEvent, Supervision
from gpudoctor.probes.deadline import NoAnswer, in_child
from gpudoctor.render.supervision import print_event
from gpudoctor.render.terminal import Screen

EXAMPLES = [
    "gpudoctor run -- torchrun --nproc-per-node 8 train.py",
    "gpudoctor run --hang-after 120 --evidence /scratch/evidence -- python train.py",
    "gpudoctor run --max-restarts 10 --stop-code 42 --guard-forks -- ./train.sh",
]
SETTINGS = {"allow_interspersed_args": False}

_SECONDS_TO_PRINT = 2.0


def _finite(seconds: float | None) -> float | None:
    if seconds is not None and not 0 <= seconds < math.inf:
        raise typer.BadParameter("it must be a number of seconds, 0 or more")
    return seconds


def command(
    job: Annotated[
        list[str], typer.Argument(metavar="COMMAND", help="The job, as you would start it, after --.")
    ],
    max_restarts: Annotated[
        int, typer.Option(min=0, metavar="N", help="Give up after this many restarts.")
    ] = 3,
    hang_after: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            callback=_finite,
            help="End a job that has been hung, with no sign of work, this long.  [default: 540, or "
            "just under the job's own collective timeout if that is longer]",
        ),
    ] = None,
    stall_limit: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            callback=_finite,
            help="Also end a job that has spent this long unclear, hung beside other work, suspended, at a "
            "prompt, or in one checkpoint or compile.  [default: never]",
        ),
    ] = None,
    restart_delay: Annotated[
        float,
        typer.Option(
            metavar="SECONDS", callback=_finite, help="Pause before a restart; it doubles each time."
        ),
    ] = 1.0,
    stop_code: Annotated[
        list[int] | None,
        typer.Option(min=1, max=255, metavar="N", help="Do not restart after this exit status. Repeatable."),
    ] = None,
    evidence: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="Keep the evidence here.  [default: ./gpudoctor-DATE-TIME]"),
    ] = None,
    guard_forks: Annotated[
        bool, typer.Option("--guard-forks", help="Keep forked workers from pinning GPU memory.")
    ] = False,
    ras: Annotated[
        bool,
        typer.Option(
            "--ras",
            help="Once the job stands still, ask NCCL's RAS how far each rank has come. This can crash the job, "
            "from NCCL 2.26 on.",
        ),
    ] = False,
    notify: Notify = None,
) -> None:
    """Supervise a job: diagnose, clean up and restart it.

    When the job dies or stays hung, save the evidence, print the verdict, end all its processes, and restart
    it if the cause may pass. The exit status is the job's own, and never 0 after giving up.
    """
    plan = Plan(
        command=tuple(job),
        max_restarts=max_restarts,
        hang_after=hang_after,
        stall_limit=stall_limit,
        restart_delay=restart_delay,
        stop_codes=frozenset(stop_code or ()),
        guard_forks=guard_forks,
        ras=ras,
        evidence=evidence,
        notify=notify_command(notify),
    )
    try:
        for event in supervise(plan):
            _show(event)
    except CannotStart as error:
        _show(Notice(str(error)))
        raise typer.Exit(error.status) from error
    assert isinstance(event, Supervision) and event.exit_status is not None
    raise typer.Exit(event.exit_status)


def _show(event: RunEvent) -> None:
    """A stderr that is full or closed must not stop supervision: that may be the very hang."""
    screen = Screen(sys.stderr)
    with screen.capture() as captured:
        print_event(screen, event)
    text = captured.get().encode(sys.stderr.encoding, "backslashreplace")
    with open(os.dup(2), "wb", buffering=0) as stream, contextlib.suppress(OSError, NoAnswer):
        in_child(lambda: stream.write(text), _SECONDS_TO_PRINT)
