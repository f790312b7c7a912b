"""Whether another attempt is worth its GPU hours."""

from gpudoctor.causes.catalogue import CATALOGUE
from gpudoctor.model.supervision import AttemptEnd, AttemptProgress, Decision, Plan
from gpudoctor.model.wording import count

# Usually the job's own fault, but they also strike by chance. Only a second attempt tells which.
_WORTH_A_SECOND_TRY = frozenset(
    {"user-exception", "cuda-context-corrupt", "cuda-oom", "host-oom", "shm-exhausted"}
)
_FINAL = {
    "gpu-hardware": "a GPU needs a reset or repair",
    "time-limit": "the scheduler's time limit was reached",
}
_WORK_WAS_DONE = 'the work was done; "driver shutting down" came afterwards, at exit'
_CANNOT_START = {
    126: "a set-up error: a command could not be run",
    127: "a set-up error: a command was not found",
}
_SECONDS_THAT_IMPLY_PROGRESS = 600.0


def decide(plan: Plan, outcomes: list[AttemptEnd]) -> Decision:
    """What to do after the last of `outcomes`."""
    last = outcomes[-1]
    if last.stop_signal:
        return Decision("stop", f"told to stop by {last.stop_signal}")
    if last.status == 0 and not last.ended_by_us:
        return Decision("done", "the job finished")
    if reason := _asked_to_stop(plan, last) or last.obstacle or _hopeless(last):
        return Decision("stop", reason)
    if (
        len(outcomes) > 1
        and _same_failure(outcomes[-2], last)
        and not advanced(outcomes[-2].progress, last.progress)
    ):
        return Decision("stop", "the same failure twice running, with no progress between")
    if len(outcomes) > plan.max_restarts:
        return Decision("stop", f"the limit of {count(plan.max_restarts, 'restart')} was reached")
    return Decision("restart", _hope(last))


def final_status(last: AttemptEnd) -> int:
    """The job's own, except that a job which we gave up on never reads as a success."""
    return 1 if last.status == 0 and last.ended_by_us else last.status


def advanced(before: AttemptProgress, after: AttemptProgress) -> bool:
    """By the best sign there is. A job that starts from scratch gets as far as before, and no further."""
    saved_more = bool(after.checkpoints - before.checkpoints)
    if not after.position:
        return saved_more or after.working_seconds > _SECONDS_THAT_IMPLY_PROGRESS
    if not before.position:
        return True
    epoch, step = before.position
    if after.position == (epoch, step + 1) and after.checkpoints:
        return saved_more  # It may only have announced the step that it then failed at again.
    return after.position > before.position


def _asked_to_stop(plan: Plan, outcome: AttemptEnd) -> str | None:
    codes = plan.stop_codes & {outcome.status, *outcome.rank_statuses}
    return f"status {min(codes)} is a --stop-code" if codes and not outcome.ended_by_us else None


def _hopeless(outcome: AttemptEnd) -> str | None:
    cause = CATALOGUE.get(outcome.report.cause or "")
    # A hang gets its restart, whether we ended it or the job's own timeout did.
    if outcome.ended_by_us or (cause and cause.kind == "wait"):
        return None
    if cause is None:
        return _CANNOT_START.get(outcome.status)
    if cause.code == "driver-shutdown":  # Any exit can print it, early ones too.
        return _WORK_WAS_DONE if outcome.report.finish_logged else None
    futile = outcome.report.restart_helps is False and cause.code not in _WORTH_A_SECOND_TRY
    if futile or cause.code == "time-limit":
        return _FINAL.get(cause.code, f"a set-up error that a restart would meet again ({cause.code})")
    return None


def _same_failure(first: AttemptEnd, second: AttemptEnd) -> bool:
    return _signature(first) == _signature(second)


def _signature(outcome: AttemptEnd) -> tuple[object, ...]:
    """The cause and the user's line, but not the rank: a bug strikes whichever gets there first."""
    report = outcome.report
    places = {(link.file, link.line) for link in report.chain if link.file and not link.victim}
    return report.cause, places, None if outcome.ended_by_us else outcome.status


def _hope(outcome: AttemptEnd) -> str:
    if outcome.ended_by_us:
        return "only new processes can end the wait"
    if outcome.report.cause == "cuda-context-corrupt":
        return "only a new process gets a new CUDA context"
    if outcome.report.restart_helps:
        return "such a failure often passes"
    return "one more try will show whether it struck by chance"
