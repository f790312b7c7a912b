"""`fds` and `check` for many nodes: what is wrong in full, and what is alike in one line."""

from collections import defaultdict
from collections.abc import Hashable

from msgspec.structs import replace

from gpudoctor.model.checkup import Check, Checkup
from gpudoctor.model.findings import Finding
from gpudoctor.model.holders import Holders
from gpudoctor.model.hosts import host_list
from gpudoctor.model.wording import count, size
from gpudoctor.render.checkup import print_checkup
from gpudoctor.render.holders import no_holder, print_holders
from gpudoctor.render.terminal import Screen, plain

_MOST_TABLES = 4
_WORST_FIRST = ("problem", "unknown", "note", "ok")


def print_holders_by_node(
    screen: Screen, by_host: dict[str, Holders], joined: Holders, *, filtered: bool = False
) -> None:
    troubled = list(dict.fromkeys(finding.host or "" for finding in joined.findings))
    in_full = list(by_host) if len(by_host) <= _MOST_TABLES else troubled[:_MOST_TABLES]
    for host in in_full:
        screen.print(plain(host, "bold underline"))
        print_holders(screen, replace(by_host[host], findings=[], gaps=[]), filtered=filtered)
        screen.print()
    alike: dict[str, list[str]] = defaultdict(list)
    for host in (host for host in by_host if host not in in_full):
        alike[_outline(by_host[host], filtered)].append(host)
    for outline, hosts in alike.items():
        used = [gpu.memory_used for host in hosts for gpu in by_host[host].gpus]
        memory = f"; {size(sum(filter(None, used)))} in use in all" if used and None not in used else ""
        screen.hanging(plain(f"{host_list(hosts)}  ", "bold"), plain(outline + memory))
    screen.findings(_folded(joined.findings))
    screen.gaps(joined.gaps)


def print_checkup_by_node(screen: Screen, joined: Checkup) -> None:
    alike: dict[Hashable, list[Check]] = defaultdict(list)
    for check in joined.checks:
        alike[check.name if check.status == "ok" else check.group].append(check)
    names = list(dict.fromkeys(check.name for check in joined.checks))
    lines = [replace(checks[0], summary=_summary(checks)) for checks in alike.values()]
    lines.sort(key=lambda line: (names.index(line.name), _WORST_FIRST.index(line.status)))
    print_checkup(screen, Checkup(checks=lines))
    told = {gap.why for check in joined.checks for gap in check.gaps}
    screen.gaps(gap for gap in joined.gaps if gap.why not in told)


def _summary(checks: list[Check]) -> str:
    first, hosts = checks[0], host_list(check.host or "" for check in checks)
    if all(check.summary == first.summary for check in checks):
        return f"{hosts}: {first.summary.removeprefix(f'{hosts}: ')}"
    return (
        hosts
        if first.status == "ok"
        else f"{hosts} (e.g. {first.host}): {first.summary.removeprefix(f'{first.host}: ')}"
    )


def _outline(found: Holders, filtered: bool) -> str:
    if found.no_gpu:
        return "no GPU"
    held = "with holders" if found.holders else no_holder(filtered)
    trouble = "with orphans" if any(holder.orphan for holder in found.holders) else held
    return f"{count(len(found.gpus), 'GPU')} each, {trouble}"


def _folded(findings: list[Finding]) -> list[Finding]:
    by_code: dict[str, list[Finding]] = defaultdict(list)
    for finding in findings:
        by_code[finding.code].append(finding)
    folded = []
    for alike in by_code.values():
        if len({finding.host for finding in alike}) <= _MOST_TABLES:
            folded += alike
        else:
            also = (
                f"the same was found on {host_list(one.host or '' for one in alike[1:])}; --json lists it all"
            )
            folded.append(replace(alike[0], evidence=[*alike[0].evidence, also]))
    return folded
