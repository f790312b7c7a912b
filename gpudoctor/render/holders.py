"""`fds` on a terminal: each GPU, and under it its holders as a tree."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from gpudoctor.model.findings import Gap
from gpudoctor.model.gpus import NO_NVML
from gpudoctor.model.holders import OUTSIDE_CONTAINER, GpuUse, Holder, Holders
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
_USUAL_GAPS = {NO_NVML: "GPU memory (no NVML)", OUTSIDE_CONTAINER: OUTSIDE_CONTAINER.what}
_WEAK_ACCESS = {"mapping": "mapped only", "path": "O_PATH only", None: "listed by NVML"}
_WIDEST_DEVICES = 24
_LEAST_COMMAND = 24
_DEEPEST = 6


def print_holders(screen: Screen, result: Holders, *, filtered: bool = False) -> None:
    """`filtered` says that holders may have been left out, by user or by device."""
    if result.no_gpu:
        screen.print(NO_GPU)
        return
    by_gpu: dict[int | None, list[Holder]] = defaultdict(list)
    shown = [gpu.index for gpu in result.gpus]
    for holder in result.holders:
        by_gpu[_listed_under(holder, shown)].append(holder)
    trees = {gpu: list(_tree(holders)) for gpu, holders in by_gpu.items()}
    table = _Table(screen, [row for tree in trees.values() for row in tree])
    for gpu in result.gpus:
        elsewhere = sum(gpu.device in holder.devices for holder in result.holders)
        idle = (
            f"open in {count(elsewhere, 'process', 'processes')} listed elsewhere"
            if elsewhere
            else no_holder(filtered)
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
        print_gaps(screen, result.gaps, answered=any(holder.orphan for holder in result.holders))


def print_gaps(screen: Screen, gaps: Sequence[Gap], answered: bool) -> None:
    """Print what was not seen. Once there is an answer, what is the same at every call takes one line."""
    usual = [gap for gap in gaps if answered and gap in _USUAL_GAPS]
    screen.gaps(gap for gap in gaps if gap not in usual)
    if usual:
        screen.labelled("Not seen", ["; ".join(_USUAL_GAPS[gap] for gap in usual)], "dim")


def _listed_under(holder: Holder, shown: Sequence[int]) -> int | None:
    if len(shown) == 1:
        return shown[0]
    return holder.gpu if holder.gpu in shown else None


def no_holder(filtered: bool) -> str:
    return "no holder matches" if filtered else "no holder seen"


def role_name(role: Role, rank: int | None = None) -> str:
    return f"rank {rank}" if role == "rank" and rank is not None else _ROLES.get(role, role)


class _Table:
    """Columns as wide as their contents. What does not fit goes on a line below, the command first."""

    def __init__(self, screen: Screen, rows: Sequence[tuple[str, Holder]]) -> None:
        self._screen = screen
        cells = [_cells(*row) for row in rows]
        self._widths = {
            heading: max(cell_len(heading), *(cell_len(row[heading]) for row in cells))
            for heading in _HEADINGS
            if any(row[heading] for row in cells)
        }
        for heading in ("JOB", "DEVICES"):
            if self._room() < -2:
                self._widths.pop(heading, None)
        self._inline = self._room() >= _LEAST_COMMAND

    def print(self, rows: Sequence[tuple[str, Holder]]) -> None:
        if not rows:
            return
        lines = [Text(self._line({heading: heading for heading in _HEADINGS}, "COMMAND"), "dim")]
        indent, previous = " " * (self._widths["PID"] + 4), None
        for branch, holder in rows:
            cells, command = _cells(branch, holder), _command(holder)
            lines.append(Text(self._line(cells, command), _STYLES.get(holder.standing, "")))
            below = [
                f"{name.lower()} {cell}" for name, cell in cells.items() if cell and name not in self._widths
            ]
            below += holder.notes + ([] if self._inline else [command])
            if below and (holder.notes or not branch or below != previous):
                lines.append(Text(_cut(indent + "; ".join(below), self._screen.width), "dim"))
            previous = below
        self._screen.print(Text("\n").join(lines), soft_wrap=True)

    def _room(self) -> int:
        return self._screen.width - 2 - sum(width + 2 for width in self._widths.values())

    def _line(self, cells: dict[str, str], command: str) -> str:
        padded = [set_cell_size(cells[heading], width) for heading, width in self._widths.items()]
        return "  ".join(["", *padded, _cut(command, self._room()) if self._inline else ""]).rstrip()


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


def _cells(branch: str, holder: Holder) -> dict[str, str]:
    role = role_name(holder.role, holder.rank)
    if holder.orphan:
        role = role.replace("worker", "orphan")
    elif holder.standing == "doubtful":
        role = "left over?" if holder.role == "other" else f"{role}, left over?"
    job = holder.slurm_job or holder.container or ""
    cells = (
        f"{branch}{holder.pid}",
        _cut(holder.user or "?", 12),
        role,
        _devices(holder),
        size(holder.memory) if holder.contexts else "",
        "?" if holder.age_seconds is None else duration(holder.age_seconds),
        job,
    )
    return dict(zip(_HEADINGS, map(harmless, cells), strict=True))


def _devices(holder: Holder) -> str:
    """Such as `nvidia0, nvidiactl` or `nvidia[0-7] and 3 more`, and how they are held if not by a descriptor."""
    names = _device_names(holder.devices)
    text = ", ".join(names)
    if len(names) > 1 and cell_len(text) > _WIDEST_DEVICES:
        text = f"{names[0]} and {len(names) - 1} more"
    text = _cut(text, _WIDEST_DEVICES)
    if holder.access == "fd":
        return text
    return f"{text} ({_WEAK_ACCESS[holder.access]})".strip()


def _device_names(devices: Sequence[str]) -> list[str]:
    """Their names below /dev, with the numbered GPUs first and as one."""
    names = [device.removeprefix("/dev/") for device in devices]
    gpus = [name for name in names if re.fullmatch(r"nvidia[0-9]+", name)]
    if len(gpus) > 1:
        numbers = ranges(int(name.removeprefix("nvidia")) for name in gpus).replace(" ", "")
        return [f"nvidia[{numbers}]", *(name for name in names if name not in gpus)]
    return names


def _command(holder: Holder) -> str:
    program, space, rest = holder.command.partition(" ")
    return harmless((os.path.basename(program) if program.startswith("/") else program) + space + rest[:500])


def _cut(text: str, width: int) -> str:
    return text if cell_len(text) <= width else set_cell_size(text, width - 3) + "..."
