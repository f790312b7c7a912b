"""The report on a job whose nodes do not all meet.

The graph of waits ends at the rendezvous. What the nodes were told, and their sockets, say why that never ends.
"""

from gpudoctor.causes import wait_codes as codes
from gpudoctor.diagnose.starts import options, peers, store
from gpudoctor.diagnose.starts.fault import Fault
from gpudoctor.diagnose.starts.meeting import Meeting
from gpudoctor.diagnose.starts.rows import start_rows
from gpudoctor.diagnose.verdict.standstill import stalled_seconds
from gpudoctor.model.commands import as_typed
from gpudoctor.model.evidence import Evidence
from gpudoctor.model.findings import Finding
from gpudoctor.model.hosts import fold_hosts, host_list
from gpudoctor.model.report import Report
from gpudoctor.model.wording import count

# In the order of a start's steps, since a fault in one step makes the later ones fail too.
_TESTS = (
    options.shared_number,
    options.unlike_ports,
    options.unlike_run_ids,
    store.no_master,
    store.port_taken,
    store.wrong_address,
    store.unreachable_master,
    store.blocked_port,
    options.unlike_sizes,
    peers.loopback_listener,
    peers.wrong_interface,
    peers.blocked_ports,
    peers.lost_packets,
    store.missing_node,
)


def explain_start(report: Report, evidence: Evidence) -> Report:
    """Return the engine's `report`, or a better one where the job's nodes are still trying to meet."""
    if not evidence.joiners or report.verdict not in ("hung", "unclear"):
        return report
    meeting = Meeting(evidence)
    fault = next(filter(None, (test(meeting) for test in _TESTS)), None)
    has_ranks = any(member.role == "rank" for member in evidence.members)
    if fault:
        report = _fault_report(fault, evidence)
    elif host := _host_of_running_job(meeting):
        return _spare_report(host)
    elif not has_ranks and meeting.arrived and meeting.size > 1:
        report = _waiting_report(meeting, report)
    elif report.cause != codes.RENDEZVOUS_WAIT:
        return report
    report.start = start_rows(meeting, fault.hosts if fault else ())
    report.timeout_seconds = report.timeout_seconds or meeting.joiners[0].told.timeout
    return report


def _fault_report(fault: Fault, evidence: Evidence) -> Report:
    finding = fault.finding()
    guilty = (one for one in evidence.members if one.role == "rank" and one.host in fault.hosts)
    return Report(
        verdict="hung",
        headline=fault.summary,
        cause=fault.code,
        culprit_ranks=sorted(one.rank for one in guilty if one.rank is not None),
        stalled_seconds=stalled_seconds(evidence),
        proof="collective",
        lasting=finding.restart_helps is False,
        restart_helps=finding.restart_helps,
        findings=[finding],
    )


def _host_of_running_job(meeting: Meeting) -> str | None:
    """The node whose store these launchers have joined, if a job runs there without them."""
    busy = {one.host for one in meeting.evidence.bystanders if one.busy}
    launchers = (one for one in meeting.joiners if one.store == "connected" and one.told.method != "env")
    return next((host for host in map(meeting.target_of, launchers) if host in busy), None)


def _spare_report(host: str) -> Report:
    headline = f"the launcher has joined a job on {host} that runs without it"
    remedy = "Nothing, if this node is a spare or has finished. Otherwise compare --nnodes and the port on all nodes."
    finding = Finding(code="unexplained", severity="warning", summary=headline, remedy=remedy)
    return Report(verdict="unclear", state="idle", headline=headline, findings=[finding])


def _waiting_report(meeting: Meeting, engines: Report) -> Report:
    """Launchers wait, and what we saw does not say why. Nodes that are late or unseen leave it open."""
    evidence, headline = meeting.evidence, _how_far(meeting)
    late = [node.host for node in evidence.nodes if node.answered and node.host not in meeting.arrived]
    if late:
        headline = f"the job is starting: the launcher on {host_list(late)} has not come to the meeting yet"
    is_open = bool(late or evidence.silent_hosts)
    finding = Finding(
        code=codes.RENDEZVOUS_WAIT,
        severity="warning" if is_open else "error",
        summary=headline,
        remedy="Look again in a minute.",
        restart_helps=True,
    )
    if evidence.silent_hosts:
        finding.remedy = f"Check whether {host_list(evidence.silent_hosts)} is up."
    elif not late:
        _suggest_next_look(finding, meeting)
    return Report(
        verdict="unclear" if is_open else "hung",
        state=engines.state if late else None,
        headline=headline,
        cause=None if late else codes.RENDEZVOUS_WAIT,
        stalled_seconds=stalled_seconds(evidence),
        proof=None if is_open else "collective",
        restart_helps=True,
        findings=[finding],
    )


def _how_far(meeting: Meeting) -> str:
    for joiner in meeting.arrived.values():
        master = joiner.told.master
        if joiner.store == "unanswered":
            return f"{joiner.host} gets no answer from the master at {master}"
        if joiner.store == "none":
            return f"{joiner.host} cannot connect to the master at {master}"
    if meeting.master is None:
        return "the launcher has reached the master, and waits for the other nodes"
    joined = 1 + len(meeting.master.clients)
    if joined >= meeting.size:
        return f"{count(joined, 'node')} reached the master, but the launchers have started no rank"
    return f"only {joined} of {count(meeting.size, 'node')} {'has' if joined == 1 else 'have'} joined"


def _suggest_next_look(finding: Finding, meeting: Meeting) -> None:
    job = meeting.evidence.slurm_job
    if meeting.present < meeting.size:
        finding.remedy = "Check that the launcher was started on every node, and look at them all together."
        nodes = ["--slurm-job", job] if job else ["--hosts", "HOSTS"]
        finding.commands.append(as_typed(["gpudoctor", "why-hang", *nodes]))
    else:
        finding.remedy = (
            "If the master came up late, the others may take 90 s to try again. Otherwise test the network."
        )
        nodes = ["--slurm-job", job] if job else ["--hosts", fold_hosts(meeting.by_host)]
        finding.commands.append(as_typed(["gpudoctor", "preflight", *nodes]))
