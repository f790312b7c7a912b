"""`contexts` on a terminal: a grid of each process's memory on each GPU."""

from rich.text import Text

from gpudoctor.model.contexts import Contexts, Row
from gpudoctor.render.holders import role_name
from gpudoctor.render.terminal import Screen, plain

_CELL_WIDTH = 7


def print_contexts(screen: Screen, result: Contexts) -> None:
    if result.processes:
        _print_grid(screen, result)
    elif not result.complete:
        screen.print("Cannot tell which processes have CUDA contexts.")
    else:
        screen.print(
            "No CUDA context was found." if result.gpus else "No NVIDIA GPU was found on this machine."
        )
    screen.findings(result.findings)
    screen.gaps(result.gaps)


def _print_grid(screen: Screen, result: Contexts) -> None:
    labels = [plain(_label(row)) for row in result.processes]
    width = max(label.cell_len for label in labels) + 1
    fitting = max(1, (screen.width - width) // _CELL_WIDTH)
    for start in range(0, len(result.gpus), fitting):
        gpus = result.gpus[start : start + fitting]
        heading = "".join(f"{f'GPU {gpu}':>{_CELL_WIDTH - 1}} " for gpu in gpus)
        screen.print(Text(f"{'GiB':{width}}{heading}".rstrip(), "bold"))
        for label, row in zip(labels, result.processes, strict=True):
            line = Text.assemble(label, " " * (width - label.cell_len), *(_cell(row, gpu) for gpu in gpus))
            line.rstrip()
            screen.print(line)
    strays = any(cell.stray for row in result.processes for cell in row.contexts)
    screen.print("! marks a stray context." if strays else "No stray context was seen.", style="dim")


def _label(row: Row) -> str:
    who = role_name(row.role, row.rank) if row.role == "rank" else row.name
    return f"{f'{row.host} ' if row.host else ''}{who}, pid {row.pid}"


def _cell(row: Row, gpu: int) -> Text:
    cell = next((cell for cell in row.contexts if cell.gpu == gpu), None)
    if cell is None:
        return Text(f"{'.':>{_CELL_WIDTH - 1}} ", "dim")
    amount = "?" if cell.memory is None else f"{cell.memory / 2**30:.1f}"
    return Text(f"{amount:>{_CELL_WIDTH - 1}}{'!' if cell.stray else ' '}", "bold red" if cell.stray else "")
