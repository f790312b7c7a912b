"""The jobs of one folder, with a line for each."""

from rich.table import Table
from rich.text import Text

from gpudoctor.model.report import Report, Survey
from gpudoctor.model.wording import count
from gpudoctor.render.report import verdict_style, verdict_word
from gpudoctor.render.terminal import Screen, plain


def print_survey(screen: Screen, report: Report, survey: Survey) -> None:
    screen.print(plain(survey.headline, "bold"))
    screen.print()
    jobs = {one.job: one for one in (report, *report.other_jobs)}
    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in ("JOB", "VERDICT", "CAUSE", "NODE", "WHAT HAPPENED"):
        table.add_column(heading, overflow="fold")
    for name in survey.order:
        job = jobs[name]
        table.add_row(
            plain(name),
            Text(verdict_word(job).upper(), verdict_style(job)),
            plain(job.cause or "-"),
            plain(survey.nodes.get(name, "-")),
            plain(_what_happened(job)),
        )
    screen.print(table)
    screen.print()
    repeated = survey.repeated_causes | survey.repeated_nodes
    screen.labelled("Repeated", [f"{what}: {count(times, 'job')}" for what, times in repeated.items()])
    screen.labelled("Next", ["For the whole report on one job, pass only its files."])
    screen.gaps(report.gaps)


def _what_happened(job: Report) -> str:
    """Where the program's own line is known, the error's words say more than the cause's title."""
    if job.verdict == "failed" and job.chain and job.chain[-1].file:
        return f"{job.chain[-1].who} {job.chain[-1].doing}"
    return job.headline
