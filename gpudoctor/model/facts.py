"""What is known about one failure, standstill or loss of time, as far as it bears on the fix."""

from typing import Literal

from msgspec import Struct

from gpudoctor.model.memory import PoolKind
from gpudoctor.model.profile import Blocker

Phase = Literal["start-up", "forward", "backward", "optimizer", "evaluation", "generation", "saving"]
Scheduler = Literal["slurm", "pbs", "lsf", "kubernetes"]
Activity = Literal["preparing", "pausing"]  # The data before the first step, or between steps, as to save.
Engine = Literal["vllm", "sglang"]
Trainer = Literal["verl", "megatron", "transformers", "lightning"]
Misplaced = Literal["weights-on-cpu", "inputs-on-cpu", "on-two-gpus"]
Shortage = Literal[
    "impossible",  # The request is larger than the card.
    "other-holder",
    "stray-contexts",  # Several other processes each hold about a context's worth.
    "fragmented",
    "one-large-request",  # For more than half of the card.
    "full",
]
Standing = Literal[
    "all-entered",  # Sequence numbers show every member inside one call.
    "unnumbered",  # All wait, and nothing shows whether in the same call.
    "exchange-cycle",
    "all-receive",
    "unanswered-transfer",
]
LeftBackward = Literal["in-same-step", "a-step-early", "at-unknown-step"]
ResourceState = Literal["fifo", "file", "held-lock", "stale-lock", "local-peer"]
LockState = Literal["cycle", "forked", "lost-threads", "nobody-to-wake-it", "nobody-to-release-it"]
GpuFault = Literal["hot", "braked", "narrow-link"]
Kept = Literal["graphs", "cached-calls", "items", "loose-tensors", "native", "gaps"]


class Facts(Struct, kw_only=True, omit_defaults=True):
    """A field that is None is unknown, which is not the same as False. Sizes are in bytes, and times in seconds."""

    # The job's own words, which a remedy's patterns search.
    message: str | None = None  # The error, with all its lines.
    around: str | None = None  # The lines before and after the error.
    stack: str | None = None  # A line of `file:function` for each frame, the innermost first.

    # Where a failure came from.
    exception: str | None = None  # Its class, without the module.
    raised_by: Literal["user", "library"] | None = None  # Whose code raised it.
    library: str | None = None  # The package that raised it.
    from_checkout: bool | None = None  # That package is not installed, so the user may have changed it.
    place: str | None = None  # The innermost line of the user's own code.
    phase: Phase | None = None
    misplaced: Misplaced | None = None  # Of tensors that should be on one device.
    host: str | None = None
    only_on: str | None = None  # The ranks that raised it, where rank 0 was spared.
    action: str | None = None  # What the sign or the Xid that was found itself calls for.

    # The job that it befell.
    scheduler: Scheduler | None = None
    job: str | None = None  # The scheduler's number for it.
    supervised: bool | None = None  # gpudoctor ran it, and has looked for an OOM kill already.
    engine: Engine | None = None
    trainer: Trainer | None = None
    worked: bool | None = None  # The log shows progress.
    step: str | None = None  # The last, such as "epoch 3, step 400".
    many_steps: bool | None = None
    time_to_go: float | None = None  # By the job's own last estimate.
    silence: float | None = None  # From the last progress to the end.
    fell_silent: bool | None = None  # For longer than a step is likely to take.
    activity: str | None = None  # A line just before the failure that tells of long work.
    activity_is: Activity | None = None
    checkpoint: str | None = None  # The one that was being loaded.
    earlier_checkpoint: str | None = None  # The last other one that was saved.

    # A full GPU.
    has_sizes: bool | None = None  # PyTorch's allocator says how much it asked for.
    shortage: Shortage | None = None
    asked: int | None = None
    capacity: int | None = None
    free: int | None = None
    tensors: int | None = None
    cache: int | None = None  # Reserved by PyTorch, and not allocated.
    others: int | None = None  # Held by other processes.

    # How the ranks of a standstill stand to each other.
    standing: Standing | None = None
    first_collective: bool | None = None  # They wait in the first collective of the whole job.
    timeout: float | None = None
    sizes_differ: bool | None = None
    left_backward: LeftBackward | None = None  # How one side got out of a backward pass that the other is in.
    # The tests at which they may have parted, as the user's code has them.
    branch: str | None = None
    skip: str | None = None
    leave: str | None = None
    too_few_launched: bool | None = None

    # One thread's wait.
    call: str | None = None  # The library function that the user's line calls.
    under_rank_test: bool | None = None
    resource: ResourceState | None = None
    path: str | None = None
    storage: str | None = None  # The mount that holds `path`, or else `path`.
    process: str | None = None  # Who is at the other end, or in the way.
    traced: bool | None = None
    only_thread: bool | None = None
    lock: LockState | None = None
    holder_waits: bool | None = None  # Whoever holds the lock waits for the job in turn.
    parent_waits: bool | None = None
    child_failed: bool | None = None
    awaited_task: Literal["in-a-cycle", "not-running"] | None = None

    # A start that does not happen.
    address: str | None = None
    port: int | None = None
    route: str | None = None  # Such as "from n1 to n0".
    interface: str | None = None  # The one that faces the other nodes.
    setting: str | None = None  # An option or a variable, with the value that would work.
    named_by_launcher: bool | None = None  # The launcher chose the master's name, and not the user.

    # A loss of time.
    has_stacks: bool | None = None
    pipeline: bool | None = None
    late_in: Literal["own-line", "lone-sync"] | None = None
    workers: Literal["none", "starved", "computing", "waiting"] | None = None
    blocked_on: Blocker | None = None
    explicit_collection: bool | None = None
    throttled: bool | None = None
    pinned: bool | None = None
    cpus_taken_by: Literal["own-threads", "others"] | None = None
    gpu_fault: GpuFault | None = None

    # The memory of a job that runs.
    pool: PoolKind | None = None
    limited_by_cgroup: bool | None = None
    keeps: Kept | None = None  # What the growth consists of. The last three are in no Python container.
    container: str | None = None
    in_workers: bool | None = None
    holder_is_orphan: bool | None = None
