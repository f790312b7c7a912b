"""Put the nodes' answers to `fds`, `reap` and `check` together, each item marked with its host."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from msgspec.structs import replace

from gpudoctor.model.checkup import Check, Checkup
from gpudoctor.model.cluster import Answer, Answers
from gpudoctor.model.findings import Exit, Finding, Gap, Result
from gpudoctor.model.holders import Holders
from gpudoctor.model.hosts import host_list, likeness
from gpudoctor.model.reaping import Reaping

NodeResult = TypeVar("NodeResult", bound=Result)
# Turns a host and a command that is meant for it into one that can be typed here.
ByHand = Callable[[str, str], str]


def fold_gaps(gaps: Iterable[tuple[str, Gap]]) -> list[Gap]:
    """One gap for all the nodes that have one like it. A gap in nothing particular is the whole node."""
    alike: dict[str, list[tuple[str, Gap]]] = defaultdict(list)
    for host, gap in gaps:
        alike[likeness(host, f"{gap.what}|{gap.why}|{gap.fix}")].append((host, gap))
    folded: list[Gap] = []
    for group in alike.values():
        (host, gap), hosts = group[0], host_list(host for host, _ in group)
        if len({host for host, _ in group}) == 1:
            folded += (replace(one, what=f"{one.what} on {host}" if one.what else host) for _, one in group)
        elif not gap.what:
            folded.append(replace(gap, what=hosts))
        elif all(other.what == gap.what for _, other in group):
            folded.append(replace(gap, what=f"{gap.what} on {hosts}"))
        else:
            others = host_list(other for other, _ in group if other != host)
            folded.append(replace(gap, what=f"{gap.what} on {host}, and the like on {others}"))
    return folded


def silent_gaps(answers: Answers[Answer]) -> list[Gap]:
    return fold_gaps(answers.silent.items())


def gaps_of(answers: Answers[Answer], gaps: Callable[[Answer], list[Gap]]) -> list[Gap]:
    own = ((host, gap) for host, answer in answers.by_host.items() for gap in gaps(answer))
    return silent_gaps(answers) + fold_gaps(own)


def join_holders(answers: Answers[Holders], by_hand: ByHand) -> Holders:
    joined = _begun(Holders(), answers, by_hand)
    for host, found in answers.by_host.items():
        joined.holders += (replace(one, host=host) for one in found.holders)
        joined.possible_holders += (replace(one, host=host) for one in found.possible_holders)
        joined.gpus += (replace(one, host=host) for one in found.gpus)
        joined.uninspected += found.uninspected
    results = answers.by_host.values()
    joined.devices = sorted({device for found in results for device in found.devices})
    states = (found.nvml for found in results if not found.no_gpu)
    joined.nvml = max(
        states, key=lambda state: (state not in ("ok", "absent"), state == "ok"), default="absent"
    )
    joined.blind = any(replace(found, findings=[]).exit_status == Exit.UNCLEAR for found in results)
    joined.silent_hosts = list(answers.silent)
    return joined


def join_reapings(answers: Answers[Reaping], by_hand: ByHand) -> Reaping:
    joined = _begun(Reaping(), answers, by_hand)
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
    joined = _begun(Checkup(), answers, by_hand)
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


def _begun(joined: NodeResult, answers: Answers[NodeResult], by_hand: ByHand) -> NodeResult:
    joined.gaps = gaps_of(answers, lambda result: result.gaps)
    for host, result in answers.by_host.items():
        joined.findings += (_placed(finding, host, by_hand) for finding in result.findings)
    return joined


def _placed(finding: Finding, host: str, by_hand: ByHand) -> Finding:
    return replace(finding, host=host, commands=[by_hand(host, command) for command in finding.commands])


def _total(amounts: Sequence[int | None]) -> int | None:
    return None if None in amounts or not amounts else sum(filter(None, amounts))
