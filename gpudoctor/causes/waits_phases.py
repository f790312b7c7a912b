"""Waits named after the phase of the job that they interrupt."""

from gpudoctor.causes.entry import Cause, FrameSign
from gpudoctor.causes.line_sign import LineSign, signs

CAUSES = (
    Cause(
        code="dataloader-wait",
        kind="wait",
        phase=True,
        title="A rank is waiting for its DataLoader",
        doing="wait{s} for {its} DataLoader",
        explanation=(
            "Batches arrive in order, so one worker stuck in __getitem__ starves its rank. That rank never "
            "enters the next collective, and the others later die of a timeout that looks like a network fault."
        ),
        remedies=(
            "Set DataLoader(timeout=...) so that a stuck worker fails fast, and stage the data on local disk.",
            "Try num_workers=0 as a test: if it still hangs the storage is at fault, otherwise the worker is.",
        ),
        restart="yes",
        blames_speaker=True,
        frames=(
            FrameSign(r"(^|/)dataloader\.py$", "_next_data _get_data _try_get_data _reset"),
            FrameSign(r"torchdata/.*\.py$|dali/plugin/.*\.py$", "__next__ _next_data"),
        ),
        lines=(LineSign("_try_get_data", weight="wait"),),  # In dumps too torn to read.
    ),
    Cause(
        code="checkpoint-wait",
        kind="wait",
        takes_long=True,
        phase=True,
        title="A checkpoint is not getting written or read",
        doing="{is} stuck in a checkpoint",
        explanation=(
            "A rank is saving or loading a checkpoint and no bytes move. Usually the storage has stalled, or "
            "a background writer has. The other ranks wait for it at the next barrier."
        ),
        remedies=(
            "Check the storage that holds the checkpoints; a half-written one must not be resumed from.",
            "Write to local disk and copy in the background, or raise the process group's timeout.",
        ),
        restart="yes",
        frames=(
            FrameSign(r"(^|/)serialization\.py$", "save _save _legacy_save load _load _legacy_load"),
            FrameSign(r"distributed/checkpoint/|dist_checkpointing/|checkpoint_engine/|orbax/checkpoint/"),
            FrameSign(r"safetensors/\w+\.py$", "save_file save_model load_file"),
            FrameSign("", "save_checkpoint _save_checkpoint load_checkpoint save_pretrained _atomic_save"),
        ),
    ),
    Cause(
        code="compile-wait",
        kind="wait",
        takes_long=True,
        phase=True,
        title="A rank is waiting for a compiler",
        doing="wait{s} for a compile",
        explanation=(
            "An extension, a Triton kernel or torch.compile is being built. One rank builds while the others "
            "wait for its lock or in a collective. A first build can outlast the collective timeout."
        ),
        remedies=(
            "If the compiler is running, wait. Build ahead of time, and keep the caches on local disk "
            "(TORCH_EXTENSIONS_DIR, TRITON_CACHE_DIR, TORCHINDUCTOR_CACHE_DIR).",
            "If Inductor's pool is stuck, set TORCHINDUCTOR_COMPILE_THREADS=1.",
        ),
        restart="yes",
        frames=(
            FrameSign(r"(^|/)cpp_extension\.py$", "_jit_compile _run_ninja_build load load_inline"),
            FrameSign(r"_dynamo/convert_frame\.py$|_inductor/(async_compile|codecache|cpp_builder)\.py$"),
            FrameSign(r"_inductor/compile_fx\.py$", "compile_fx compile_fx_inner _compile_fx_inner"),
            FrameSign(r"triton/(compiler/|runtime/(build|cache)\.py$)|flashinfer/jit/"),
            FrameSign(r"op_builder/builder\.py$", "jit_load"),
            FrameSign(r"jax/_src/compiler\.py$"),
        ),
        lines=(LineSign("Very slow compile?", weight="wait"),),
    ),
    Cause(
        code="shutdown-wait",
        kind="wait",
        phase=True,
        title="A rank cannot finish exiting",
        doing="{is} stuck while exiting",
        explanation=(
            "The program has ended but the process has not: a non-daemon thread or a child still runs, or "
            "NCCL or CUDA teardown is blocked. If other ranks still wait in a collective, this one ran out of "
            "input before they did."
        ),
        remedies=(
            "Tear process groups down before the CUDA runtime unloads: call barrier() and then "
            "destroy_process_group() on every rank. Stop background threads first, or make them daemons.",
            "If ranks can have uneven inputs, use DistributedSampler or torch.distributed.algorithms.Join.",
        ),
        restart="once",
        frames=(
            FrameSign(r"(^|/)threading\.py$", "_shutdown", "wait{s} at exit for a thread"),
            FrameSign(r"(^|/)util\.py$", "_exit_function", "wait{s} at exit for a child or a queue"),
            FrameSign(r"futures/(thread|process)\.py$", "_python_exit", "wait{s} at exit for a pool"),
            FrameSign(
                r"distributed_c10d\.py$",
                "destroy_process_group _shutdown_backend _abort_process_group",
                "{is} stuck in destroy_process_group",
                tag="teardown",
            ),
            FrameSign(
                r"wandb/", "finish _finish teardown _teardown _atexit_cleanup", "wait{s} at exit for wandb"
            ),
            FrameSign(r"(^|/)weakref\.py$", "_exitfunc"),
            FrameSign("", "Py_FinalizeEx Py_Finalize __run_exit_handlers ncclCommDestroy ncclCommFinalize"),
            FrameSign("", "~ProcessGroupNCCL ~ProcessGroupGloo"),
        ),
    ),
    Cause(
        code="rendezvous-wait",
        kind="wait",
        waits_for="peers",
        phase=True,
        title="The ranks have not all joined",
        doing="wait{s} for the other ranks to join",
        explanation=(
            "init_process_group returns only once every rank has arrived. One is missing: it never started, "
            "{is} stuck earlier, cannot reach the master, or the world size counts ranks that do not exist."
        ),
        remedies=(
            "Compare the world size with the ranks launched, and check that every node started and can reach "
            "MASTER_ADDR:MASTER_PORT.",
            "Every rank must call new_group, in the same order. Set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME.",
        ),
        restart="yes",
        frames=(
            FrameSign(
                r"distributed_c10d\.py$",
                "init_process_group _new_process_group_helper _store_based_barrier new_group _new_group_with_tag",
            ),
            FrameSign(r"distributed/rendezvous\.py$|elastic/rendezvous/"),
            FrameSign(r"elastic/agent/server/api\.py$", "_rendezvous"),
            FrameSign(r"jax/_src/distributed\.py$", "initialize"),
            FrameSign("", "ncclCommInitRank ncclCommInitRankConfig connectFullMesh broadcastUniqueNCCLID"),
            FrameSign("", "ncclCommInitRankFunc bootstrapInit MPI_Init_thread PMPI_Init_thread"),
        ),
        source=r"store\w*(\(\))?\.(wait|get)\(",
        lines=(
            *signs(
                "wait",
                "Waiting in store based barrier",
                "Waiting for creating a placement group",
                "is waiting for enough nodes to join",
            ),
            LineSign("client socket has failed to connect", "retrying", "wait", overrides=True),
        ),
    ),
)
