"""Find a GPU that runs slower than the job's others, and what that costs."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean, median_high
from typing import NamedTuple

from gpudoctor.causes import slow_codes as codes
from gpudoctor.causes.remedy import Circumstance
from gpudoctor.diagnose.slowness.estimates import Estimate
from gpudoctor.diagnose.slowness.loss import WORTH_REPORTING, Loss
from gpudoctor.diagnose.slowness.survey import Survey
from gpudoctor.model.evidence import Evidence
from gpudoctor.model.profile import ClockLimit, RankGpu

_SLOWER = 0.9  # Of the other GPUs' clock.
_FAULTS: dict[ClockLimit, Circumstance] = {
    "heat": "gpu-hot",
    "power-brake": "gpu-braked",
    "hardware": "gpu-braked",
}


class SlowGpu(NamedTuple):
    rank: int
    speed: float  # Its clock over the others'. 1 where only its link is narrow.
    seen: str
    circumstance: Circumstance | None


def slow_gpus(evidence: Evidence) -> list[SlowGpu]:
    """Slowest first."""
    ranks = {
        (member.host, member.pid): member.rank or 0 for member in evidence.members if member.role == "rank"
    }
    models: dict[str | None, dict[tuple[str, int], RankGpu]] = defaultdict(dict)
    users = defaultdict(list)
    for node in evidence.nodes:
        for gpu in node.rank_gpus:
            if gpu.speeds and (node.host, gpu.pid) in ranks:
                models[gpu.name][node.host, gpu.index] = gpu
                users[node.host, gpu.index].append(ranks[node.host, gpu.pid])
    found = []
    for alike in models.values():
        clocks = [clock for gpu in alike.values() if (clock := _clock(gpu))]
        usual_clock = median_high(clocks) if len(clocks) > 1 else None
        usual_width = median_high(map(_link_width, alike.values()))
        for (host, index), gpu in alike.items():
            name = f"GPU {index}" + (f" of {host}" if len(evidence.nodes) > 1 else "")
            for speed, seen, circumstance in _troubles(gpu, usual_clock, usual_width):
                found += [SlowGpu(rank, speed, f"{name} {seen}", circumstance) for rank in users[host, index]]
    return sorted(found, key=lambda one: one.speed)


def add_gpu_losses(losses: list[Loss], survey: Survey) -> None:
    """Blame a slow GPU for the wait for its rank, or else estimate the loss from its clock."""
    if not (gpus := slow_gpus(survey.evidence)):
        return
    for loss in losses:
        own = [gpu for gpu in gpus if gpu.rank in loss.culprits]
        if own and loss.cause == codes.SLOW_RANK and loss.share >= WORTH_REPORTING:
            loss.cause, loss.doubt = codes.GPU_THROTTLED, None
            _describe(loss, own)
            return
    # Every rank then waits for its own GPU, on the same line, and nothing on the CPU's side tells them apart.
    slowest = [gpu for gpu in gpus if gpu.speed < 1]
    timeline = survey.timelines.get(slowest[0].rank) if slowest else None
    if timeline is None:
        return
    on_gpu = timeline.whole.seconds_in("gpu", "backward", "collective") / timeline.seconds
    share = (1 - slowest[0].speed) * on_gpu
    loss = Loss(
        cause=codes.GPU_THROTTLED,
        estimate=Estimate(share, share / 2, len(survey.rounds)),
        culprits=sorted({gpu.rank for gpu in slowest}),
        inferred=["the loss follows from the clocks; kernels that are bound by memory lose less"],
    )
    _describe(loss, slowest)
    losses.append(loss)


def _describe(loss: Loss, gpus: list[SlowGpu]) -> None:
    loss.seen += dict.fromkeys(gpu.seen for gpu in gpus)
    loss.circumstances = {gpus[0].circumstance} if gpus[0].circumstance else set()


def _clock(gpu: RankGpu) -> float | None:
    clocks = [speed.clock for speed in gpu.speeds if speed.clock]
    return fmean(clocks) if clocks else None


def _link_width(gpu: RankGpu) -> int:
    """An idle link may narrow to save power, so its best reading counts. 0 where it is unknown."""
    return max(speed.link_width or 0 for speed in gpu.speeds)


def _troubles(
    gpu: RankGpu, usual_clock: float | None, usual_width: int
) -> Iterator[tuple[float, str, Circumstance | None]]:
    clock = _clock(gpu)
    # A GPU that has nothing to do lowers its clock too, so a limit must be named in every reading.
    limits = list(dict.fromkeys(limit for speed in gpu.speeds for limit in speed.limits))
    if clock and all(speed.limits for speed in gpu.speeds):
        fault = next((circumstance for limit, circumstance in _FAULTS.items() if limit in limits), None)
        # With no other GPU to compare, only a fault counts: one under full load is often at its power cap.
        expected = usual_clock or (gpu.speeds[0].top_clock if fault else None)
        if expected and clock <= _SLOWER * expected:
            against = "the job's others at" if usual_clock else "could run at"
            yield (
                clock / expected,
                f"runs at {clock:.0f} MHz ({', '.join(limits)}), and {against} {expected:.0f}",
                fault,
            )
    if 0 < (width := _link_width(gpu)) < usual_width:
        yield 1.0, f"has a PCIe link of {width} lanes, and the job's others have {usual_width}", "narrow-link"
