"""The next step that fits this hang in particular. Commands are printed, never run."""

import shlex
from collections import Counter

from gpudoctor.causes import wait_codes as codes
from gpudoctor.causes.catalogue import CATALOGUE, traits_of
from gpudoctor.diagnose.processes.roles import number
from gpudoctor.diagnose.verdict.live import gpu_traffic
from gpudoctor.diagnose.waits.blame import Blame
from gpudoctor.diagnose.waits.local_chain import LocalChain
from gpudoctor.model.evidence import Evidence
from gpudoctor.model.findings import Finding
from gpudoctor.model.stacks import Resource
from gpudoctor.model.wording import listing, rank_list

_SEVERAL = 2  # From this many culprits on, something that they share is worth pointing out.
_FIND_WHO_IS_BEHIND = (
    "Nothing shows whether the ranks are in the same call. Compare their lines with `gpudoctor stacks`, and run "
    "the job under `gpudoctor run`, which turns torch's flight recorder on."
)
_BREAK_THE_CYCLE = "Post sends and receives together with batch_isend_irecv, or let one side receive first."


def advise(finding: Finding, evidence: Evidence, blame: Blame) -> None:
    """Add remedies, commands and inferences to the finding about a wait."""
    cause = CATALOGUE.get(finding.code)
    remedies = list(cause.remedies) if cause else []
    if chains := blame.culprit_chains:
        finding.inferred += _inferred_at_the_end(chains[0])
        finding.inferred += _shared_by(chains, evidence)
        finding.commands += _commands(chains[0], evidence, blame)
        if particular := _remedy_at_the_end(chains[0], finding.code):
            remedies = [particular, *remedies[:1]]
    if _all_have_entered(blame, evidence):
        finding.inferred.append("every rank has entered it, so suspect a GPU or the fabric, not the code")
        remedies = list(CATALOGUE[codes.COLLECTIVE_WAIT].remedies[1:])
    elif finding.code == codes.COLLECTIVE_WAIT:
        remedies = remedies[:1] if blame.shape != "together" else [_FIND_WHO_IS_BEHIND]
    if finding.code == codes.RENDEZVOUS_WAIT:
        finding.inferred += _never_joined(blame)
    if finding.code == codes.GPU_SYNC_WAIT:
        finding.inferred += _inferred_about_gpu_wait(evidence, blame)
    if blame.shape == "ring":
        if not blame.culprits:
            finding.inferred.append("no side is a clear minority, so no rank is blamed")
        if any(point.kind == "exchange" for point in blame.sync_points):
            remedies[:1] = [_BREAK_THE_CYCLE]
    finding.remedy = " ".join(remedies)


def _all_have_entered(blame: Blame, evidence: Evidence) -> bool:
    """Whether sequence numbers show all members of a group inside one and the same call."""
    if blame.shape != "together":
        return False
    for point in blame.sync_points:
        if point.kind != "collective" or point.track is None or point.track.source == "ras":
            continue
        size = len(evidence.groups.get(point.track.group, ())) or blame.rank_table.world_size
        if len(point.waiters) == size:
            return True
    return False


def _inferred_about_gpu_wait(evidence: Evidence, blame: Blame) -> list[str]:
    notes = []
    if blame.rank_table.world_size != 1:
        notes.append("a collective that waits for another rank may be behind this GPU sync")
    if gpu_traffic(evidence) is False:
        notes.append(
            "NVML showed no traffic to the memory of the job's GPUs; that is weak evidence, since small kernels "
            "show none either"
        )
    return notes


def _inferred_at_the_end(chain: LocalChain) -> list[str]:
    """What we conclude, without having seen it, about the place where a culprit's wait ends."""
    last, notes = chain.last, []
    if last.guessed and last.mechanism:
        notes.append(f"no frame shows what it waits for; {last.mechanism} is the likeliest reading")
    locks = [wait for wait in chain.waits if wait.mechanism == codes.LOCK_WAIT and not wait.in_plumbing]
    if len(locks) > 1 and locks[-2].member is locks[-1].member:
        names = listing(wait.thread.name or wait.thread.tid or "one thread" for wait in locks[-2:])
        notes.append(f"{names} each hold a lock that the other wants (locks record no owner)")
    elif locks and locks[-1] is last and last.member.forked:
        notes.append("no thread here can release the lock, so it was held when the process was forked")
    if _stale_lock(chain):
        notes.append("no process on this node has the lock file open, so it is probably stale")
    return notes


def _commands(chain: LocalChain, evidence: Evidence, blame: Blame) -> list[str]:
    member, commands = chain.last.member, []
    if chain.last.mechanism == codes.STOPPED and member.pid and not member.tracer:
        commands.append(["kill", "-CONT", str(member.pid)])
    # A rank that we cannot see may hold the lock.
    if (lock := _stale_lock(chain)) and not blame.rank_table.unseen():
        commands.append(["rm", "--", lock.name])
    if member.host and len(evidence.nodes) > 1:
        commands = [["ssh", "--", member.host, shlex.join(words)] for words in commands]
    return [shlex.join(words) for words in commands]


def _stale_lock(chain: LocalChain) -> Resource | None:
    for wait in reversed(chain.waits):
        lock = wait.thread.resource
        if lock and lock.kind == "lock" and lock.idle_seconds is not None and not lock.pids:
            return lock
    return None


def _remedy_at_the_end(chain: LocalChain, cause: str) -> str | None:
    """A remedy for where the wait ends, if that says more than the remedies of the cause."""
    for wait in reversed(chain.waits):
        file = wait.thread.resource
        if file is None or wait.mechanism != codes.FILE_IO or wait.member.outsider:
            continue
        if file.kind == "fifo":
            return f"Start whatever should be at the other end of {file.name}."
        return f"Check the storage behind {file.mount or file.name}."
    last = chain.last
    if last.member.outsider or last.code in (cause, codes.BUSY_LOOP, codes.IPC_WAIT):
        return None
    traits = traits_of(last.code)
    return None if traits.waits_for == "unknown" else traits.remedies[0]


def _shared_by(chains: list[LocalChain], evidence: Evidence) -> list[str]:
    """The node or the storage that several culprits have in common."""
    if len(chains) < _SEVERAL:
        return []
    notes = []
    hosts = {chain.last.member.host for chain in chains}
    if len(hosts) == 1 and len(evidence.nodes) > 1:
        notes.append(f"all {len(chains):,} culprits are on {hosts.pop()}, so suspect that node")
    mounts = Counter(one.last.thread.resource.mount for one in chains if one.last.thread.resource)
    for mount, share in mounts.most_common(1):
        if mount and share >= _SEVERAL:
            notes.append(
                f"{share:,} of the {len(chains):,} culprits wait on {mount}, so suspect that storage"
            )
    return notes


def _never_joined(blame: Blame) -> list[str]:
    launched = blame.rank_table.world_size
    facts = (chain.first.thread.facts for chain in blame.local_chains.values())
    wanted = max((number(one, "world_size") or 0 for one in facts), default=0)
    if not launched or wanted <= launched:
        return []
    missing = rank_list(range(launched, wanted))
    return [
        f"the code asks for a world size of {wanted} but {launched} were launched, so {missing} can never join"
    ]
