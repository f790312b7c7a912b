"""Deaths from a GPU that the job could not start using."""

from gpudoctor.causes.entry import Cause
from gpudoctor.causes.line_sign import ABOUT_A_GPU, LineSign, signs

_FABRIC_MANAGER = "Start nvidia-fabricmanager, in the same version as the driver."
_ONE_PROCESS_TO_A_TPU = (
    "A TPU admits one process. End the one that holds it: `fuser -v /dev/accel* /dev/vfio/*`."
)
# Symbols of torch's C++ namespaces, or of CUDA's libraries.
_GPU_SYMBOL = (
    r"_Z[A-Z]{0,3}\d{1,2}(?:c10|at\d|torch|caffe2)"
    r"|_*(?:nccl|cuda|cu[A-Z]|cublas|cudnn|cusparse|nvJitLink|nvshmem)"
)
_CUDA_LIBRARY = (
    r"lib(?:cudart|cublas|cudnn|cufft|curand|cusparse|cusolver|nvrtc|nvJitLink|cupti|nvToolsExt|nccl)\w*\.so"
)
_DRIVER_TROUBLE = (
    "driver on your system is too old",
    "driver version is insufficient",
    "unsupported display driver",
    "orward compatibility was attempted",
    "Driver/library version mismatch",
    "Found no NVIDIA driver",
    "cudaErrorInsufficientDriver",
    "cudaErrorSystemDriverMismatch",
    "SYSTEM_DRIVER_MISMATCH",
    "COMPAT_NOT_SUPPORTED_ON_DEVICE",
    "does not match DSO version",
    "LibRmVersionMismatch",
)

