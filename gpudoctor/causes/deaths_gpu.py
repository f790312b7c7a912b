"""Deaths on a GPU that was working."""

from gpudoctor.causes.entry import Cause
from gpudoctor.causes.line_sign import ABOUT_A_GPU, LineSign, signs

_SOMEONE_ELSES_MEMORY = "Another process holds this GPU's memory: find it with `gpudoctor fds`."
_OTHER_MAKER = "Drain the node that holds the faulty device, and restart the job on other nodes."
_AMD_RESET = (
    "The driver reset a GPU that had stopped answering, so every job on it lost its state. Rerun with "
    "AMD_SERIALIZE_KERNEL=3 to find the kernel; if different jobs meet this on one GPU, drain its node."
)
_AMD_FAULT = (
    "Rerun the failing batch with AMD_SERIALIZE_KERNEL=3 to find the kernel; check indices, labels and token "
    "ids against their tables."
)
_LESS_MEMORY = "Lower the batch size or sequence length, or turn on activation checkpointing or sharding."

CAUSES = (
    Cause(
        code="gpu-hardware",
        kind="death",
        title="A GPU has a hardware fault",
        doing="hit a GPU hardware fault",
        explanation="The driver reported a fault of the GPU itself: uncorrectable memory errors, a broken "
        "NVLink, failed firmware or a card that left the bus. Jobs on it die with CUDA errors or hang, and "
        "so does the next job.",
        remedies=(
            "Drain the node and restart the job on other nodes.",
            "Look for Xid lines with `dmesg -T | grep -i xid`, and keep the output of nvidia-bug-report.sh.",
            "Reset the GPU or reboot the node, then run `dcgmi diag -r 3` before giving it back.",
        ),
        restart="never",
        restart_reason="a GPU needs a reset or repair",
        explains=(
            "cuda-context-corrupt",
            "watchdog-stuck",
            "native-crash",
            "bad-device",
            "device-busy",
            "driver-mismatch",
            "network-error",
        ),
        lines=(
            *signs(
                "cause",
                "uncorrectable ECC error",
                "uncorrectable NVLink error",
                "ECC_UNCORRECTABLE",
                "NVLINK_UNCORRECTABLE",
                "cudaErrorECCUncorrectable",
                "cudaErrorNvlinkUncorrectable",
                "fallen off the bus",
                "GPU is lost",
                "GPU_IS_LOST",
                "GpuIsLost",
                "GPU requires reset",
                "Uncorrectable ECC error",
                "uncorrectable double bit error",
            ),
            LineSign("Unable to determine the device handle for GPU", "Unknown Error"),
            LineSign("Remapping Failure Occurred", r"Occurred +: Yes"),
            LineSign("RmInitAdapter failed", weight="hint"),
            LineSign("HW Exception by GPU", r"reason ?: ?ECC", remedy=_OTHER_MAKER),
            LineSign(
                "uncorrectable hardware errors detected",
                r"amdgpu.* [1-9]\d* (?:new )?unc",
                remedy=_OTHER_MAKER,
            ),
            LineSign("Megascale detects a hang", r"bad TPU", remedy=_OTHER_MAKER),
        ),
    ),
    Cause(
        code="cuda-oom",
        kind="death",
        title="A GPU ran out of memory",
        doing="ran out of GPU memory",
        explanation="An allocation on the GPU failed. Either the job needs more than the card has, its cache "
        "is fragmented, or another process holds the memory: an orphan of an earlier job, or a rank on the "
        "wrong GPU.",
        remedies=(
            _LESS_MEMORY,
            "If much is reserved but unallocated, set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
            "Check with `gpudoctor fds` and `gpudoctor contexts` that nobody else is on the GPU.",
        ),
        restart="once",
        lines=(
            # Its own share is listed as "this process", so a numbered process beside it is someone else.
            LineSign(
                "CUDA out of memory",
                r"^(?=.*this process has).*Process \d+ has (?:[4-9]|\d\d+)\.\d+ GiB",
                remedy=_SOMEONE_ELSES_MEMORY,
            ),
            LineSign("Free memory on device", "less than desired", remedy=_SOMEONE_ELSES_MEMORY),
            *signs(
                "cause",
                "CUDA out of memory",
                "HIP out of memory",
                "CUDA_ERROR_OUT_OF_MEMORY",
                "cudaErrorMemoryAllocation",
                "CUBLAS_STATUS_ALLOC_FAILED",
                "CUDNN_STATUS_ALLOC_FAILED",
                "CUSPARSE_STATUS_ALLOC_FAILED",
                "Failed to CUDA calloc",
                "cuda.OutOfMemoryError",
                "torch.OutOfMemoryError",
                "cuda.memory.OutOfMemoryError",
                "No available memory for the cache blocks",
                "Not enough memory. Please try to increase",
            ),
            LineSign(
                "ut of memory",
                r"(?i)(?:cuda|hip)\]? ?(?:runtime )?(?:error|failure)?[ :\d'(),]{0,9}out of memory",
            ),
            LineSign("RESOURCE_EXHAUSTED", r"(?i)^(?!.*host memory).*(?:out of memory|allocat)"),
            *(
                LineSign(text, remedy=_LESS_MEMORY)
                for text in ("Ran out of memory in memory space", "NPU out of memory", "XPU out of memory")
            ),
            LineSign("HSA_STATUS_ERROR_OUT_OF_RESOURCES", remedy=_LESS_MEMORY),
            LineSign("hipErrorOutOfMemory"),
            LineSign("OOM when allocating tensor", r"^(?!.*device:CPU)"),
            LineSign("KV cache", r"Error.*(?:larger than|is needed)"),
            LineSign("CUBLAS_STATUS_NOT_INITIALIZED", "cublasCreate", "vague"),
        ),
    ),
    Cause(
        code="cuda-context-corrupt",
        kind="death",
        title="A kernel faulted and ruined its CUDA context",
        doing="hit a sticky CUDA error",
        explanation="A kernel read a bad address or failed an assertion, often through an index or label out "
        "of range. Every later CUDA call in the process fails too, so the traceback shows where the error "
        "was noticed, not where it was made.",
        remedies=(
            "Rerun the failing batch with CUDA_LAUNCH_BLOCKING=1 to find the kernel; check indices, labels "
            "and token ids against their tables.",
            "Run custom kernels under `compute-sanitizer --tool memcheck`.",
            "If different jobs fail on the same GPU, look for Xid lines in dmesg.",
        ),
        restart="once",
        restart_reason="only a new process gets a new CUDA context",
        lines=(
            *signs(
                "cause",
                "illegal memory access",
                "device-side assert triggered",
                "an illegal instruction was encountered",
                "unspecified launch failure",
                "launch timed out and was terminated",
                "CUDA_ERROR_ILLEGAL_",
                "CUDA_ERROR_LAUNCH_FAILED",
                "CUDA_ERROR_ASSERT",
                "CUDA_ERROR_MISALIGNED_ADDRESS",
                "cudaErrorIllegalAddress",
                "cudaErrorLaunchFailure",
                "Invalid access of peer GPU memory",
            ),
            *(
                LineSign(text, remedy=_AMD_FAULT)
                for text in (
                    "Memory access fault by GPU",
                    "HSA_STATUS_ERROR_MEMORY_APERTURE_VIOLATION",
                    "HSA_STATUS_ERROR_MEMORY_FAULT",
                    "HSA_STATUS_ERROR_ILLEGAL_INSTRUCTION",
                    "HSA_STATUS_ERROR_EXCEPTION",
                    "hipErrorIllegalAddress",
                )
            ),
            LineSign("HW Exception by GPU", remedy=_AMD_RESET),
            LineSign("GPU reset begin!", "amdgpu", "vague", remedy=_AMD_RESET),
            LineSign("retry page fault", "amdgpu", "vague", remedy=_AMD_FAULT),
            *signs("cause", "invalid program counter", "hardware stack error", pattern=ABOUT_A_GPU),
            LineSign("misaligned address", "(?i)cuda"),
            LineSign("Assertion `", r"block: \[\d+,\d+,\d+\], thread: "),
            *signs(
                "vague",
                "CUBLAS_STATUS_EXECUTION_FAILED",
                "CUDNN_STATUS_EXECUTION_FAILED",
                "CUDNN_STATUS_MAPPING_ERROR",
            ),
        ),
    ),
    Cause(
        code="watchdog-stuck",
        kind="death",
        title="torch's NCCL watchdog stopped answering",
        doing="was killed because its NCCL watchdog was stuck",
        explanation="The thread that watches collectives was itself blocked, in a CUDA or NCCL call or "
        "waiting for the GIL, until torch's heartbeat monitor ended the process. No collective timed out on "
        "that rank.",
        remedies=(
            "Look for Xid lines in the node's dmesg, and take `py-spy dump --native` next time to see who "
            "holds the GIL.",
            "If a long call holds the GIL on purpose, raise TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC.",
        ),
        restart="yes",
        lines=(
            *signs(
                "cause",
                "watchdog got stuck for",
                "Heartbeat monitor timed out",
                "ProcessGroupNCCL watchdog hang",
            ),
            LineSign("Could not acquire GIL within", weight="hint"),
        ),
    ),
    Cause(
        code="driver-shutdown",
        kind="death",
        title="CUDA was called after its runtime had unloaded",
        doing="called CUDA while exiting",
        explanation="At exit, a background thread or a static destructor called CUDA after the runtime had "
        "gone. If the work had finished, its results stand and only the exit status is wrong. After an "
        "earlier failure the message is an echo of that failure.",
        remedies=(
            "Tear down in order: stop and join background threads, synchronize, call "
            "destroy_process_group(), and only then exit.",
            "In C++ extensions, free streams and events from an atexit hook, not from static destructors.",
        ),
        restart="once",
        fault_of="nobody",
        lines=(
            LineSign("CUDA warning: driver shutting down", weight="hint", overrides=True),
            LineSign("driver shutting down", rf"{ABOUT_A_GPU}|(?:error|what\(\)): +driver shutting"),
            *signs("cause", "cudaErrorCudartUnloading", "CUDA_ERROR_DEINITIALIZED"),
        ),
    ),
)
