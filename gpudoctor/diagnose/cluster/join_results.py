"""Put the nodes' answers to `fds`, `reap` and `check` together, each item marked with its host."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from msgspec.structs import replace

from gpudoctor.model.checkup import Check, Checkup
from gpudoctor.model.cluster import Answer, Answers
from gpudoctor.model.findings import Finding, Gap, Result
from gpudoctor.model.gpus import DriverState, total_memory
from gpudoctor.model.holders import Holders
from gpudoctor.model.hosts import gap_group, host_list
from gpudoctor.model.reaping import Reaping

NodeResult = TypeVar("NodeResult", bound=Result)
# Turns a host and a command that is meant for it into one that can be typed here.
ByHand = Callable[[str, str], str]


def fold_gaps(gaps: Iterable[tuple[str, Gap]]) -> list[Gap]:
    """One gap for all the nodes that have one like it. A gap with an empty `what` is the whole node."""
    alike: dict[Hashable, list[tuple[str, Gap]]] = defaultdict(list)
    for host, gap in gaps:
        alike[gap_group(host, gap)].append((host, gap))
    return [gap for group in alike.values() for gap in _folded(group)]


def _folded(group: list[tuple[str, Gap]]) -> list[Gap]:
    first_host, first = group[0]
    hosts = {host for host, _ in group}
    if len(hosts) == 1:
        return [_on(first_host, gap) for _, gap in group]
    if all(gap.what == first.what for _, gap in group):
        return [_on(host_list(hosts), first)]
    return [_on(f"{first_host}, and the like on {host_list(hosts - {first_host})}", first)]


def _on(where: str, gap: Gap) -> Gap:
    return replace(gap, what=f"{gap.what} on {where}" if gap.what else where)


def silent_gaps(answers: Answers[Answer]) -> list[Gap]:
    return fold_gaps(answers.silent.items())


def gaps_of(answers: Answers[Answer], gaps: Callable[[Answer], list[Gap]]) -> list[Gap]:
    own = ((host, gap) for host, answer in answers.by_host.items() for gap in gaps(answer))
    return silent_gaps(answers) + fold_gaps(own)


def join_holders(answers: Answers[Holders], by_hand: ByHand) -> Holders:
    joined = _with_findings_and_gaps(Holders(), answers, by_hand)
    for host, found in answers.by_host.items():
        joined.holders += (replace(one, host=host) for one in found.holders)
        joined.possible_holders += (replace(one, host=host) for one in found.possible_holders)
        joined.gpus += (replace(one, host=host) for one in found.gpus)
        joined.uninspected += found.uninspected
    results = answers.by_host.values()
    joined.devices = sorted({device for found in results for device in found.devices})
    joined.nvml = _worst_state([found.nvml for found in results if not found.no_gpu])
    joined.blind = any(found.incomplete for found in results)
    joined.silent_hosts = list(answers.silent)
    return joined


def _worst_state(states: list[DriverState]) -> DriverState:
    """The first failure of NVML on any node; failing that, whether any node has it."""
    for state in states:
        if state not in ("ok", "absent"):
            return state
    return "ok" if "ok" in states else "absent"


def join_reapings(answers: Answers[Reaping], by_hand: ByHand) -> Reaping:
    joined = _with_findings_and_gaps(Reaping(), answers, by_hand)
    for host, part in answers.by_host.items():
        joined.targets += (replace(one, host=host) for one in part.targets)
        joined.spared += (
            replace(one, host=host, command=one.command and by_hand(host, one.command)) for one in part.spared
        )
    parts = answers.by_host.values()
    joined.expected_memory = _total([part.expected_memory for part in parts if part.targets])
    joined.freed_memory = _total([part.freed_memory for part in parts if part.targets])
    joined.blind = any(part.blind for part in parts)
    joined.no_gpu = not answers.silent and all(part.no_gpu for part in parts)
    joined.silent_hosts = list(answers.silent)
    return joined


def join_checkups(answers: Answers[Checkup], by_hand: ByHand) -> Checkup:
    joined = _with_findings_and_gaps(Checkup(), answers, by_hand)
    for host, gap in answers.silent.items():
        joined.checks.append(replace(Check.of("node", "", gaps=[replace(gap, what=host)]), host=host))
    for host, checkup in answers.by_host.items():
        joined.checks += (
            replace(
                check,
                host=host,
                command=check.command and by_hand(host, check.command),
                findings=[_placed(finding, host, by_hand) for finding in check.findings],
            )
            for check in checkup.checks
        )
    return joined


def _with_findings_and_gaps(joined: NodeResult, answers: Answers[NodeResult], by_hand: ByHand) -> NodeResult:
    joined.gaps = gaps_of(answers, lambda result: result.gaps)
    for host, result in answers.by_host.items():
        joined.findings += (_placed(finding, host, by_hand) for finding in result.findings)
    return joined


def _placed(finding: Finding, host: str, by_hand: ByHand) -> Finding:
    return replace(finding, host=host, commands=[by_hand(host, command) for command in finding.commands])


def _total(amounts: Sequence[int | None]) -> int | None:
    return total_memory(amounts) if amounts else None
