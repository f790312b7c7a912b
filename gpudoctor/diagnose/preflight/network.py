"""Can the nodes talk? From the outcome of each call to a cause, and the nodes at fault."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from gpudoctor.causes import start_codes as codes
from gpudoctor.diagnose.preflight.layout import Layout
from gpudoctor.diagnose.starts.addresses import share_a_subnet
from gpudoctor.diagnose.starts.fault import Fault, hosts_by_value, say, usual_value
from gpudoctor.model.checkup import Check
from gpudoctor.model.facts import Facts
from gpudoctor.model.findings import Finding, Gap
from gpudoctor.model.hosts import host_list
from gpudoctor.model.preflight import Backend, Call, CallOutcome, Purpose
from gpudoctor.model.starts import is_loopback
from gpudoctor.model.wording import listing

Outcomes = Mapping[Call, CallOutcome]

_NAMES: dict[Backend, str] = {"gloo": "gloo", "nccl": "NCCL"}
_WORDS: dict[CallOutcome, str] = {
    "no-answer": "no answer",
    "refused": "refused",
    "no-route": "no route",
    "stranger": "something else answers",
    "large-lost": "small packets arrive, and full ones do not",
    "itself": "that is its own address too",
}
_MOST_SEEN = 3


def judge_calls(layout: Layout, outcomes: Outcomes) -> list[Check]:
    def of(purpose: Purpose) -> Outcomes:
        return {call: outcome for call, outcome in outcomes.items() if call.purpose == purpose}

    libraries = (_check_library(layout, library, of(library)) for library in layout.libraries)
    return [_check_master(layout, of("store")), *libraries]


def _check_master(layout: Layout, outcomes: Outcomes) -> Check:
    master, port = layout.master_host, layout.master.port
    if master is None and layout.some_are_silent:
        gap = Gap(
            "the master's port", "the master is none of the nodes that answered", "see the line on nodes"
        )
        return Check.of("master", "", gaps=[gap])
    findings = []
    if layout.misdirected:
        # A node that is tested alone may be a worker, whose master is rightly elsewhere.
        matters = layout.master_was_given and len(layout.nodes) > 1
        findings.append(_wrong_address(layout).finding("error" if matters else "info"))
    if master and not layout.nodes[master].port_is_free:
        summary = f"port {port} is not free on {master}"
        findings.append(Fault(codes.MASTER_PORT_TAKEN, [master], summary, facts=Facts(port=port)).finding())
    findings += (fault.finding() for fault in _faults(layout, outcomes))
    if master and not findings and not _knows_itself(layout, master):
        summary = f"with --rdzv-backend c10d, {master} would not know that {layout.master.address} is itself"
        facts = Facts(setting="--rdzv-conf is_host=1")
        findings.append(Fault(codes.NO_MASTER, [master], summary, facts=facts).finding("info"))
    gaps = _untested(outcomes) + _undialled(layout)
    where = f"port {port} of {master}" if layout.foreign_ways else layout.master
    return Check.of("master", f"every node reaches {where}", findings, gaps)


def _check_library(layout: Layout, library: Backend, outcomes: Outcomes) -> Check:
    in_use = library == layout.backend
    findings = [_finding(fault, library, in_use) for fault in _unusable_choices(layout, library)]
    needed = {call for call, outcome in outcomes.items() if call.needed and outcome in _WORDS}
    for fault in _faults(layout, outcomes):
        if any({call.source, call.target}.intersection(fault.hosts) for call in needed):
            findings.append(_finding(fault, library, in_use))
        else:
            fault.summary += "; gloo does not dial that way, though the c10d rendezvous may"
            findings.append(fault.finding("info"))
    cards = (
        _interface_name(layout, host, one.choices[library][0].address) for host, one in layout.nodes.items()
    )
    where = listing(sorted(set(cards)))
    fine = f"full packets pass both ways on {where}" if outcomes else f"one node, which would use {where}"
    return Check.of(f"{library}-ports", fine, findings, _untested(outcomes))


def _finding(fault: Fault, library: Backend, in_use: bool) -> Finding:
    if not in_use:
        fault.summary += f"; that matters only if the job has a {_NAMES[library]} group"
    return fault.finding("error" if in_use else "info")


def _wrong_address(layout: Layout) -> Fault:
    master, name, lost = layout.master_host, layout.master.address, layout.misdirected
    found = layout.nodes[lost[0]].master
    meaning = f"is {found[0]}" if found else "is an unknown name"
    if master is None:
        whose = f"{name} {meaning} on {lost[0]}, and so" if found != [name] else name
        return Fault(
            codes.WRONG_MASTER_ADDRESS, lost, f"the master's address {whose} leads to none of these nodes"
        )
    fault = Fault(
        codes.WRONG_MASTER_ADDRESS,
        lost,
        f"on {host_list(lost)}, the master's address {name} does not lead to the master",
    )
    fault.seen.append(f"on {lost[0]} it {meaning}")
    if facing := layout.facing(master):
        fault.facts.setting = f"--master-addr {facing.address}"
    return fault


def _knows_itself(layout: Layout, master: str) -> bool:
    """Follows _matches_machine_hostname in torch.distributed.elastic."""
    facts, name = layout.nodes[master], layout.master.address
    return (
        is_loopback(name) or facts.network.is_called(name) or not set(facts.master).isdisjoint(facts.own_name)
    )


def _unusable_choices(layout: Layout, library: Backend) -> Iterator[Fault]:
    """What makes a library fail before it dials."""
    choices = {host: facts.choices[library] for host, facts in layout.nodes.items()}
    if lacking := [host for host in choices if not all(one.address for one in choices[host])]:
        summary = (
            f"{_NAMES[library]} finds no interface on {host_list(lacking)}, as {choices[lacking[0]][0].why}"
        )
        yield Fault(codes.WRONG_INTERFACE, lacking, summary, facts=_right_interface(layout, lacking[0]))
    elif library == "gloo":
        kinds = {
            host: " and ".join("IPv6" if ":" in (one.address or "") else "IPv4" for one in own)
            for host, own in choices.items()
        }
        usual = usual_value(kinds)
        if odd := [host for host in kinds if kinds[host] != usual]:
            rest = host_list(hosts_by_value(kinds)[usual])
            summary = f"gloo would use {kinds[odd[0]]} on {odd[0]}, but {usual} on {rest}"
            yield Fault(codes.WRONG_INTERFACE, odd, summary, facts=_right_interface(layout, odd[0]))


def _faults(layout: Layout, outcomes: Outcomes) -> Iterator[Fault]:
    """One for each cause among the calls that failed."""
    by_cause: dict[str, list[Call]] = defaultdict(list)
    for call, outcome in outcomes.items():
        if outcome in _WORDS:
            by_cause[_cause(layout, call, outcome)].append(call)
    for code, failed in by_cause.items():
        failed.sort(key=lambda call: not call.needed)
        if code in (codes.LOOPBACK_HOST_NAME, codes.WRONG_INTERFACE):
            fault = _bad_choice(layout, code, failed)
        else:
            fault = _bad_path(layout, code, failed, outcomes)
        fault.seen += (
            f"{one.source} to {one.address}: {_WORDS[outcomes[one]]}" for one in failed[:_MOST_SEEN]
        )
        yield fault


def _cause(layout: Layout, call: Call, outcome: CallOutcome) -> str:
    if outcome == "large-lost":
        return codes.LARGE_PACKETS_LOST
    if call.purpose == "store":
        return codes.MASTER_PORT_BLOCKED
    if is_loopback(call.address) and call.purpose == "gloo":
        return codes.LOOPBACK_HOST_NAME
    # A firewall can answer "no route" too, so the addresses have to show that the interface is the wrong one.
    card, facing = layout.nodes[call.target].network.interface_of(call.address), layout.facing(call.target)
    callers = layout.nodes[call.source].network.interfaces
    is_near = card is not None and (card == facing or any(share_a_subnet(card, one) for one in callers))
    return codes.PEER_PORTS_BLOCKED if is_near and outcome != "itself" else codes.WRONG_INTERFACE


def _bad_choice(layout: Layout, code: str, failed: Sequence[Call]) -> Fault:
    call = failed[0]
    assert call.purpose != "store"
    where = f"{_interface_name(layout, call.target, call.address)} ({call.address})"
    summary = (
        f"{_NAMES[call.purpose]} would listen on {where} of {call.target}, which {call.source} cannot reach"
    )
    why = layout.nodes[call.target].choices[call.purpose][0].why
    targets = list(dict.fromkeys(one.target for one in failed))
    return Fault(code, targets, summary, [why], facts=_right_interface(layout, call.target))


def _bad_path(layout: Layout, code: str, failed: Sequence[Call], outcomes: Outcomes) -> Fault:
    guilty = _ends_at_fault(failed, outcomes, both_ends=code == codes.LARGE_PACKETS_LOST)
    sources, targets = {call.source for call in failed}, host_list(call.target for call in failed)
    facts = Facts(port=layout.master.port, route=f"from {host_list(sources)} to {targets}")
    if code == codes.MASTER_PORT_BLOCKED:
        summary = say(
            sources, "cannot reach {master}, though {host} listens there", master=layout.master, host=targets
        )
    elif code == codes.PEER_PORTS_BLOCKED:
        summary = say(sources, "cannot reach a high port of {targets}", targets=targets)
    else:
        card = layout.nodes[failed[0].target].network.interface_of(failed[0].address)
        size = f"{card.mtu:,} bytes" if card else "full size"
        summary = f"packets of {size} are lost on the way to or from {host_list(guilty)}"
    return Fault(code, guilty, summary, facts=facts)


def _ends_at_fault(failed: Sequence[Call], outcomes: Outcomes, both_ends: bool) -> list[str]:
    """The nodes that none of their callers reach, or failing that those that reach nobody, or else both ends."""
    passed = [call for call, outcome in outcomes.items() if outcome == "ok" and call.source != call.target]
    unreached = {call.target for call in failed} - {call.target for call in passed}
    walled_in = {call.source for call in failed} - {call.source for call in passed}
    if both_ends and unreached and len(walled_in) == 1:
        return sorted(unreached | walled_in)
    return sorted(unreached or walled_in or {host for call in failed for host in (call.source, call.target)})


def _interface_name(layout: Layout, host: str, address: str | None) -> str:
    card = layout.nodes[host].network.interface_of(address)
    return card.name if card else "lo"


def _right_interface(layout: Layout, host: str) -> Facts:
    facing = layout.facing(host)
    return Facts(interface=facing.name if facing else None)


def _undialled(layout: Layout) -> list[Gap]:
    """The master's addresses that are no node's own. If the user gave none, the first node's own was tried."""
    if not (layout.foreign_ways and layout.master_was_given):
        return []
    addresses = listing(sorted(set(layout.foreign_ways.values())))
    what = f"whether {addresses} leads from {host_list(layout.foreign_ways)} to the master"
    why = "it is none of these nodes' own addresses, so it was not dialled"
    fix = "correct it, unless the master is elsewhere or behind a service or NAT; then test with a node's own address"
    return [Gap(what, why, fix)]


def _untested(outcomes: Outcomes) -> list[Gap]:
    calls = [call for call, outcome in outcomes.items() if outcome == "untested"]
    if not calls:
        return []
    what = (
        f"the way from {host_list(one.source for one in calls)} to {host_list(one.target for one in calls)}"
    )
    why = "a node fell silent, began too late, or lost its port to another program"
    return [Gap(what, why, "run preflight again")]
