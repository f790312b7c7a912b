"""What the engine of a known inference server is doing. It enters a step only when it has work."""

from collections.abc import Iterator, Sequence

from gpudoctor.diagnose.waits.activity import activity_of
from gpudoctor.frameworks.registry.known import gather
from gpudoctor.frameworks.registry.stacks import shows
from gpudoctor.model.evidence import Evidence, Member
from gpudoctor.model.stacks import Frame

_INTAKE = gather(lambda one: one.intake_frames)
_STEP = gather(lambda one: one.engine_step_frames)
_RESULTS = gather(lambda one: one.result_frames)


def is_step(frames: Sequence[Frame]) -> bool:
    """Whether a stack is that of an engine, or of its worker, with work in hand."""
    return shows(frames, _STEP)


def engines_in_a_step(evidence: Evidence) -> list[Member]:
    """The engines and workers that had work in hand in every sample."""
    if not _may_have_an_engine(evidence):
        return []
    sampled = ((member, _main_stacks(member)) for member in evidence.members)
    return [member for member, stacks in sampled if stacks and all(map(is_step, stacks))]


def asks_for_requests(member: Member) -> bool:
    """Whether it was seen to ask for requests, and never to work on one."""
    stacks = _main_stacks(member)
    return any(shows(frames, _INTAKE) for frames in stacks) and not any(map(is_step, stacks))


def any_step_seen(evidence: Evidence) -> bool:
    return any(is_step(frames) for member in evidence.members for frames in _main_stacks(member))


def results_were_sent(evidence: Evidence) -> bool:
    """Whether the thread that passes on each step's results has passed some on."""
    return any(_bytes_of_results(evidence))


def _may_have_an_engine(evidence: Evidence) -> bool:
    """Whether any stack is in a step. In a large job ranks share their lists of frames, so this is quick."""
    threads = (thread for member in evidence.members for thread in member.threads if thread.main)
    stacks = {id(thread.frames): thread.frames for thread in threads}
    return any(map(is_step, stacks.values()))


def _bytes_of_results(evidence: Evidence) -> Iterator[int]:
    for member in evidence.members:
        for thread in member.threads:
            if shows(thread.frames, _RESULTS) and (activity := activity_of(thread.counters)):
                yield activity.io_bytes


def _main_stacks(member: Member) -> list[list[Frame]]:
    """Each sample of its main thread. An outsider's work is not the job's, so it has none."""
    main = next((thread for thread in member.threads if thread.main and thread.frames), None)
    if main is None or member.outsider:
        return []
    return [*(sample.frames for sample in main.earlier), main.frames]
