"""`reap` on a terminal: the plan, and then what came of it."""

from collections import defaultdict

from gpudoctor.model.hosts import host_list
from gpudoctor.model.reaping import Reaping, Spared
from gpudoctor.model.wording import count, each_pid, size
from gpudoctor.render.holders import NO_GPU, print_gaps
from gpudoctor.render.terminal import Screen

_OUTCOMES = {
    "terminated": "ended on SIGTERM",
    "killed": "ended on SIGKILL",
    "gone": "had already ended",
    "denied": "could not be signalled",
    "survived": "survived SIGKILL",
    "planned": "may still be there: its node gave no answer",
}
_MOST_HOSTS = 4


def print_plan(screen: Screen, plan: Reaping) -> None:
    if plan.no_gpu and not plan.spared:
        screen.print(NO_GPU)
        return
    if not plan.targets:
        screen.print("Nothing to end.", style="bold")
    else:
        memory = "" if plan.expected_memory is None else f", which should free {size(plan.expected_memory)}"
        screen.print(f"Plan: end {count(len(plan.targets), 'process', 'processes')}{memory}.", style="bold")
    groups = defaultdict(list)
    for target in plan.targets:
        why = f"you named it; {target.reason}" if target.named else target.reason
        groups[target.host, target.name, target.user, why].append(target.pid)
    lines = (
        f"{_on(host)}{each_pid(pids, len(pids))} ({name}, user {user}): {reason}"
        for (host, name, user, reason), pids in groups.items()
    )
    screen.labelled("End", lines)
    _print_spared(screen, plan.spared)
    print_gaps(screen, plan.gaps, answered=bool(plan.targets))


def print_outcome(screen: Screen, plan: Reaping, result: Reaping) -> None:
    ended = sum(not target.left for target in result.targets)
    memory = "" if result.freed_memory is None else f"; {size(result.freed_memory)} came back"
    screen.print()
    screen.print(
        f"{ended} of {count(len(plan.targets), 'process', 'processes')} ended{memory}.", style="bold"
    )
    groups = defaultdict(list)
    for target in result.targets:
        groups[target.host, target.outcome].append(target.pid)
    screen.labelled(
        "Result",
        (f"{_on(host)}{each_pid(pids, len(pids))} {_OUTCOMES[how]}" for (host, how), pids in groups.items()),
    )
    _print_spared(screen, [spared for spared in result.spared if spared not in plan.spared])
    screen.findings(result.findings)
    screen.gaps(gap for gap in result.gaps if gap not in plan.gaps)


def _print_spared(screen: Screen, spared: list[Spared]) -> None:
    settled = [one for one in spared if one.host and not one.command]
    if len(hosts := {one.host or "" for one in settled}) > _MOST_HOSTS:
        total = count(len(settled), "process", "processes")
        screen.labelled("Spared", [f"{total} on {host_list(hosts)}; --json says why"])
        spared = [one for one in spared if one.command]
    groups = defaultdict(list)
    for one in spared:
        groups[one.host, one.name, one.reason, one.command].append(one.pid)
    for number, ((host, name, reason, command), pids) in enumerate(groups.items()):
        named = f" ({name})" if name else ""
        line = f"{_on(host)}{each_pid(pids, len(pids))}{named}: {reason}" + (
            ". To end it:" if command else ""
        )
        screen.labelled("" if number else "Spared", [line])
        if command:
            screen.command(command)


def _on(host: str | None) -> str:
    return f"{host}: " if host else ""