CAUSES = (
    Cause(
        code="fork-after-cuda",
        kind="death",
        title="A forked child used CUDA",
        doing="forked a child that then used CUDA",
        explanation="A CUDA context does not survive fork(). A child of a process that had started CUDA "
        "touched the GPU, most often a DataLoader worker whose dataset holds or makes CUDA tensors.",
        remedies=(
            "Keep datasets and collate functions on the CPU, and move batches to the GPU in the training "
            "loop.",
            "Start children with the spawn method, as in DataLoader(multiprocessing_context='spawn').",
        ),
        restart="never",
        explains=("dataloader-worker-died",),
        lines=(
            *signs(
                "cause",
                "Cannot re-initialize CUDA in forked",
                "CUDA initialized before forking",
                "Lightning can't create new processes",
                "CUDA has been initialized before the `notebook_launcher`",
            ),
            LineSign(
                "initialization error",
                "(?i)cuda",
                inside=r"_worker_loop|multiprocessing/|concurrent/futures/",
            ),
            LineSign("initialization error", r"(?i)cuda ?(?:runtime )?error|cudaErrorInitializationError"),
            LineSign("CUDA_ERROR_NOT_INITIALIZED", weight="vague"),
        ),
    ),
    Cause(
        code="device-busy",
        kind="death",
        title="A GPU in exclusive mode was already taken",
        doing="found its GPU taken",
        explanation="In exclusive-process mode a GPU admits one context. Something already had one: an "
        "orphan, another job, or a rank of this job that touched GPU 0 before choosing its own.",
        remedies=(
            "See who holds the GPU with `gpudoctor fds`, and end orphans with `gpudoctor reap`.",
            "Call torch.cuda.set_device(local_rank) before any other CUDA call.",
        ),
        restart="never",
        lines=(
            LineSign("busy or unavailable", ABOUT_A_GPU),
            *signs(
                "cause",
                "cudaErrorDevicesUnavailable",
                "CUDA_ERROR_DEVICE_UNAVAILABLE",
                "exclusive-thread device already in use",
                "DEVICE_ALREADY_IN_USE",
            ),
            # It outweighs JAX's harmless probe of a backend, whose words it follows.
            LineSign("TPU is already in use", overrides=True, remedy=_ONE_PROCESS_TO_A_TPU),
        ),
    ),
    Cause(
        code="duplicate-gpu",
        kind="death",
        title="Two ranks chose the same GPU",
        doing="shares its GPU with another rank",
        explanation="NCCL needs a GPU for each rank. Two ranks used one, because they never chose a device "
        "or because the node shows fewer GPUs than it runs ranks.",
        remedies=(
            "Call torch.cuda.set_device(int(os.environ['LOCAL_RANK'])) before the first collective.",
            "Start no more ranks on a node than CUDA_VISIBLE_DEVICES lists.",
        ),
        restart="never",
        fault_of="setup",
        lines=signs("cause", "Duplicate GPU detected", "Multiple Ranks are using the same GPU"),
    ),
    Cause(
        code="arch-mismatch",
        kind="death",
        title="The code was not built for this GPU",
        doing="has no kernels for its GPU",
        explanation="A wheel or extension holds no machine code for this GPU's compute capability, or the "
        "compiler is too old to know it.",
        remedies=(
            "Install a build for this GPU, or rebuild the extension with TORCH_CUDA_ARCH_LIST set to its "
            "compute capability.",
            "Compare torch.cuda.get_arch_list() with torch.cuda.get_device_capability().",
        ),
        restart="never",
        fault_of="setup",
        lines=(
            *signs(
                "cause",
                "no kernel image is available",
                "NO_BINARY_FOR_GPU",
                "hipErrorNoBinaryForGpu",
                "cudaErrorNoKernelImageForDevice",
                "Unsupported gpu architecture",
                "is not defined for option 'gpu-name'",
                "invalid value for --gpu-architecture",
                "Unknown CUDA arch",
                "only supports Ampere GPUs or newer",
                "CUBLAS_STATUS_ARCH_MISMATCH",
                "CUDNN_STATUS_ARCH_MISMATCH",
                "invalid device function",
                "device kernel image is invalid",
            ),
            LineSign("requires .target sm_"),
            LineSign("only supported on GPUs with compute capability"),
            LineSign("is not compatible with the current PyTorch installation", weight="hint"),
        ),
    ),
    Cause(
        code="abi-mismatch",
        kind="death",
        title="An extension was built for another torch or CUDA",
        doing="cannot load an extension",
        explanation="A compiled package such as flash-attn, vLLM or torchvision works only with the torch and "
        "CUDA libraries that it was built against. One was upgraded without the other, or LD_LIBRARY_PATH puts "
        "another copy of a library first.",
        remedies=(
            "Install the build of the package named that matches torch.__version__, or rebuild it with `pip "
            "install --no-build-isolation --no-cache-dir --no-deps --force-reinstall`.",
            "If the symbol is CUDA's or NCCL's, take other CUDA installations out of LD_LIBRARY_PATH.",
        ),
        restart="never",
        fault_of="setup",
        lines=(
            LineSign("undefined symbol: ", rf"(?:Error|error|failed).*undefined symbol: (?:{_GPU_SYMBOL})"),
            LineSign("operator torchvision::nms does not exist"),
            LineSign("Couldn't load custom C++ ops"),
            LineSign("were compiled with different CUDA"),
        ),
    ),
    Cause(
        code="driver-mismatch",
        kind="death",
        title="The NVIDIA driver does not fit the CUDA build",
        doing="cannot use this node's NVIDIA driver",
        explanation="The driver is missing, older than the job's CUDA build needs, or differs from its own "
        "libraries after an upgrade without a reboot. Some frameworks then carry on, slowly, on the CPU.",
        remedies=(
            "Run `gpudoctor cuda-root` on the node; upgrade the driver, or install a build for a CUDA "
            "version that it supports.",
            "After a driver upgrade, reboot; in containers, drop stale /usr/local/cuda/compat entries from "
            "LD_LIBRARY_PATH.",
        ),
        restart="never",
        fault_of="setup",
        lines=(
            *(
                LineSign(text, r"UserWarning: CUDA initialization|cuInit|to CPU|to cpu", "fallback")
                for text in _DRIVER_TROUBLE
            ),
            *signs(
                "cause",
                *_DRIVER_TROUBLE,
                "compiled with an unsupported toolchain",
                "UNSUPPORTED_PTX_VERSION",
                "NVRM: API mismatch",
            ),
            LineSign(
                "system not yet initialized",
                r"Warning.*(?:CUDA|Error 802)",
                "fallback",
                remedy=_FABRIC_MANAGER,
            ),
            LineSign("system not yet initialized", f"{ABOUT_A_GPU}|Error 802", remedy=_FABRIC_MANAGER),
            LineSign("CUDA initialization: ", "UserWarning", "fallback"),
            LineSign("unsatisfied condition: cuda>="),
            LineSign("couldn't communicate with the NVIDIA driver", weight="hint"),
            LineSign("libcuda.so.1: cannot open shared object", r"(?:Import|OS|Runtime)Error|while loading"),
            LineSign("CUDA driver initialization failed", weight="vague"),
        ),
    ),
    Cause(
        code="cuda-root-missing",
        kind="death",
        title="The CUDA toolkit was not found",
        doing="cannot find the CUDA toolkit",
        explanation="Something compiled or loaded CUDA code at run time and did not find nvcc, headers, "
        "libdevice or a library, or found a toolkit of the wrong version. Each tool searches in its own "
        "order.",
        remedies=(
            "Run `gpudoctor cuda-root` on the node to see which toolkit each tool picks, and export "
            "CUDA_HOME and CUDA_PATH to match.",
        ),
        restart="never",
        fault_of="setup",
        lines=(
            *signs(
                "cause",
                "CUDA_HOME environment variable is not set",
                "CUDA_HOME does not exist",
                "mismatches the version that was used to compile",
                "libdevice not found",
                "Could not find nvcc",
                "Could not find `nvcc`",
                "Failed to find nvcc",
                "No CMAKE_CUDA_COMPILER could be found",
                "CUDAMismatchException",
                "Failed to auto-detect CUDA root",
                "Cannot find CUDA_HOME",
                "CUDA_TOOLKIT_ROOT_DIR not found",
                "NvvmSupportError",
                "Cannot find ptxas",
                "Couldn't find a suitable version of ptxas",
                "libcuda.so cannot found",
                "cannot find -lcuda",
                "CUDA Setup failed despite",
            ),
            LineSign(
                "nvcc",
                r"nvcc'?: (?:command )?not found|nvcc: No such file|No such file or directory: '[^']*nvcc'"
                r"|Error: .*nvcc.* not (?:be )?found",
            ),
            LineSign(
                "No such file or directory",
                r"\b(?:cuda\w*|cupti|cublas\w*|cusparse|nv/target|crt/host_\w+)(?:\.h)?: No such",
            ),
            LineSign(
                "cannot open shared object", rf"(?:(?:Import|OS|Runtime)Error|while loading).*{_CUDA_LIBRARY}"
            ),
            LineSign(
                "Error",
                r"(?i)Error: .{0,60}(?:CUDA[ _](?:home|path|root|toolkit|installation)|cupti\.h"
                r"|libcupti).{0,60}(?:not (?:be )?(?:found|set|exist)|missing)",
            ),
            LineSign(
                "Error",
                r"(?i)Error: .{0,30}(?:not|n't|unable to|failed to) (?:find|locate"
                r"|detect) .{0,40}(?:CUDA[ _](?:home|path|root|toolkit|installation)|cupti)",
            ),
            *signs(
                "fallback",
                "CUDA-enabled jaxlib is not installed",
                "Failed to create CUDAExecutionProvider",
                "Skipping registering GPU devices",
            ),
            LineSign("Unable to load cu", r"Unable to load cu\w+\. Is it installed", "fallback"),
            LineSign("Can't find libdevice directory", weight="hint"),
        ),
    ),
    Cause(
        code="bad-device",
        kind="death",
        title="The job asked for a GPU that is not there",
        doing="asked for a GPU that does not exist",
        explanation="The device number is beyond the GPUs that the process can see: more ranks than GPUs, a "
        "global rank used as a device, or a CUDA_VISIBLE_DEVICES that hides some or all of them.",
        remedies=(
            "Choose the device by LOCAL_RANK, and compare the ranks per node with `nvidia-smi -L` and "
            "CUDA_VISIBLE_DEVICES.",
            "Pass map_location to torch.load for checkpoints that were saved on other GPUs.",
        ),
        restart="never",
        lines=(
            LineSign("invalid device ordinal", r"^(?!.*cudaGetDeviceCount)"),
            *signs(
                "cause",
                "CUDA_ERROR_INVALID_DEVICE:",
                "No CUDA GPUs are available",
                "No HIP GPUs are available",
                "no GPUs found",
                "device >= 0 && device < num_gpus",
                "Attempting to deserialize object on CUDA device",
                "But your machine only has",
            ),
            LineSign("Invalid device id", f"{ABOUT_A_GPU}|AssertionError"),
            LineSign("no CUDA-capable device is detected", "cuInit", "fallback"),
            LineSign("no CUDA-capable device is detected"),
            LineSign("No GPU/TPU found, falling back to CPU", weight="fallback"),
        ),
    ),
)
