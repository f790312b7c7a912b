"""Choose the best account of a job's waits that its evidence allows: the recorder's, or else the stacks'."""

from collections.abc import Hashable
from itertools import pairwise
from statistics import median

from msgspec import Struct

from gpudoctor.diagnose.slowness.arrivals import History, history_of
from gpudoctor.diagnose.slowness.clocks import Clocks, find_clocks
from gpudoctor.diagnose.slowness.imbalance import (
    Imbalance,
    fixed_imbalance,
    no_imbalance,
    recorded_imbalance,
    shifting_imbalance,
)
from gpudoctor.diagnose.slowness.rounds import (
    Round,
    add_usages,
    block_rounds,
    pause_rounds,
    recorded_rounds,
    resolution,
    sampled_lead,
    settle_waits,
)
from gpudoctor.diagnose.slowness.steps import Pace, counted_pace, pace_without_collectives, step_ends
from gpudoctor.diagnose.slowness.timelines import Span, Timeline, timelines_of
from gpudoctor.model.evidence import Evidence

FEWEST_STEPS = 4

_BY_COLLECTIVES = "the collectives"
_ENOUGH_OF_THE_WINDOW = 0.4  # A job that makes hundreds of calls a second overwrites its recorder sooner.
_STEPS_OF_HISTORY = 200
_START_UP = 5  # Times the usual step. An earlier step that took so long was not part of the training loop.
_SHORTEST_POLLED_STEP = 0.06  # Polling cannot tell quicker steps apart.
_HALF = 0.5
_SAMPLING_ERROR = 0.08  # Of the time.


class Survey(Struct, kw_only=True):
    evidence: Evidence
    clocks: Clocks
    pace: Pace | None
    timelines: dict[int, Timeline] = {}
    rounds: list[Round] = []
    imbalance: Imbalance = Imbalance([], [], [])
    steps: list[Round] = []  # From the recorder, whether or not `rounds` are.
    doubt: float = 0.0  # A further share of the time that the ranks may have waited.

    @property
    def recorded(self) -> bool:
        return bool(self.steps) and self.rounds is self.steps

    @property
    def polled(self) -> bool:
        """Whether the times of the calls are those at which we saw a counter rise."""
        return any(track.history and track.source == "counter" for track in self.evidence.tracks)

    @property
    def seconds(self) -> list[float]:
        return [one.seconds for one in self.rounds]


def survey_history(evidence: Evidence) -> Survey:
    """What the flight recorder alone shows of the job's latest steps."""
    history, clocks = _on_one_clock(evidence)
    counted = counted_pace(evidence)
    ends = _after_start_up(step_ends(history.collectives, counted)[-_STEPS_OF_HISTORY:])
    survey = Survey(evidence=evidence, clocks=clocks, pace=counted)
    if len(ends) > 1:
        _use_recorder(survey, recorded_rounds(history, ends))
    return survey


def survey_profile(evidence: Evidence) -> Survey:
    """What happened while the job was being sampled."""
    history, clocks = _on_one_clock(evidence)
    timelines = timelines_of(evidence, clocks.offsets)
    if not timelines:
        return survey_history(evidence)
    counted = counted_pace(evidence)
    pace = pace_without_collectives(counted, timelines.values())
    survey = Survey(evidence=evidence, clocks=clocks, pace=pace, timelines=timelines)
    window = max(one.start for one in timelines.values()), min(one.end for one in timelines.values())
    ends = _step_ends_within(history, window, pace, _checkpoints(timelines))
    if len(ends) > 1:
        steps = recorded_rounds(history, ends)
        add_usages(steps, timelines)
        _use_recorder(survey, steps)
        if survey.polled and median(survey.seconds) < _SHORTEST_POLLED_STEP:
            survey.pace = pace
        if _recorder_suffices(survey, window):
            return survey
    _use_stacks(survey, window)
    return survey


