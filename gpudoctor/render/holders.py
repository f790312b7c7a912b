"""`fds` on a terminal: each GPU, and under it its holders as a tree."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from gpudoctor.model.holders import GpuUse, Holder, Holders
from gpudoctor.model.process import Role
from gpudoctor.model.wording import count, duration, ranges, size
from gpudoctor.render.terminal import Screen, harmless, plain, unicode_ok

NO_GPU = "No GPU devices were found on this machine."

_ROLES: dict[Role, str] = {
    "dataloader-worker": "DataLoader worker",
    "compile-worker": "compile worker",
    "system-daemon": "system daemon",
}
_HEADINGS = ("PID", "USER", "ROLE", "DEVICES", "MEMORY", "AGE", "JOB")
_STYLES = {"orphan": "red", "doubtful": "yellow"}
_LEAST_COMMAND = 24
_DEEPEST = 6


def print_holders(screen: Screen, result: Holders) -> None:
    if result.no_gpu:
        screen.print(NO_GPU)
        return
    by_gpu: dict[int | None, list[Holder]] = defaultdict(list)
    shown = [gpu.index for gpu in result.gpus]
    for holder in result.holders:
        by_gpu[shown[0] if len(shown) == 1 else holder.gpu if holder.gpu in shown else None].append(holder)
    trees = {gpu: list(_tree(holders)) for gpu, holders in by_gpu.items()}
    table = _Table(screen, [row for tree in trees.values() for row in tree])
    for gpu in result.gpus:
        elsewhere = sum(gpu.device in holder.devices for holder in result.holders)
        idle = (
            f"open in {count(elsewhere, 'process', 'processes')} listed elsewhere"
            if elsewhere
            else "no holders"
        )
        screen.hanging(Text(), _heading(gpu, "" if gpu.index in trees else idle))
        table.print(trees.get(gpu.index, []))
    if None in trees:
        screen.print("On several GPUs, or on other devices" if shown else "Holders", style="bold")
        table.print(trees[None])
    elif not shown:
        screen.print("No process that can be seen holds these devices.")
    for stuck in result.possible_holders:
        where = f" (in {stuck.waits_on})" if stuck.waits_on else ""
        screen.labelled("Possibly", [f"pid {stuck.pid} {stuck.name}: stuck in exit{where}, files unseen"])
    screen.findings(result.findings)
    if result.gaps:
        screen.print()
        screen.gaps(result.gaps)


def role_name(role: Role, rank: int | None = None) -> str:
    return f"rank {rank}" if role == "rank" and rank is not None else _ROLES.get(role, role)


class _Table:
    """Columns as wide as their contents. The command takes the rest, or a line of its own."""

    def __init__(self, screen: Screen, rows: Sequence[tuple[str, Holder]]) -> None:
        self._screen = screen
        columns = zip(*(_cells(*row) for row in rows), strict=True)
        self._widths = [
            max(map(cell_len, (heading, *column))) if any(column) else 0
            for heading, column in zip(_HEADINGS, columns, strict=False)
        ]
        self._room = screen.width - 2 - sum(width + 2 for width in self._widths if width)

    def print(self, rows: Sequence[tuple[str, Holder]]) -> None:
        if not rows:
            return
        inline = self._room >= _LEAST_COMMAND
        lines = Text.assemble((self._line(_HEADINGS, "COMMAND" if inline else ""), "dim"))
        for branch, holder in rows:
            command = _command(holder)
            lines.append(
                "\n" + self._line(_cells(branch, holder), command if inline else ""),
                _STYLES.get(holder.standing),
            )
            below = [] if inline else [command]
            below += [", ".join(holder.notes)] if holder.notes else []
            for extra in below:
                lines.append(
                    "\n" + _cut(" " * (self._widths[0] + 4) + harmless(extra), self._screen.width), "dim"
                )
        self._screen.print(lines, soft_wrap=True)

    def _line(self, cells: Sequence[str], command: str) -> str:
        padded = [
            set_cell_size(cell, width) for cell, width in zip(cells, self._widths, strict=True) if width
        ]
        return "  ".join(["", *padded, _cut(command, self._room) if command else ""]).rstrip()


def _heading(gpu: GpuUse, remark: str) -> Text:
    memory = "memory in use unknown"
    if gpu.memory_used is not None:
        total = f" of {size(gpu.memory_total)}" if gpu.memory_total else ""
        memory = f"{size(gpu.memory_used)}{total} in use"
    words = "  ".join(filter(None, [gpu.device, gpu.name, memory]))
    return Text.assemble(
        (f"GPU {gpu.index}  ", "bold"), plain(words), (f"; {remark}" if remark else "", "dim")
    )


def _tree(holders: list[Holder]) -> Iterator[tuple[str, Holder]]:
    """Each holder after its parent, with the branch to draw before it."""
    pids = {holder.pid for holder in holders}
    children: dict[int | None, list[Holder]] = defaultdict(list)
    for holder in reversed(holders):
        children[holder.parent if holder.parent in pids else None].append(holder)
    corner = "└ " if unicode_ok() else "`-"
    stack = [(0, holder) for holder in children[None]]
    while stack:
        depth, holder = stack.pop()
        yield "  " * (min(depth, _DEEPEST) - 1) + corner if depth else "", holder
        stack += ((depth + 1, child) for child in children[holder.pid])


def _cells(branch: str, holder: Holder) -> list[str]:
    mark = {"orphan": "orphan ", "doubtful": "left-over? "}.get(holder.standing, "")
    job = holder.slurm_job or holder.container or ""
    cells = (
        f"{branch}{holder.pid}",
        _cut(holder.user or "?", 12),
        mark + role_name(holder.role, holder.rank),
        _devices(holder),
        size(holder.memory) if holder.contexts else "",
        "?" if holder.age_seconds is None else duration(holder.age_seconds),
        job,
    )
    return [harmless(cell) for cell in cells]


def _devices(holder: Holder) -> str:
    """`0-7,ctl,uvm fd`: the nodes without their common prefix, and how they are held."""
    names = [device.removeprefix("/dev/").removeprefix("nvidia").lstrip("-") for device in holder.devices]
    numbers = ranges(int(name) for name in names if name.isdecimal()).replace(" ", "")
    others = dict.fromkeys(
        "caps" if name.startswith("caps") else name for name in names if not name.isdecimal()
    )
    how = {"fd": "fd", "mapping": "mapping only", "path": "O_PATH only", None: "(from NVML)"}[holder.access]
    return f"{_cut(','.join(filter(None, [numbers, *others])), 24)} {how}".strip()


def _command(holder: Holder) -> str:
    program, space, rest = holder.command.partition(" ")
    return harmless((os.path.basename(program) if program.startswith("/") else program) + space + rest[:500])


def _cut(text: str, width: int) -> str:
    return text if cell_len(text) <= width else set_cell_size(text, width - 3) + "..."
