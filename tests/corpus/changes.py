"""Changes to a look's evidence under which the laws say what may happen to its answer. Each returns a copy."""

import re

import msgspec

from gpudoctor.model.evidence import Evidence


def without_rank(evidence, rank):
    """The rank and its children could not be seen. A node that has no other process did not answer."""
    evidence = _copy(evidence)
    evidence.members = [member for member in evidence.members if member.rank != rank]
    evidence.tracks = [track for track in evidence.tracks if track.rank != rank]
    for node in evidence.nodes:
        if all(member.host != node.host for member in evidence.members):
            node.answered, node.gpu_samples = False, []
    return evidence


def without_recorder(evidence, ranks=None):
    evidence = _copy(evidence)
    evidence.tracks = [track for track in evidence.tracks if ranks is not None and track.rank not in ranks]
    if ranks is None:
        evidence.groups = {}
    return evidence


def without_stacks(evidence, ranks=None):
    """py-spy was refused, so only the kernel's view of the threads is left."""
    evidence = _copy(evidence)
    members = (member for member in evidence.members if ranks is None or member.rank in ranks)
    for thread in (thread for member in members for thread in member.threads):
        thread.frames, thread.facts, thread.series, thread.seen_at = [], {}, None, []
        thread.source = thread.library_source = thread.rank_test = None
        thread.decisions = []
        thread.active = thread.holds_gil = thread.handle = None
    return evidence


def without_output(evidence):
    evidence = _copy(evidence)
    evidence.output = []
    return evidence


def without_nvml(evidence):
    evidence = _copy(evidence)
    for node in evidence.nodes:
        node.gpu_samples = []
    return evidence


def renumbered(evidence, numbers):
    """Rank `r` becomes rank `numbers[r]`, and everything is listed in the new order."""
    evidence = _copy(evidence)

    def new(rank):
        return None if rank is None else numbers[rank]

    for member in evidence.members:
        member.rank = new(member.rank)
        for thread in member.threads:
            if thread.rank_test:
                test = thread.rank_test.replace("rank > 0", "rank != 0")
                thread.rank_test = re.sub(r"(?<=rank [=!]= )\d+", lambda old: str(new(int(old[0]))), test)
            for _, facts in [(0, thread.facts), *(thread.series.facts if thread.series else [])]:
                for name in facts.keys() & {"src", "dst"}:
                    if facts[name].isdigit():
                        facts[name] = str(new(int(facts[name])))
    for track in evidence.tracks:
        track.rank, track.first_member = new(track.rank), new(track.first_member)
        for call in (call for sample in (track, *track.earlier) for call in sample.calls):
            call.peer = new(call.peer)
    evidence.groups = {name: sorted(map(new, ranks)) for name, ranks in evidence.groups.items()}
    evidence.gone_ranks = sorted(map(new, evidence.gone_ranks))
    evidence.members.sort(key=lambda member: -1 if member.rank is None else member.rank)
    evidence.tracks.sort(key=lambda track: track.rank)
    return evidence


def _copy(evidence):
    return msgspec.json.decode(msgspec.json.encode(evidence), type=Evidence)
