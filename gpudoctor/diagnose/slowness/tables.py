"""Each rank's shares, its lateness step by step, and the stacks of the late ranks against the rest."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from gpudoctor.diagnose.timing.places import WAITING
from gpudoctor.diagnose.timing.survey import Survey
from gpudoctor.diagnose.timing.time_spent import cut_at_function, loop_functions, place_shares
from gpudoctor.diagnose.timing.timelines import Timeline
from gpudoctor.diagnose.waits.frames import read_stack
from gpudoctor.model.slowness import RankShares, SlowDetail, StackShare
from gpudoctor.model.stacks import Frame

_MOST_STACKS = 12
_SMALLEST_SHARE = 0.01


def rank_shares(survey: Survey) -> list[RankShares]:
    lasts = Counter(one.last for one in survey.steps if one.last is not None)
    hosts = {member.rank: member.host for member in survey.evidence.members if member.role == "rank"}
    rows = []
    for rank in sorted({*survey.timelines, *survey.gpus, *(survey.steps[0].waits if survey.steps else ())}):
        last = round(lasts[rank] / lasts.total(), 3) if lasts else None
        row = RankShares(rank=rank, host=hosts.get(rank), input=None, collective=None, other=None, last=last)
        if rank in survey.gpus:
            row.gpu_busy = round(1 - survey.gpus[rank].idle(), 3)
        usages = [one.usages[rank] for one in survey.rounds if rank in one.usages]
        if total := sum(usage.places.total() for usage in usages):
            has_peers = survey.timelines[rank].member.communicates or len(survey.timelines) > 1
            row.input = round(sum(usage.seconds_in("input") for usage in usages) / total, 3)
            row.collective = round(sum(usage.seconds_in(*WAITING) for usage in usages) / total, 3) * has_peers
            row.other = max(0.0, round(1 - row.input - row.collective, 3))
        rows.append(row)
    return rows


def detail_of(survey: Survey, culprits: Sequence[int]) -> SlowDetail:
    lateness = defaultdict(list)
    for step in survey.steps if _arrivals_tell(survey, culprits) else ():
        longest = max(step.waits.values())
        for rank, waited in step.waits.items():
            lateness[rank].append(round(longest - waited, 4))
    timelines, loop = survey.timelines.items(), loop_functions(place_shares(survey.timelines))
    late = _stack_shares([one for rank, one in timelines if rank in culprits or not culprits], loop)
    rest = _stack_shares([one for rank, one in timelines if culprits and rank not in culprits], loop)
    stacks = [
        StackShare(
            frames=list(frames),
            line=read_stack(frames).user_frame,
            late=late.get(frames, 0.0),
            rest=rest.get(frames, 0.0) if rest else None,
        )
        for frames in late | rest
    ]
    stacks.sort(key=lambda one: -max(one.late, one.rest or 0.0))
    stacks = [one for one in stacks[:_MOST_STACKS] if max(one.late, one.rest or 0.0) >= _SMALLEST_SHARE]
    stacks.sort(key=lambda one: (one.rest or 0.0) - one.late)
    return SlowDetail(lateness=dict(lateness), stacks=stacks)


def _arrivals_tell(survey: Survey, culprits: Sequence[int]) -> bool:
    """Whether to draw who calls late. On GPUs that may only be whichever CPU waits for its own GPU."""
    if not (survey.uses_gpus and survey.timelines):
        return True
    lasts = Counter(one.last for one in survey.steps)
    return any(rank in culprits for rank, _ in lasts.most_common(1))


def _stack_shares(
    timelines: Sequence[Timeline], loop: set[tuple[str, str]]
) -> dict[tuple[Frame, ...], float]:
    seconds: dict[tuple[Frame, ...], float] = defaultdict(float)
    for timeline in timelines:
        stacks = [cut_at_function(frames, loop) for frames in timeline.stacks]
        for stack, lasted in timeline.visits(timeline.start, timeline.end):
            seconds[stacks[stack]] += lasted
    total = sum(seconds.values())
    return {frames: spent / total for frames, spent in seconds.items() if total}
