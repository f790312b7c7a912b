"""Waits for other ranks and for the GPU."""

from gpudoctor.causes.entry import Cause
from gpudoctor.causes.fixes.collectives import SLOWER_LINKS, TEST_THE_LINKS
from gpudoctor.causes.line_sign import LineSign, signs
from gpudoctor.causes.remedy import Remedy, with_risk
from gpudoctor.model.facts import Facts

POINT_TO_POINT = ("send", "recv")
TRANSFERS = "send/recv"  # Some that were posted together or ahead, so that nothing shows their peers.
# How the names begin of the calls that no rank can finish before every member has entered them.
SYNCHRONISING = ("all_", "barrier", "reduce_scatter")
ROOTED = (
    "broadcast",
    "gather",
    "reduce",
    "scatter",
)  # Whoever only sends in one may finish it and run ahead.

_UNUSED_PARAMETERS = "pass find_unused_parameters=True to DistributedDataParallel"
_AGREE = "All-reduce the answer, or broadcast rank 0's, before acting on it."
_BROADCASTING_BUFFERS = r"parallel/distributed\.py:_sync_(?:module_)?buffers$"
_FORWARD_BROADCASTS = (
    "DDP's forward broadcasts the model's buffers, such as BatchNorm's, and so waits for every rank"
)
_UNEVEN_INPUTS = (
    "give every rank as many batches, with DistributedSampler or torch.distributed.algorithms.Join"
)

_TEST_THE_LINKS = with_risk(f"The first all-reduce may never have returned. {TEST_THE_LINKS}", SLOWER_LINKS)

