"""Lines that look like a failure and are none, or that report one without explaining it."""

from gpudoctor.causes.death_codes import PEER_DIED
from gpudoctor.causes.entry import Cause
from gpudoctor.causes.line_sign import LineSign, signs

_SIGNAL = r"(?:SIG(?:TERM|INT|HUP)|signal 15)\b"
# Not a handler that is being installed, nor torchrun's list of the ranks that it ended itself.
_GOT_A_SIGNAL = (
    r"(?i)^(?!.*\b(?:if|when|until|register\w*|install\w*|by PID)\b)"
    rf".*(?:\b(?:received|got|caught)\b.{{0,20}}{_SIGNAL}|{_SIGNAL}\)? (?:received|caught))"
)
_GOT_CTRL_C = (
    r"(?i)^(?!.*\b(?:except|raise|if|when)\b).*(?:detected|received|caught|exiting|stopping|shutting)"
)
_OTHER_END_ENDED = (
    "The process at the other end of this pipe or queue ended first. Look above for its own error, and in "
    "the node's dmesg for an OOM kill or a segfault."
)


def _harmless(line: str, why: str, pattern: str = "") -> LineSign:
    return LineSign(line, pattern, "noise", remedy=why)


def _everyday(line: str) -> LineSign:
    """A warning that most healthy jobs print. With no reason given, a report does not mention it."""
    return LineSign(line, weight="noise")


