"""Starts in which some node does not reach the store, the server on the master's port at which all meet."""

import re

from gpudoctor.causes import start_codes as codes
from gpudoctor.diagnose.starts.addresses import interface_facing, is_on_a_subnet_of
from gpudoctor.diagnose.starts.fault import Fault, say
from gpudoctor.diagnose.starts.meeting import Meeting
from gpudoctor.frameworks import torch
from gpudoctor.model.facts import Facts
from gpudoctor.model.hosts import host_list
from gpudoctor.model.starts import Endpoint, Joiner, parse_address
from gpudoctor.model.wording import count, ranges

# A client that is refused tries again after a pause that grows with its wait (c10d, Backoff.cpp).
_LONGEST_PAUSE = 90.0
_SHORTEST_PAUSE = 3.0
_PAUSE_PER_SECOND_WAITED = 0.75


def wrong_address(meeting: Meeting) -> Fault | None:
    """Some node's address for the master is another machine's, or is a name that the node does not know."""
    if not (master := meeting.master):
        return None
    lost = [one for one in meeting.seekers if _is_misdirected(meeting, one, master)]
    words = "look{s} for the master at {where}, but {master} runs the store"
    return _address_fault(codes.WRONG_MASTER_ADDRESS, words, meeting, master, lost)


def unreachable_master(meeting: Meeting) -> Fault | None:
    """An address beyond the nodes' subnets may be wrong, or a service's that does not forward."""
    if not (master := meeting.master):
        return None
    lost = [one for one in meeting.seekers if _fails_at_foreign_address(meeting, one, master)]
    words = "cannot reach the store on {master} through {where}"
    return _address_fault(codes.MASTER_UNREACHABLE, words, meeting, master, lost)


def blocked_port(meeting: Meeting) -> Fault | None:
    master = meeting.master
    if master is None:
        return None
    kept_out = [one for one in meeting.seekers if _is_kept_out(meeting, one, master)]
    if not kept_out:
        return None
    first, hosts = kept_out[0], [one.host for one in kept_out]
    store = Endpoint(first.store_address or first.told.master.address, first.told.master.port)
    how = "get{s} no answer from" if first.store == "unanswered" else "{is} refused at"
    summary = say(hosts, how + " {store}, though {master} listens there", store=store, master=master.host)
    # If other nodes got in, the port is open, and the obstacle is on the way from these.
    guilty = hosts if master.clients else [master.host]
    facts = Facts(port=store.port, route=f"from {host_list(hosts)} to {master.host}")
    inferred = ["a firewall drops or rejects the connection, or there is no route"]
    code = codes.PEER_PORTS_BLOCKED if first.told.by_torchrun else codes.MASTER_PORT_BLOCKED
    return Fault(code, guilty, summary, [], inferred, facts)


def no_master(meeting: Meeting) -> Fault | None:
    """Every node is there, and each waits for another to open the store."""
    seekers = meeting.seekers
    if meeting.master or len(seekers) < len(meeting.evidence.nodes) or meeting.present < meeting.size:
        return None
    if any(one.store == "connected" or 0 in one.told.numbers for one in seekers):
        return None
    first, target = seekers[0], meeting.target_of(seekers[0])
    is_near = is_on_a_subnet_of(first.network, first.store_address)
    if target not in meeting.by_host and (target or is_near or _says_name_is_unknown(meeting, first)):
        summary = f"the nodes look for the master at {_where(meeting, first)}"
        return Fault(codes.WRONG_MASTER_ADDRESS, list(meeting.by_host), summary)
    guilty, name = [target] if target else [], first.told.master.address
    if first.told.method == "c10d":
        who = f"{target} does not know that {name} is" if target else f"no node takes {name} for"
        facts = Facts(setting="--rdzv-conf is_host=1") if target else Facts(address=name)
        inferred = ["torchrun compares the endpoint only with the node's host name and that name's addresses"]
        return Fault(
            codes.NO_MASTER, guilty, f"{who} itself, so no node opens the store", [], inferred, facts
        )
    numbers = ranges(number for one in seekers for number in one.told.numbers)
    summary = f"the {meeting.unit}s are numbered {numbers}, and only number 0 opens the store"
    return Fault(codes.NO_MASTER, guilty, summary)


def port_taken(meeting: Meeting) -> Fault | None:
    """With a static rendezvous the store is node 0's, so a node without any job should have none."""
    misled = [one for one in meeting.seekers if one.store == "connected" and one.told.method == "static"]
    target = meeting.target_of(misled[0]) if misled and not meeting.master else None
    if target is None or target not in meeting.idle:
        return None
    port = misled[0].told.master.port
    summary = f"another program holds port {port} on {target}, where the master should be"
    seen = [
        say(
            (one.host for one in misled), "{is} connected to it, and {target} runs no launcher", target=target
        )
    ]
    return Fault(codes.MASTER_PORT_TAKEN, [target], summary, seen, facts=Facts(port=port))


