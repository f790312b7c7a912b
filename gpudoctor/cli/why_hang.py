import sys
import time
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from gpudoctor.cli.look_options import Faulthandler, Native, Pid, look_from
from gpudoctor.cli.options import Json
from gpudoctor.collect.live import Look, observe
from gpudoctor.collect.saved import save_evidence
from gpudoctor.collect.targets import unseen_jobs
from gpudoctor.collect.watch import Round, watch
from gpudoctor.diagnose.verdict import judge, most_urgent
from gpudoctor.model.findings import Exit
from gpudoctor.model.report import Report
from gpudoctor.render.json import print_json
from gpudoctor.render.report import print_headline, print_report
from gpudoctor.render.status_line import status_line
from gpudoctor.render.terminal import Screen, plain

EXAMPLES = [
    "gpudoctor why-hang",
    "gpudoctor why-hang 4242 --window 30 --save hang.json",
    "gpudoctor why-hang 4242 --watch --hang-after 300",
]


def command(
    pid: Pid = None,
    window: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            min=0.1,
            max=86400,
            help="How long to look.  [default: 2, or up to 10 if the job is due to move]",
        ),
    ] = None,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the evidence, for `gpudoctor explain`.")
    ] = None,
    keep_watching: Annotated[
        bool, typer.Option("--watch", help="Keep looking until a hang has lasted, then save it.")
    ] = False,
    hang_after: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, help="With --watch: how long a hang must last.")
    ] = 300,
    native: Native = False,
    faulthandler: Faulthandler = False,
    json: Json = False,
) -> None:
    """Say whether a job is hung, who is to blame, and why.

    Nothing is paused or signalled unless a flag asks for it.
    Exit status: 0 progressing, 1 hung, 3 unclear.
    """
    look = look_from(window, native, faulthandler)
    if keep_watching:
        jobs, reports = _watch(pid, look, hang_after)
        save = save or Path(time.strftime("gpudoctor-hang-%Y%m%d-%H%M%S.json"))
    else:
        with status_line() as draw:
            jobs = observe(pid, look, partial(draw, "watching the job") if draw else None)
        reports = [judge(job) for job in jobs]
    report = most_urgent(reports) if reports else _nothing_to_judge(keep_watching)
    try:
        # First, so that a closed pipe cannot cost the evidence; nor may a full disk cost the verdict.
        if save and jobs:
            save_evidence(save, jobs)
            Screen(sys.stderr).print(plain(f"Saved the evidence to {save}"), soft_wrap=True)
    finally:
        print_json(report) if json else print_report(Screen(), report)
    raise typer.Exit(report.exit_status if reports or report.gaps else Exit.OK)


def _watch(pid: int | None, look: Look, hang_after: float) -> Round:
    notes, told = Screen(sys.stderr), None
    for latest in watch(lambda: observe(pid, look), hang_after):
        state = [(report.verdict, report.cause) for report in latest.reports]
        if state != told and latest.reports:
            print_headline(notes, most_urgent(latest.reports))
        told = state
    return latest


def _nothing_to_judge(watched: bool) -> Report:
    if watched:
        return Report(verdict="unclear", headline="the job ended without hanging")
    return Report(verdict="unclear", headline="no training job is running on this node", gaps=unseen_jobs())
