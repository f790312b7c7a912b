"""The next step that fits this hang in particular. Commands are printed, never run."""

import shlex
from collections import Counter

from gpudoctor.causes.catalogue import CATALOGUE
from gpudoctor.diagnose.processes.roles import number
from gpudoctor.diagnose.waits.blame import Blame
from gpudoctor.diagnose.waits.local_chain import LocalChain
from gpudoctor.model.evidence import Evidence
from gpudoctor.model.findings import Finding
from gpudoctor.model.wording import listing, rank_list

_ONE_HAND = 2  # From this many culprits on, something that they share is worth pointing out.


def advise(finding: Finding, evidence: Evidence, blame: Blame) -> None:
    """Add remedies, commands and inferences to the finding about a wait."""
    cause = CATALOGUE.get(finding.code)
    remedies = list(cause.remedies) if cause else []
    local_chains = [
        blame.local_chains[rank_id] for rank_id in blame.culprits if rank_id in blame.local_chains
    ]
    if local_chains:
        if particular := _at_the_end(local_chains[0], finding, evidence, blame):
            remedies = particular + remedies[:1]
        finding.inferred += _shared_by(local_chains, evidence)
    if (
        blame.shape == "together"
        and finding.code in ("collective-wait", "collective-timeout")
        and blame.sync_points
    ):
        if evidence.window or any(
            len(one.present) == blame.rank_table.world_size for one in blame.sync_points
        ):
            finding.inferred.append("every rank has entered it, so suspect a GPU or the fabric, not the code")
            remedies = list(CATALOGUE["collective-wait"].remedies[1:])
    if finding.code == "rendezvous-wait":
        finding.inferred += _never_joined(blame)
    if finding.code == "gpu-sync-wait" and blame.rank_table.world_size != 1:
        finding.inferred.append("a collective that waits for another rank may be behind this GPU sync")
    if finding.code == "gpu-sync-wait" and _saw_no_gpu_traffic(evidence):
        finding.inferred.append(
            "NVML showed no traffic to the memory of the job's GPUs; that is weak evidence, since small kernels "
            "show none either"
        )
    if blame.shape == "ring" and not blame.culprits:
        finding.inferred.append("no side is a clear minority, so no rank is blamed")
    if any(sync_point.kind == "exchange" for sync_point in blame.sync_points) and blame.shape == "ring":
        remedies[:1] = [
            "Post sends and receives together with batch_isend_irecv, or let one side receive first."
        ]
    finding.remedy = " ".join(remedies)


def offer_ras(finding: Finding, evidence: Evidence, blame: Blame) -> None:
    """Suggest --ras, with its risk, where the ranks' launch counts would show who is behind."""
    if evidence.unasked_ras is None or not blame.sync_points:
        return
    counted = len({track.rank for track in evidence.tracks}) == blame.rank_table.world_size
    if counted or (blame.culprits and set(blame.culprits) <= set(blame.local_chains)):
        return
    finding.remedy += (
        " With --ras, NCCL itself would be asked which rank is behind. "
        f"{_risk_of_ras(evidence.unasked_ras.nccl_version)}"
    )


def _risk_of_ras(version: tuple[int, int, int] | None) -> str:
    """From NVIDIA/nccl issues 1669 and 2346 (a communicator being set up) and 1762 (a missing rank)."""
    save_first = "so use it only on a job that you would otherwise cancel."
    if version is None:
        return f"This job's NCCL version is unknown, and from 2.26 on asking can crash the job, {save_first}"
    ours = "This job's NCCL " + ".".join(map(str, version))
    if version < (2, 26, 0):
        return f"{ours} is not known to crash when asked, as later ones can."
    if version < (2, 29, 2):
        return (
            f"{ours} can crash the job when asked while a rank does not answer or a communicator is being set up, "
            f"{save_first}"
        )
    return f"{ours} can crash the job when asked while a communicator is being set up, {save_first}"


def _saw_no_gpu_traffic(evidence: Evidence) -> bool:
    traffic = {node.gpu_memory_busy for node in evidence.nodes}
    return False in traffic and True not in traffic


def _command(words: list[str], host: str | None) -> str:
    return shlex.join(["ssh", "--", host, shlex.join(words)] if host else words)


def _at_the_end(local_chain: LocalChain, finding: Finding, evidence: Evidence, blame: Blame) -> list[str]:
    last = local_chain.last
    host = last.member.host if len(evidence.nodes) > 1 else None
    if last.guessed and last.mechanism:
        finding.inferred.append(
            f"no frame shows what it waits for; {last.mechanism} is the likeliest reading"
        )
    if last.mechanism == "stopped" and last.member.pid and not last.member.tracer:
        finding.commands.append(_command(["kill", "-CONT", str(last.member.pid)], host))
    raw_locks = [
        wait
        for wait in local_chain.waits
        if wait.mechanism == "lock-wait" and not (wait.sign and wait.sign.generic)
    ]
    if len(raw_locks) > 1 and raw_locks[-2].member is raw_locks[-1].member:
        names = listing(wait.thread.name or wait.thread.tid or "one thread" for wait in raw_locks[-2:])
        finding.inferred.append(f"{names} each hold a lock that the other wants (locks record no owner)")
    elif raw_locks[-1:] == [last] and last.member.forked:
        finding.inferred.append(
            "no thread here can release the lock, so it was held when the process was forked"
        )
    for wait in reversed(local_chain.waits):
        resource = wait.thread.resource
        if resource and resource.kind == "lock" and resource.idle_seconds is not None and not resource.pids:
            finding.inferred.append("no process on this node has the lock file open, so it is probably stale")
            if not blame.rank_table.unseen():
                finding.commands.append(_command(["rm", "--", resource.name], host))
        if resource and wait.mechanism == "file-io" and not wait.member.outsider:
            if resource.kind == "fifo":
                return [f"Start whatever should be at the other end of {resource.name}."]
            return [f"Check the storage behind {resource.mount or resource.name}."]
    if last.code not in (finding.code, None, "sleep", "busy-loop", "ipc-wait") and not last.member.outsider:
        return list(CATALOGUE[last.code or ""].remedies[:1])
    return []


def _shared_by(local_chains: list[LocalChain], evidence: Evidence) -> list[str]:
    if len(local_chains) < _ONE_HAND:
        return []
    notes = []
    hosts = {local_chain.last.member.host for local_chain in local_chains}
    if len(hosts) == 1 and len(evidence.nodes) > 1:
        notes.append(f"all {len(local_chains):,} culprits are on {hosts.pop()}, so suspect that node")
    mounts = Counter(one.last.thread.resource.mount for one in local_chains if one.last.thread.resource)
    for mount, share in mounts.most_common(1):
        if mount and share >= _ONE_HAND:
            notes.append(
                f"{share:,} of the {len(local_chains):,} culprits wait on {mount}, so suspect that storage"
            )
    return notes


def _never_joined(blame: Blame) -> list[str]:
    launched = blame.rank_table.world_size
    facts = (local_chain.waits[0].thread.facts for local_chain in blame.local_chains.values())
    wanted = max((number(one, "world_size") or 0 for one in facts), default=0)
    if not launched or wanted <= launched:
        return []
    missing = rank_list(range(launched, wanted))
    return [
        f"the code asks for a world size of {wanted} but {launched} were launched, so {missing} can never join"
    ]