def missing_node(meeting: Meeting) -> Fault | None:
    missing = meeting.size - meeting.present - len(meeting.unseen_clients)
    if missing <= 0 or not meeting.all_arrived or not meeting.idle:
        return None
    if meeting.unit == "rank" and meeting.unseen_clients:
        return None  # Any number of ranks may be behind one address.
    sought = {meeting.target_of(one) for one in meeting.joiners}.intersection(meeting.idle)
    if not (meeting.master or sought):
        return None
    # With more idle nodes than missing ones, some of them have nothing to do with this job.
    guilty = meeting.idle if len(meeting.idle) <= missing else sorted(filter(None, sought))
    expected = count(meeting.size, meeting.unit)
    summary = f"only {meeting.size - missing} of {expected} came: nothing runs on {host_list(guilty or meeting.idle)}"
    fault = Fault(codes.NODE_MISSING, guilty, summary)
    if meeting.joiners[0].told.by_torchrun:
        fault.summary = f"the launchers all met, but now nothing runs on {host_list(guilty or meeting.idle)}"
    return fault


def _address_fault(
    code: str, words: str, meeting: Meeting, master: Joiner, lost: list[Joiner]
) -> Fault | None:
    if not lost:
        return None
    first = lost[0]
    alike = [one.host for one in lost if one.told.master.address == first.told.master.address]
    summary = say(alike, words, where=_where(meeting, first), master=master.host)
    fault = Fault(code, [one.host for one in lost], summary)
    address = _address_that_works(meeting, master, first)
    if first.told.by_torchrun:
        fault.facts.named_by_launcher, fault.facts.address = True, address
    elif address:
        fault.facts.setting = _address_setting(first, address)
    return fault


def _is_misdirected(meeting: Meeting, joiner: Joiner, master: Joiner) -> bool:
    if joiner.store_address and (target := meeting.target_of(joiner)):
        return target != master.host
    if joiner.store_address:
        is_near = is_on_a_subnet_of(joiner.network, joiner.store_address)
        return is_near and _fails_at_foreign_address(meeting, joiner, master)
    # A name may have become known only with its master.
    agrees = joiner.told.master.address == master.told.master.address
    is_early = (master.serving_seconds or 0.0) < _SHORTEST_PAUSE or (
        agrees and not _has_tried_since(joiner, master)
    )
    return not is_early and _says_name_is_unknown(meeting, joiner)


def _fails_at_foreign_address(meeting: Meeting, joiner: Joiner, master: Joiner) -> bool:
    if joiner.store == "connected" or meeting.target_of(joiner):
        return False
    name = joiner.told.master.address
    admitted = (
        one for one in meeting.joiners if one.told.master.address == name and one.store == "connected"
    )
    works_for_others = any(joiner.store_address in (None, one.store_address) for one in admitted)
    return not works_for_others and _has_tried_since(joiner, master)


def _says_name_is_unknown(meeting: Meeting, joiner: Joiner) -> bool:
    """We ask no name server, so this takes the job's own complaint."""
    outputs = (one for one in meeting.evidence.output if one.name.startswith(f"{joiner.host}:"))
    lines = (line.text for output in outputs for sample in output.samples[-1:] for line in sample.lines)
    return any(re.search(torch.NO_SUCH_MASTER, line) for line in lines)


def _is_kept_out(meeting: Meeting, joiner: Joiner, master: Joiner) -> bool:
    if joiner is master or not joiner.store_address or meeting.target_of(joiner) != master.host:
        return False
    return joiner.store != "connected" and _has_tried_since(joiner, master)


def _has_tried_since(joiner: Joiner, master: Joiner) -> bool:
    """Whether it is trying now, or the store has been open for longer than the pause between two of its tries."""
    if joiner.store == "unanswered":
        return True
    open_for = master.serving_seconds or 0.0
    waited_before = max(0.0, joiner.age - open_for)
    return open_for > min(_LONGEST_PAUSE, _SHORTEST_PAUSE + _PAUSE_PER_SECOND_WAITED * waited_before)


def _where(meeting: Meeting, joiner: Joiner) -> str:
    """Its master's address, and what that turns out to be."""
    name, address, target = joiner.told.master.address, joiner.store_address, meeting.target_of(joiner)
    if address is None and _says_name_is_unknown(meeting, joiner):
        return f"{name} (an unknown name there)"
    if address is None:
        return name if target else f"{name} (no node's host name)"
    whose = "itself" if target == joiner.host else target or "no node's own address"
    return f"{name} ({whose})" if parse_address(name) else f"{name} (there {address}, {whose})"


def _address_that_works(meeting: Meeting, master: Joiner, lost: Joiner) -> str | None:
    """The master's address by which another node got in, or failing that the one most like one of `lost`'s."""
    for one in meeting.joiners:
        if one is not master and one.store == "connected" and meeting.target_of(one) == master.host:
            return one.store_address
    facing = interface_facing(master.network, [lost.network])
    return facing.address if facing else None


def _address_setting(joiner: Joiner, address: str) -> str:
    if joiner.told.method == "c10d":
        return f"--rdzv-endpoint {Endpoint(address, joiner.told.master.port)}"
    return f"--master-addr {address}" if joiner.told.method == "static" else f"MASTER_ADDR={address}"