CAUSES = (
    Cause(
        code="ended-from-outside",
        kind="death",
        title="Something outside the job ended it",
        doing="was told to stop",
        explanation="The job was cancelled or got SIGTERM, SIGHUP or SIGINT, and its log does not say from "
        "whom or why.",
        remedies=(
            "The log does not say who sent the signal. Ask whatever started the job: its scheduler, its container's "
            "runtime, or a `timeout` in its script.",
        ),
        restart="yes",
        fault_of="nobody",
        lines=(
            LineSign(
                "SignalException: Process 812 «got signal: 1»",
                r"got signal: 1\b",
                "outside",
            ),
            LineSign(
                "slurmstepd: error: *** JOB 5 ON n1 «CANCELLED AT» 2026-01-01T10:00:00 ***",
                r"CANCELLED AT \S+ (?:DUE to SIGNAL [\w ]+)?\*\*\*",
                "outside",
            ),
            LineSign("State: «CANCELLED» (exit code 0)", r"\bState ?[:=] ?CANCELLED", "outside"),
            # wandb's copy of a terminal writes it over the line before.
            LineSign(
                "«KeyboardInterrupt»cution_engine.run_backward(", r"^KeyboardInterrupt(?:$|\w)", "outside"
            ),
            LineSign("«^C»Traceback (most recent call last):", r"^\^C|\^C$", "outside"),
            *signs(
                "outside",
                "Received «SIGTERM», shutting down",
                "Caught «SIGINT», saving a checkpoint",
                "Received «SIGHUP»",
                "Received s«ignal 15», exiting",
                pattern=_GOT_A_SIGNAL,
            ),
            *signs(
                "outside",
                "Detected «KeyboardInterrupt», attempting graceful shutdown ...",
                "K«eyboard interrupt» received, exiting",
                "K«eyboard Interrupt» detected",
                pattern=_GOT_CTRL_C,
            ),
            *signs(
                "outside",
                "«SignalException: Process» 812 got signal: 15",
                "Received 15 «death signal, shutting down workers»",
                "[«exiting program after receiving SIGTERM».] datetime: 2026-01-01 10:00:00",
                "Training i«nterrupted by user»",
                "FatalError: «`Termination signal`» is detected by the operating system.",
                "«TERM_OWNER»: job killed by owner.",
                "«TERM_ADMIN»: job killed by root or an administrator.",
            ),
        ),
    ),
    Cause(
        code="harmless-noise",
        kind="death",
        title="Alarming lines that did no harm",
        explanation="Libraries log errors that they go on to handle, and warnings that do not bear on a "
        "failure. They are listed so that nobody chases them.",
        remedies=("Ignore them.",),
        fault_of="nobody",
        lines=(
            _harmless(
                "«NCCL INFO» RAS failed to establish a client listening socket at localhost:28028",
                "NCCL's diagnostics port was taken",
                r"Address already in use|RAS failed",
            ),
            _harmless(
                "ras/client_support.cc:160 «NCCL WARN» Call to bind failed : Address already in use",
                "NCCL's diagnostics port was taken",
                r"ras/.*in use|28028",
            ),
            _harmless(
                "«NCCL INFO» NET/IB : No device found.",
                "NCCL looked for an optional plugin or transport",
                r"cannot open shared|Could not find|No device found|Failed to open libibverbs",
            ),
            _harmless(
                "CondaError: Run 'conda init' before 'conda «deactivate»'",
                "the script could not leave its environment",
                r"conda deactivate'|\bdeactivate: (?:No such file|command not found)",
            ),
            _everyday("«destroy_process_group() was not called» before program exit"),
            _harmless(
                "WARNING: process group «has NOT been destroyed before we destruct» ProcessGroupNCCL.",
                "a reminder at exit",
            ),
            _harmless(
                "«main process destroyed cuda before watchdog» loop exited, terminating watchdog.",
                "the watchdog noticed the process exiting",
            ),
            _harmless("[deepspeed] «OVERFLOW!» Rank 0 Skipping step.", "loss scaling skips steps by design"),
            _harmless(
                "1 pytorch «allocator cache flushes» since last step.",
                "memory is tight, which only costs speed",
            ),
            _harmless(
                "Allocator (GPU_0_bfc) «ran out of memory trying to allocate» 2.1GiB. The caller "
                "indicates that this is not a failure",
                "the allocator fell back to a smaller workspace",
                "not a failure",
            ),
            _harmless(
                "«Delay kernel timed out»: measured time has sub-optimal accuracy.",
                "XLA timed a kernel less exactly while tuning",
            ),
            _harmless(
                "«Constant folding an instruction is taking» > 1s:",
                "XLA is slow to compile, which is no failure",
            ),
            _harmless(
                "«Trying algorithm »eng0{} for conv (f32[8,3,224,224]) is taking a while...",
                "XLA is slow to tune a kernel",
                "is taking a while",
            ),
            _harmless(
                "«computation placer already registered». Please check linkage",
                "two libraries register the same XLA plugin",
            ),
            _harmless(
                "[/device:CPU:0] (DEBUG INFO) Executor start aborting («this does not indicate an error»)",
                "TensorFlow says so itself",
            ),
            _harmless(
                "Local «rendezvous is aborting with status: OUT_OF_RANGE»: End of sequence",
                "a TensorFlow dataset came to its end",
            ),
            _harmless(
                "UserWarning: «Failed to load image Python extension»: libjpeg.so.9",
                "torchvision's own image decoders are optional",
            ),
            *(
                _harmless(words, "RCCL prints this check of the node's settings at every start")
                for words in (
                    '«Missing "iommu=pt"» from kernel command line',
                    '«Missing "HSA_FORCE_FINE_GRAIN_PCIE=1"» from environment',
                    "«NUMA auto balancing enabled» which can lead to variability in the RCCL performance!",
                )
            ),
            _everyday("[c10d] The «hostname of the client socket cannot be retrieved». err=-3"),
            _harmless(
                "The server socket cannot be initialized on [::]:29500 (errno: 97 - «Address family not "
                "supported» by protocol).",
                "the node has no IPv6, so IPv4 is used",
            ),
            _harmless(
                "«Unable to register cu»DNN factory: Attempting to register factory for plugin cuDNN",
                "two libraries register the same XLA plugin",
                "factory",
            ),
            _harmless("TF-TRT Warning: «Could not find TensorRT»", "TensorRT is optional"),
            _harmless(
                "«Unable to initialize backend» 'tpu': INTERNAL: Failed to open libtpu.so",
                "JAX probed a backend that is not in use",
                r"^(?!.*RuntimeError).*'(?:tpu|rocm)",
            ),
            _harmless(
                "There appear to be 1 «leaked semaphore objects» to clean up at shutdown",
                "clean-up after processes that ended abruptly",
            ),
            _harmless(
                "There appear to be 1 «leaked shared_memory objects» to clean up at shutdown",
                "clean-up after processes that ended abruptly",
            ),
            _everyday(
                "huggingface/tokenizers: The «current process just got forked», after parallelism has "
                "already been used."
            ),
            _everyday("UserWarning: «barrier(): using the device under current context»."),
            _everyday(
                "using GPU 0 «to perform barrier as devices used by this process are currently unknown»."
            ),
            _harmless(
                "«Producer process has been terminated before all shared CUDA tensors» released.",
                "a reminder at exit",
            ),
        ),
    ),
)

