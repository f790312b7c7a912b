"""Waits for other ranks and for the GPU."""

from gpudoctor.causes.entry import Cause
from gpudoctor.causes.line_sign import LineSign, signs

POINT_TO_POINT = ("send", "recv")
# How the names begin of the calls that no rank can finish before every member has entered them.
SYNCHRONISING = ("all_", "barrier", "reduce_scatter")
ROOTED = (
    "broadcast",
    "gather",
    "reduce",
    "scatter",
)  # Whoever only sends in one may finish it and run ahead.

CAUSES = (
    Cause(
        code="collective-wait",
        kind="wait",
        waits_for="peers",
        polls=True,
        spins=True,
        title="Ranks are waiting in a collective",
        doing="wait{s} in a collective",
        explanation=(
            "A collective ends only when every member has entered it, so the waiting ranks are victims of the "
            "one that has not. When every member is inside the same one, suspect a GPU or the fabric."
        ),
        remedies=(
            "Look at what the rank that has not arrived is doing.",
            "If all have arrived, look for Xid lines in each node's kernel log, and check the links "
            "(nvidia-smi nvlink -e, ibstat).",
        ),
        restart="yes",
        awaited="did not arrive at a collective, and the others wait",
        lines=(
            LineSign("missing ranks: ", r"missing ranks: (?P<ranks>\d[\d, ]*)", "wait"),
            *signs("wait", "waiting for remainder of ranks", "and may be stuck"),
        ),
    ),
    Cause(
        code="collective-mismatch",
        kind="wait",
        waits_for="peers",
        lasting=True,
        title="Ranks are waiting for each other in different collectives",
        doing="{is} in another collective than {its} peers",
        explanation=(
            "All members of a group must issue the same collectives, with the same sizes, in the same order. "
            "These took different paths: uneven inputs, a branch on the rank or the data, groups used in a "
            "different order, or sends that all come before their receives."
        ),
        remedies=(
            "Make every rank reach the same collectives in the same order; for uneven inputs use "
            "DistributedSampler or torch.distributed.algorithms.Join.",
            "TORCH_DISTRIBUTED_DEBUG=DETAIL turns the hang into an error at the first difference.",
        ),
        restart="yes",
        lines=(
            *signs(
                "timeout",
                "Detected mismatch between collectives",
                "DDP expects same model across all ranks",
                "op.preamble.length <= op.nbytes",
                "appears not to match sizes of the same param",
                "Received data size doesn't match expected size",
                "Detected a disagreement on list",
            ),
            LineSign("Message truncated", r"NCCL|MPI|received \d+ bytes", "timeout"),
            LineSign(
                "Mismatched ",
                r"Mismatched (?:\w+ tensor shapes|\w+ operations|data types: One rank)",
                "timeout",
            ),
            # An object collective took another collective's data for a size.
            LineSign("Tried to allocate more than 1EB", weight="timeout", overrides=True),
            LineSign("disagreement between rank", weight="timeout"),
        ),
    ),
    Cause(
        code="gpu-sync-wait",
        kind="wait",
        waits_for="gpu",
        spins=True,
        title="A rank is waiting for its GPU",
        doing="wait{s} for {its} GPU",
        explanation=(
            "The host spins until the kernels queued so far have finished. In a distributed job the kernel is "
            "usually a collective that waits for another rank; otherwise it is slow, endless, or on a sick GPU."
        ),
        remedies=(
            "In a distributed job, look at the other ranks first. Otherwise check the kernel log for Xid lines.",
            "CUDA_LAUNCH_BLOCKING=1 makes the stack show the kernel that does not return.",
        ),
        restart="yes",
        source=r"\.(item|cpu|tolist|nonzero|synchronize)\(",
    ),
)
