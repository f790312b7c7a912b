"""PyTorch: torch.distributed, autograd, checkpoints and extensions."""

from gpudoctor.causes.entry import FrameSign
from gpudoctor.causes.waits_peers import TRANSFERS
from gpudoctor.frameworks.registry.entry import Frames, Framework, KeptLocals, Precedence, RankVariables

MASTER_ADDRESS = "MASTER_ADDR"
MASTER_PORT = "MASTER_PORT"
BLOCKING_WAIT = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")  # The second is its older name.
OMP_THREADS = "OMP_NUM_THREADS"
STORE_THREAD = "pt_tcpstore"  # How the name of the thread that serves a TCPStore begins.
STORE_FROM_VARIABLES = "_env_rendezvous_handler"  # The function that connects to MASTER_ADDR.
NO_SUCH_MASTER = r"network addresses of .* cannot be retrieved"
SPAWN_INDEX = "i"  # The variable in which torch.multiprocessing.spawn counts a node's ranks.

_C10D = r"distributed_c10d\.py$"
_DDP = r"parallel/distributed\.py$"
_SPAWN = r"torch/multiprocessing/spawn\.py$"
_OPERATIONS = {
    "all_gather": "all_gather",
    "all_gather_into_tensor": "all_gather",
    "all_gather_single": "all_gather",
    "all_gather_object": "all_gather",
    "_all_gather_base": "all_gather",
    "all_reduce": "all_reduce",
    "all_reduce_coalesced": "all_reduce",
    "all_to_all": "all_to_all",
    "all_to_all_single": "all_to_all",
    "barrier": "barrier",
    "monitored_barrier": "barrier",
    "broadcast": "broadcast",
    "broadcast_object_list": "broadcast",
    "gather": "gather",
    "gather_object": "all_gather",
    "recv": "recv",
    "recv_object_list": "recv",
    "reduce": "reduce",
    "reduce_scatter": "reduce_scatter",
    "reduce_scatter_single": "reduce_scatter",
    "reduce_scatter_tensor": "reduce_scatter",
    "_reduce_scatter_base": "reduce_scatter",
    "scatter": "scatter",
    "scatter_object_list": "broadcast",
    "send": "send",
    "send_object_list": "send",
}

FRAMEWORK = Framework(
    rank_variables=(
        RankVariables(
            rank="RANK",
            local_rank="LOCAL_RANK",
            world_size="WORLD_SIZE",
            local_size="LOCAL_WORLD_SIZE",
            precedence=Precedence.TRAINER,
        ),
    ),
    launch_variables=(MASTER_ADDRESS, MASTER_PORT),
    libraries={"job": ("/libtorch",)},
    threads={
        "group": ("pt_gloo", "gloo_tcp", "pt_nccl"),
        "gpu": ("pt_nccl",),
        "transport": ("pt_gloo_runloop", "gloo_tcp_loop"),
        "collective": ("pt_gloo_runloop",),
        "backward": ("pt_autograd",),
    },
    packages=("torch",),
    other_variables=(*BLOCKING_WAIT, OMP_THREADS),
    source_paths=(
        r"/torch/(?:distributed/|autograd/|nn/(?:modules|parallel)/|utils/(?:data/|_)|_tensor\.py)",
    ),
    operations={**_OPERATIONS, "batch_isend_irecv": TRANSFERS, "_wait_batch_p2p": TRANSFERS},
    waits={
        "checkpoint-wait": (
            FrameSign(r"(^|/)serialization\.py$", "save _save _legacy_save load _load _legacy_load"),
            FrameSign(r"distributed/checkpoint/"),
        ),
        "compile-wait": (
            FrameSign(r"(^|/)cpp_extension\.py$", "_jit_compile _run_ninja_build load load_inline"),
        ),
        "shutdown-wait": (
            FrameSign(
                _C10D,
                "destroy_process_group _shutdown_backend _abort_process_group",
                "{is} stuck in destroy_process_group",
                tag="teardown",
            ),
            FrameSign("", "~ProcessGroupNCCL ~ProcessGroupGloo"),
        ),
        "rendezvous-wait": (
            FrameSign(_C10D, "init_process_group _new_process_group_helper _store_based_barrier"),
            FrameSign(_C10D, "new_group _new_group_with_tag"),
            FrameSign(r"distributed/rendezvous\.py$"),
            FrameSign("", "connectFullMesh broadcastUniqueNCCLID"),
        ),
        "collective-wait": (
            FrameSign(
                _C10D
            ),  # Releases add and rename collectives. Joining and leaving are phases, which count first.
            FrameSign(
                r"autograd/(graph|__init__)\.py$",
                "_engine_run_backward backward",
                "wait{s} in backward",
                tag="backward",
            ),
            FrameSign(_DDP, "_pre_forward _sync_buffers _distributed_broadcast_coalesced"),
            FrameSign(_DDP, "_check_global_requires_backward_grad_sync _match_all_reduce_for_bwd_pass"),
            FrameSign(
                r"distributed/utils\.py$", "_verify_param_shape_across_processes _sync_params_and_buffers"
            ),
            FrameSign(r"_functional_collectives\.py$", "wait_tensor"),
            FrameSign(r"pipelining/schedules\.py$", "_wait_batch_p2p"),
            FrameSign("", "finalize_backward waitSend waitRecv"),
        ),
        "gpu-sync-wait": (
            FrameSign(r"cuda/(__init__|streams)\.py$", "synchronize"),
            FrameSign(r"grad_scaler\.py$", "_maybe_opt_step"),
            FrameSign(r"torch/_tensor\.py$", "__format__"),
        ),
        "file-lock": (FrameSign(r"file_baton\.py$", "wait", "wait{s} for a build lock", tag="build-lock"),),
    },
    frames={
        "training": (Frames(r"torch/(autograd|optim|nn/modules)/"),),
        "launcher": (Frames(_SPAWN),),
        "spawned-rank": (Frames(_SPAWN, "_wrap"),),
    },
    kept_locals=(
        KeptLocals(
            "torch/distributed/distributed_c10d.py",
            ("dst", "src", "group_dst", "group_src", "rank", "world_size"),
            options=("group",),
        ),
        KeptLocals("torch/multiprocessing/spawn.py", (SPAWN_INDEX,)),
        KeptLocals("torch/utils/cpp_extension.py", paths=("build_directory",)),
    ),
)