# A failure of the process's own, whose reason is in another line or nowhere.
UNEXPLAINED = (
    *signs(
        "vague",
        "NCCL error in: NCCLUtils.hpp:275, «unhandled system error»",
        "«ncclSystemError»: System call (e.g. socket, malloc) or external library call failed",
        "NCCL error in: ProcessGroupNCCL.cpp:1970, «unhandled cuda error»",
        "«ncclUnhandledCudaError»: Call to CUDA function failed.",
        "«ncclInternalError»: Internal check failed.",
        "RuntimeError: «CUDA error: unknown error»",
        "RuntimeError: «CUDA unknown error» - this may be due to an incorrectly set up environment",
        "«ncclInvalidUsage»: This usually reflects invalid usage of NCCL library.",
    ),
    LineSign(
        "DistBackendError: «NCCL error» in: NCCLUtils.hpp:275, invalid usage",
        "internal error|invalid usage",
        "vague",
    ),
    LineSign(
        "torch.distributed.DistStore«Error»: use_libuv was requested",
        r"Dist(?:Backend|Network|Store)Error|RuntimeError:(?:$|.*(?:gloo|NCCL))",
        "vague",
        inside=r"distributed_c10d\.py",
    ),
    LineSign("«*** An error occurred in MPI_»Allreduce", weight="vague", fatal=True),
    # Launchers and servers that pass a child's failure on.
    *signs(
        "echo",
        "torch.distributed.elastic.multiprocessing.errors.«ChildFailedError»:",
        "torch.multiprocessing.spawn.«ProcessRaisedException»:",
        "«ProcessExitedException»: process 1 terminated with signal SIGKILL",
        "vllm.v1.engine.exceptions.«EngineDeadError»: EngineCore encountered an issue.",
        "RuntimeError: «Engine core initialization failed». See root cause above.",
        "Exception: «WorkerProc initialization failed» due to an exception in a background process.",
        "RuntimeError: «Engine process failed to start». See stack trace for the root cause.",
        "ray.exceptions.«RayTaskError»(IndexError): ray::Worker.step()",
        "ray.train.base_trainer.«TrainingFailedError»: The Ray Train run failed.",
        "torch.distributed.DistBackendError: «NCCL communicator was aborted» on rank 2.",
        "«Some NCCL operations have failed or timed out».",
        "To avoid data inconsistency, we are «taking the entire process down».",
        "Terminating the process after attempting to dump debug info",
        "RuntimeError: «Horovod detected that one or more processes exited» with non-zero status",
        "«a non-zero exit code. Per user-direction», the job has been aborted.",
        "«MPI_ABORT was invoked» on rank 0 in communicator MPI_COMM_WORLD",
        "=   «BAD TERMINATION OF ONE» OF YOUR APPLICATION PROCESSES",
        "«Received sigquit from a child» process. It usually means the child failed.",
        "*** STEP 9120.0 ON n5 CANCELLED AT 2026-03-09T08:12:40 «DUE TO TASK FAILURE» ***",
        "«srun: Job step aborted»: Waiting up to 32 seconds for job step to finish.",
        "after attempting to dump debug info, «due to collective timeout or exception».",
        "concurrent.futures.process.«BrokenProcessPool»: A process in the process pool was terminated",
        "GPU core dump failed",
        "«Error waiting on exit barrier». Elapsed: 300.1 seconds",
        "wandb: Waiting for «W&B process to finish... (failed» 1).",
    ),
    LineSign("[TC][rank=0][name=5] «Aborting process on rank» 0 due to error", " due to error", "echo"),
    LineSign(
        "subprocess.«CalledProcessError»: Command '['python', 'train.py']' returned non-zero exit status 1.",
        weight="echo",
        inside=r"accelerate/commands/|distributed/launch\.py",
    ),
    LineSign(
        "RuntimeError: «DataLoader worker (pid» 99) is killed by signal: Terminated.",
        "signal: (?:Terminated|Hangup|Interrupt)",
        "echo",
    ),
    LineSign(
        "BrokenPipe«Error»: [Errno 32] Broken pipe",
        r"BrokenPipeError|EOFError|Connection\w+Error",
        "echo",
        inside=r"resource_sharer\.py|rebuild_storage_fd|multiprocessing/(?:connection|managers)\.py",
        if_uncaught=PEER_DIED,
        remedy=_OTHER_END_ENDED,
    ),
    # A shared tensor's descriptor is fetched through its sender's socket, which the sender removes as it exits.
    LineSign(
        "«FileNotFoundError»: [Errno 2] No such file or directory",
        r"directory\s*$",
        "echo",
        inside=r"multiprocessing/(?:resource_sharer\.py:get_connection|managers\.py:_(?:connect|incref))$",
        if_uncaught=PEER_DIED,
        remedy=_OTHER_END_ENDED,
    ),
)

_EVERYDAY = [sign.literal for sign in CAUSES[-1].lines if not sign.remedy]


def is_everyday_warning(text: str) -> bool:
    """Whether most healthy jobs print this line too. Quoted as evidence, it would send the reader the wrong way."""
    return any(literal in text for literal in _EVERYDAY)