NEW_GROUP = Remedy(
    condition="it waits in new_group",
    inside=r":new_group$",
    text="Call new_group on every rank, members or not, in the same order.",
)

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
        remedies=("Look at what the rank that has not arrived is doing.",),
        remedies_if=(
            Remedy(
                condition="nothing shows whether the ranks are in the same call",
                needs=Facts(standing="unnumbered"),
                text="Compare the ranks' lines with `gpudoctor stacks`, and run the job under `gpudoctor run`, "
                "which turns torch's flight recorder on.",
                because="no sequence number shows whether they are in one call, or even in one process group",
            ),
        ),
        restart="yes",
        awaited="did not arrive at a collective, and the others wait",
        lines=(
            LineSign("«missing ranks: »1, 3", r"missing ranks: (?P<ranks>\d[\d, ]*)", "wait"),
            LineSign(
                "broadcasted by subset of ranks and are «waiting for remainder of ranks» for more than "
                "60 seconds.",
                weight="wait",
            ),
            # vLLM and SGLang log this just before their first all-reduce.
            LineSign(
                "vLLM« is using nccl==»2.21.5",
                weight="wait",
                remedy=_TEST_THE_LINKS,
                routine=True,
                until="is assigned as|P2P|[Ll]oad|message queue|Init torch distributed ends",
            ),
            LineSign(
                "This thread has been waiting for `Acquire clique` for 10 seconds «and may be stuck».",
                weight="wait",
                until="This thread is unstuck",
            ),
        ),
    ),
    Cause(
        code="collective-mismatch",
        kind="wait",
        waits_for="peers",
        lasting=True,
        title="Ranks are waiting for each other in different collectives",
        doing="{is} in a different collective from {its} peers",
        explanation=(
            "All members of a group must issue the same collectives, with the same sizes, in the same order. "
            "These took different paths: uneven inputs, a branch on the rank or the data, groups used in a "
            "different order, or sends that all come before their receives."
        ),
        remedies=(
            "Make every rank reach the same collectives in the same order. TORCH_DISTRIBUTED_DEBUG=DETAIL turns "
            "the hang into an error at the first difference.",
        ),
        remedies_if=(
            Remedy(
                condition="sends and receives wait in a cycle",
                needs=Facts(standing="exchange-cycle"),
                text="Post sends and receives together with batch_isend_irecv, or let one side receive first.",
            ),
            Remedy(
                condition="every rank waits to receive",
                needs=Facts(standing="all-receive"),
                text="Nobody sends. Look for a path that skips a send, such as a continue; if there is none, let "
                "one side send first, or post both together with batch_isend_irecv.",
            ),
            NEW_GROUP,
            # torch/nn/parallel/distributed.py, _pre_forward
            Remedy(
                condition="one rank alone runs forward through DDP",
                needs=Facts(under_rank_test=True),
                inside=_BROADCASTING_BUFFERS,
                text="To evaluate on one rank, call model.module, and not the DDP wrapper. Or run forward on every "
                "rank.",
                because=_FORWARD_BROADCASTS,
            ),
            Remedy(
                condition="the call is inside `if rank == ...`",
                needs=Facts(under_rank_test=True),
                text="Call {call} on every rank, outside `if rank == ...`: it waits for the others.",
            ),
            Remedy(
                condition="a send or receive waits for a rank that is in a collective",
                needs=Facts(standing="unanswered-transfer"),
                text="One side left out its half of a send and receive, or came to a collective before it. Make "
                "both sides run the same number of transfers, and reach collectives in the same order.",
            ),
            Remedy(
                condition="only the sizes differ",
                needs=Facts(sizes_differ=True),
                text="Give the tensors of this call the same size and type on every rank, by padding if need be.",
            ),
            Remedy(
                condition="only some ranks are in a branch",
                text=f"All ranks must agree on `{{branch}}`, or the call under it must move out. {_AGREE}",
                because="only some ranks are inside `{branch}`",
            ),
            Remedy(
                condition="a rank can skip a step alone",
                text=f"No rank may skip a step alone: all must agree on `{{skip}}`. {_AGREE} If they do agree, look "
                "for uneven inputs or unused parameters.",
            ),
            Remedy(
                condition="a rank can leave the loop alone",
                text=f"All ranks must agree on `{{leave}}`. {_AGREE} If they do agree, one ran out of input first, so "
                f"{_UNEVEN_INPUTS}.",
                because="only some ranks are still in the loop that `{leave}` ends",
            ),
            Remedy(
                condition="a rank runs forward through DDP more often than the others",
                inside=_BROADCASTING_BUFFERS,
                text=f"To evaluate, call model.module, or pass broadcast_buffers=False. To train, {_UNEVEN_INPUTS}.",
                because=_FORWARD_BROADCASTS,
            ),
            Remedy(
                condition="a rank got through a backward pass that the others are still in",
                needs=Facts(left_backward="in-same-step"),
                text=f"If a step can skip part of the model, {_UNUSED_PARAMETERS}. No rank may skip backward() alone.",
            ),
            Remedy(
                condition="a rank ran fewer steps than the others",
                needs=Facts(left_backward="a-step-early"),
                text=f"One side ran out of input first, so {_UNEVEN_INPUTS}.",
            ),
            Remedy(
                condition="only some ranks are in backward, and their steps are unknown",
                needs=Facts(left_backward="at-unknown-step"),
                text=f"If a step can skip part of the model, {_UNUSED_PARAMETERS}. If a rank can run out of input "
                f"first, {_UNEVEN_INPUTS}.",
            ),
        ),
        restart="once",
        lines=(
            *signs(
                "timeout",
                "RuntimeError: «Detected mismatch between collectives» on ranks.",
                "RuntimeError: «DDP expects same model across all ranks», but Rank 0 has 161 params",
                "[enforce fail at pair.cc:446] «op.preamble.length <= op.nbytes». 128 vs 4",
                "RuntimeError: params[0] in this process with sizes [10] «appears not to match sizes of "
                "the same param» in process 0.",
                "«Received data size doesn't match expected size». Is there a distributed collective "
                "mismatch in your code?",
                "RuntimeError: «Detected a disagreement on list» length between rank0 and rank1",
                "AssertionError: «sync_global_devices name mismatch» ('save')",
            ),
            LineSign(
                "NCCL WARN «Message truncated» : received 1024 bytes instead of 256",
                r"NCCL|MPI|received \d+ bytes",
                "timeout",
            ),
            LineSign(
                "«Mismatched »ALLREDUCE tensor shapes: One rank sent a tensor of shape [4]",
                r"Mismatched (?:\w+ tensor shapes|\w+ operations|data types: One rank)",
                "timeout",
            ),
            # An object collective took another collective's data for a size.
            LineSign(
                "torch.OutOfMemoryError: CUDA out of memory. «Tried to allocate more than 1EB» memory.",
                weight="timeout",
                overrides=True,
            ),
            LineSign(
                "RuntimeError: «disagreement between rank»0 and rank1: rank0: [3], rank1: [4]",
                weight="timeout",
            ),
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
