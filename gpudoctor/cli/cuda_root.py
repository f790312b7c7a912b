import os
import sys
from typing import Annotated

import typer

from gpudoctor.act.toolkit_environment import prepare_environment
from gpudoctor.cli.options.common import Json
from gpudoctor.collect.node.toolkit import survey_cuda
from gpudoctor.diagnose.cuda.choose import judge_cuda
from gpudoctor.model.errors import UserError
from gpudoctor.model.findings import Exit
from gpudoctor.model.toolkit import CudaReport
from gpudoctor.render.json import print_json
from gpudoctor.render.terminal import Screen
from gpudoctor.render.toolkit import export_lines, print_cuda_report

EXAMPLES = [
    "gpudoctor cuda-root --python .venv/bin/python",
    'eval "$(gpudoctor cuda-root --export)"',
    'ls "$(gpudoctor cuda-root --print)/include"',
]


def command(
    python: Annotated[
        str | None,
        typer.Option(
            metavar="PATH", help="The Python whose torch and wheels count. Default: the one on PATH."
        ),
    ] = None,
    bare: Annotated[bool, typer.Option("--print", help="Print only the toolkit's root.")] = False,
    export: Annotated[
        bool, typer.Option("--export", help="Print lines for sh, bash, zsh or fish that select the toolkit.")
    ] = False,
    json: Json = False,
) -> None:
    """Find the CUDA toolkit, and check that it fits.

    Lists every toolkit, chooses one, shows which torch, CMake and CuPy would each pick, and compares
    it with torch, the driver and the GPUs.
    """
    if bare + export + json > 1:
        raise UserError("--print, --export and --json exclude each other", "give one of them")
    report = judge_cuda(survey_cuda(python, toolkits_only=bare or export))
    if bare or export:
        raise typer.Exit(_answer_a_script(report, export))
    if json:
        print_json(report)
    else:
        print_cuda_report(Screen(), report)
    raise typer.Exit(report.exit_status)


def _answer_a_script(report: CudaReport, export: bool) -> Exit:
    """Succeeds whenever there is an answer, so that `set -e` survives the faults that it cures."""
    errors = Screen(sys.stderr)
    errors.gaps(report.gaps)
    if not (toolkit := report.chosen):
        errors.findings(report.findings)
        return report.exit_status
    for finding in report.findings:
        if finding.severity == "error" and finding.code != "cuda-pick-broken":
            errors.labelled("Note", [finding.summary])
    lines = export_lines(prepare_environment(toolkit, os.environ)) if export else [toolkit.root]
    sys.stdout.buffer.writelines(os.fsencode(line) + b"\n" for line in lines)
    return Exit.OK