def _on_one_clock(evidence: Evidence) -> tuple[History, Clocks]:
    history = history_of(evidence.tracks)
    hosts: dict[int, Hashable] = {
        member.rank: member.host
        for member in evidence.members
        if member.role == "rank" and member.rank is not None and member.host and member.citation is None
    }
    clocks = find_clocks(history, hosts)
    return (history.shifted(clocks.offsets) if clocks.offsets else History([], {})), clocks


def _after_start_up(ends: list[float]) -> list[float]:
    """Without the first steps, if they stand apart from the rest."""
    lengths = [after - before for before, after in pairwise(ends)]
    if not lengths:
        return ends
    usual = sorted(lengths)[len(lengths) // 2]
    first = lengths[: min(FEWEST_STEPS, len(lengths) // 2)]
    odd = [index for index, length in enumerate(first) if not usual / _START_UP < length < usual * _START_UP]
    return ends[max(odd, default=-1) + 1 :]


def _step_ends_within(history: History, window: Span, hint: Pace | None, pauses: list[Span]) -> list[float]:
    """The rhythm is sought in the window, and only failing that in all the history: the job may have changed."""
    recent = [one for one in history.collectives if one.release >= window[0]]
    ends = step_ends(recent, hint, pauses)
    if len(ends) <= 2 * FEWEST_STEPS and not (ends and pauses):
        ends = step_ends(history.collectives, hint)
    return [end for end in ends if window[0] <= end <= window[1]]


def _checkpoints(timelines: dict[int, Timeline]) -> list[Span]:
    """When the rank that spends longest on checkpoints was in one."""
    writer = max(timelines.values(), key=lambda one: one.whole.seconds_in("checkpoint"))
    return writer.stretches(lambda place: place.state == "checkpoint")


def _use_recorder(survey: Survey, steps: list[Round]) -> None:
    survey.doubt = settle_waits(steps)
    survey.rounds = survey.steps = steps
    survey.imbalance = recorded_imbalance(steps)
    survey.pace = Pace(sum(survey.seconds) / len(steps), len(steps), _BY_COLLECTIVES)


def _recorder_suffices(survey: Survey, window: Span) -> bool:
    """Whether it covers the window and the ranks, and the stacks do not contradict it."""
    total = sum(survey.seconds)
    if total < _ENOUGH_OF_THE_WINDOW * (window[1] - window[0]):
        return False
    if not survey.timelines.keys() <= survey.steps[0].waits.keys():
        return False
    seen, lost = sampled_lead(survey.steps), sum(survey.imbalance.lost) / total
    if seen is None:
        return True
    if set(survey.imbalance.culprits) & set(survey.clocks.trusted) and abs(seen - lost) > _SAMPLING_ERROR:
        return fixed_imbalance(_blocks(survey)) is None
    if is_pipeline(survey):
        return seen >= _HALF * lost > _SAMPLING_ERROR  # The recorder does not show who waits for a send.
    if survey.imbalance.culprits:
        return True
    # A whole node that is late looks like a clock that is ahead, and a rank may run ahead of its collectives.
    by_stacks = fixed_imbalance(blocks := _blocks(survey))
    if by_stacks is None:
        return True
    return sum(by_stacks.lost) / sum(one.seconds for one in blocks) < lost + _SAMPLING_ERROR


def _use_stacks(survey: Survey, window: Span) -> None:
    timelines = survey.timelines
    survey.rounds = _blocks(survey)
    survey.doubt = 0.0
    fixed = fixed_imbalance(survey.rounds) if survey.rounds else None
    survey.imbalance = fixed or no_imbalance(survey.rounds)
    on_one_clock = survey.steps or len({one.member.host for one in timelines.values()}) == 1
    # A pipeline's stages take turns to wait, by design.
    if fixed or not on_one_clock or is_pipeline(survey):
        return
    if rounds := pause_rounds(timelines, window):
        survey.rounds, survey.imbalance = rounds, shifting_imbalance(rounds, resolution(timelines))


def _blocks(survey: Survey) -> list[Round]:
    return block_rounds(survey.timelines, survey.pace.step_seconds if survey.pace else None)


def is_pipeline(survey: Survey) -> bool:
    return any(one.stretches(lambda place: place.state == "transfer") for one in survey.timelines.values())
