"""Merged stacks in the terminal."""

import re

from rich.text import Text

from gpudoctor.model.hosts import host_list
from gpudoctor.model.merged_stacks import MergedStacks, StackGroup
from gpudoctor.model.stacks import Frame
from gpudoctor.model.wording import count, listing, rank_list, ranks_in_sight
from gpudoctor.render.terminal import Screen, plain

_INSTALLED = re.compile(r".*/(?:(?:site|dist)-packages|lib(?:64)?/python[\d.]+)/")
_NOUNS = {"dataloader-worker": "worker", "compile-worker": "compile worker", "other": "child"}


def print_stacks(screen: Screen, stacks: MergedStacks, show_idle: bool) -> None:
    ranks = ranks_in_sight(stacks.ranks_seen, stacks.world_size)
    screen.print(plain(f"saw {ranks or count(stacks.ranks_seen, 'process', 'processes')}"))
    several_hosts = len({host for group in stacks.groups for host in group.hosts}) > 1
    for group in stacks.groups:
        if show_idle or not group.idle:
            screen.print()
            pids = f"  pid {listing(group.pids, 3)}" if group.pids and len(group.hosts) < 2 else ""
            pids += f"  on {host_list(group.hosts)}" if several_hosts else ""
            code = f"  [{group.code}]" if group.code else ""
            screen.hanging(
                Text(), Text.assemble(plain(title_of(group, stacks), "bold"), plain(pids + code, "dim"))
            )
            for frame in group.frames:
                style = "dim" if frame.native or _INSTALLED.match(frame.file) else ""
                screen.print(plain(f"    {frame_text(frame)}", style), soft_wrap=True)
    if not show_idle and (folded := sum(group.thread_count for group in stacks.groups if group.idle)):
        screen.print()
        screen.print(plain(f"{count(folded, 'idle thread')} folded away; --all shows them", "dim"))
    screen.gaps(stacks.gaps)


def title_of(group: StackGroup, stacks: MergedStacks) -> str:
    owner = rank_list(group.ranks) if group.ranks else group.role
    if group.ranks and stacks.world_size == 1:  # Whoever runs a plain script has no ranks in mind.
        owner = "the process"
    if group.ranks and group.role != "rank":
        noun = _NOUNS.get(group.role, group.role)
        owner = f"{count(group.thread_count, noun, 'children' if noun == 'child' else None)} of {owner}"
    return owner if group.thread == "main" else f"thread {group.thread} in {owner}"


def frame_text(frame: Frame) -> str:
    file = frame.file.rpartition("/")[2] if frame.native else _INSTALLED.sub("", frame.file)
    return f"{frame.function} ({file}{f':{frame.line}' if frame.line else ''})"
