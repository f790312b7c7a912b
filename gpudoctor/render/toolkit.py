"""`cuda-root` for people, and for their shells."""

import re

from rich.text import Text

from gpudoctor.model.toolkit import BuildEnvironment, CudaReport, Pick, Python, Toolkit
from gpudoctor.model.wording import listing
from gpudoctor.render.terminal import Screen, plain

_SOURCES = {"PATH": "nvcc on PATH", "default": "default path", "system": "system path"}


def print_cuda_report(screen: Screen, report: CudaReport) -> None:
    if toolkit := report.chosen:
        screen.hanging(Text(f"{_version(toolkit)}  ", "bold green"), plain(toolkit.root, "bold"))
        screen.labelled("Why", filter(None, [report.reason]))
        screen.labelled("nvcc", filter(None, [toolkit.compiler]))
    else:
        screen.print(Text("No usable CUDA toolkit found", "bold red"))
    for candidate in report.candidates:
        screen.print()
        screen.labelled("Chosen" if candidate is toolkit else "Found", _describe(candidate))
    screen.print()
    for pick in report.picks:
        screen.labelled(
            pick.tool, [_pick(pick, report.python)], "yellow" if pick.problem and pick.matters else ""
        )
    screen.print()
    screen.labelled("Python", [_python(report.python)])
    screen.labelled("Driver", [_driver(report)])
    screen.gaps(report.gaps)
    screen.findings(report.findings)


def export_lines(environment: BuildEnvironment) -> list[str]:
    lines = [f"export {name}={_quote(value)}" for name, value in environment.variables.items()]
    if environment.first_on_path:
        lines.append(f'export PATH={_quote(environment.first_on_path)}:"$PATH"')
    return lines


def _quote(text: str) -> str:
    """One quoting for sh, zsh and fish. `shlex.quote` will not do: fish reads backslashes inside quotes."""
    if re.fullmatch(r"[\w/.:+-]+", text, re.ASCII):
        return text
    return "'" + re.sub(r"['\\]", r"'\\\g<0>'", text) + "'"


def _version(toolkit: Toolkit) -> str:
    return f"CUDA {toolkit.version or '(version unknown)'}"


def _describe(toolkit: Toolkit) -> list[str]:
    parts = {
        "compiler": toolkit.compiler,
        "headers": toolkit.headers,
        "link libraries": toolkit.link_libraries,
        "CUPTI": toolkit.cupti,
    }
    has = listing(name for name, path in parts.items() if path)
    lacks = listing(name for name, path in parts.items() if not path)
    sources = ", ".join(_SOURCES.get(source, source) for source in toolkit.found_by)
    return [
        toolkit.root,
        f"{_version(toolkit)}, {toolkit.layout} layout; found by {sources}",
        "; ".join(filter(None, [has and f"has {has}", lacks and f"lacks {lacks}"])),
    ]


def _pick(pick: Pick, python: Python | None) -> str:
    absent = not pick.matters
    notes = [
        _SOURCES.get(pick.via, pick.via) if pick.via else "",
        "CuPy is not installed" if absent and python else "",
    ]
    detail = "; ".join(filter(None, notes))
    verdict = ", which cannot work" if pick.path and pick.problem and not absent else ""
    return f"would pick {pick.path or 'nothing'}{verdict}" + (f" ({detail})" if detail else "")


def _python(python: Python | None) -> str:
    if not python:
        return "not seen; name one with --python"
    if not python.torch:
        return f"{python.path} has no torch"
    build = f"for CUDA {python.torch.cuda}" if python.torch.cuda else "without CUDA"
    return f"{python.path} has torch {python.torch.version}, built {build}"


def _driver(report: CudaReport) -> str:
    if not (driver := report.driver):
        return "none found, so nothing was compared with it"
    parts = [
        driver.version or "version unknown",
        f"runs CUDA up to {driver.cuda}" if driver.cuda else "",
        listing(f"{name} ({architecture})" for name, architecture in driver.architectures.items()),
    ]
    return "; ".join(filter(None, parts))
