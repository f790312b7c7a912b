"""Lines that look like a failure and are none, or that report one without explaining it."""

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


def _harmless(literal: str, why: str, pattern: str = "") -> LineSign:
    return LineSign(literal, pattern, "noise", remedy=why)


def _everyday(literal: str) -> LineSign:
    """A warning that most healthy jobs print. With no reason given, a report does not mention it."""
    return LineSign(literal, weight="noise")


CAUSES = (
    Cause(
        code="ended-from-outside",
        kind="death",
        title="Something outside the job ended it",
        doing="was told to stop",
        explanation="The job was cancelled or got SIGTERM, SIGHUP or SIGINT, and its log does not say from "
        "whom or why.",
        remedies=(
            "Ask the scheduler who ended it: `sacct -j JOB -o State%30,Reason` or `kubectl get events`.",
        ),
        restart="yes",
        fault_of="nobody",
        lines=(
            LineSign(
                "got signal: 1",
                r"got signal: 1\b",
                "outside",
                remedy="Its terminal closed, and torchrun handles SIGHUP even under nohup: use tmux or "
                "setsid.",
            ),
            LineSign("CANCELLED AT", r"CANCELLED AT \S+ (?:DUE to SIGNAL [\w ]+)?\*\*\*", "outside"),
            LineSign("CANCELLED", r"\bState ?[:=] ?CANCELLED", "outside"),
            LineSign("^C", r"^\^C|\^C$", "outside"),
            *signs("outside", "SIGTERM", "SIGINT", "SIGHUP", "ignal 15", pattern=_GOT_A_SIGNAL),
            *signs(
                "outside", "KeyboardInterrupt", "eyboard interrupt", "eyboard Interrupt", pattern=_GOT_CTRL_C
            ),
            *signs(
                "outside",
                "SignalException: Process",
                "death signal, shutting down workers",
                "Received SIGTERM: 15",
                "exiting program after receiving SIGTERM",
                "nterrupted by user",
                "TERM_OWNER",
                "TERM_ADMIN",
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
                "NCCL INFO",
                "NCCL's diagnostics port was taken",
                r"Address already in use|RAS failed",
            ),
            _harmless(
                "NCCL WARN",
                "NCCL's diagnostics port was taken",
                r"ras/.*in use|28028",
            ),
            _harmless(
                "NCCL INFO",
                "NCCL looked for an optional plugin or transport",
                r"cannot open shared|Could not find|No device found|Failed to open libibverbs",
            ),
            _everyday("destroy_process_group() was not called"),
            _harmless("has NOT been destroyed before we destruct", "a reminder at exit"),
            _harmless(
                "main process destroyed cuda before watchdog", "the watchdog noticed the process exiting"
            ),
            _harmless("OVERFLOW!", "loss scaling skips steps by design"),
            _harmless("allocator cache flushes", "memory is tight, which only costs speed"),
            _harmless(
                "ran out of memory trying to allocate",
                "the allocator fell back to a smaller workspace",
                "not a failure",
            ),
            _harmless("Delay kernel timed out", "XLA timed a kernel less exactly while tuning"),
            _harmless(
                "Constant folding an instruction is taking", "XLA is slow to compile, which is no failure"
            ),
            _harmless("Trying algorithm ", "XLA is slow to tune a kernel", "is taking a while"),
            _harmless("computation placer already registered", "two libraries register the same XLA plugin"),
            _harmless("this does not indicate an error", "TensorFlow says so itself"),
            _harmless(
                "rendezvous is aborting with status: OUT_OF_RANGE", "a TensorFlow dataset came to its end"
            ),
            _harmless(
                "Failed to load image Python extension", "torchvision's own image decoders are optional"
            ),
            *(
                _harmless(words, "RCCL prints this check of the node's settings at every start")
                for words in (
                    'Missing "iommu=pt"',
                    'Missing "HSA_FORCE_FINE_GRAIN_PCIE=1"',
                    "NUMA auto balancing enabled",
                )
            ),
            _everyday("hostname of the client socket cannot be retrieved"),
            _harmless("Address family not supported", "the node has no IPv6, so IPv4 is used"),
            _harmless("Unable to register cu", "two libraries register the same XLA plugin", "factory"),
            _harmless("Could not find TensorRT", "TensorRT is optional"),
            _harmless(
                "Unable to initialize backend",
                "JAX probed a backend that is not in use",
                r"^(?!.*RuntimeError).*'(?:tpu|rocm)",
            ),
            _harmless("leaked semaphore objects", "clean-up after processes that ended abruptly"),
            _harmless("leaked shared_memory objects", "clean-up after processes that ended abruptly"),
            _everyday("current process just got forked"),
            _everyday("barrier(): using the device under current context"),
            _everyday("to perform barrier as devices used by this process are currently unknown"),
            _harmless(
                "Producer process has been terminated before all shared CUDA tensors", "a reminder at exit"
            ),
        ),
    ),
)

# A failure of the process's own, whose reason is in another line or nowhere.
UNEXPLAINED = (
    *signs(
        "vague",
        "unhandled system error",
        "ncclSystemError",
        "unhandled cuda error",
        "ncclUnhandledCudaError",
        "ncclInternalError",
        "CUDA error: unknown error",
        "CUDA unknown error",
        "ncclInvalidUsage",
    ),
    LineSign("NCCL error", "internal error|invalid usage", "vague"),
    LineSign(
        "Error",
        r"Dist(?:Backend|Network|Store)Error|RuntimeError:(?:$|.*(?:gloo|NCCL))",
        "vague",
        inside=r"distributed_c10d\.py",
    ),
    # Launchers and servers that pass a child's failure on.
    *signs(
        "echo",
        "ChildFailedError",
        "ProcessRaisedException",
        "ProcessExitedException",
        "EngineDeadError",
        "Engine core initialization failed",
        "WorkerProc initialization failed",
        "Engine process failed to start",
        "RayTaskError",
        "TrainingFailedError",
        "NCCL communicator was aborted",
        "Some NCCL operations have failed or timed out",
        "taking the entire process down",
        "Terminating the process after attempting to dump debug info",
        "Horovod detected that one or more processes exited",
        "a non-zero exit code. Per user-direction",
        "MPI_ABORT was invoked",
        "BAD TERMINATION OF ONE",
        "Received sigquit from a child",
        "DUE TO TASK FAILURE",
        "srun: Job step aborted",
        "due to collective timeout or exception",
        "BrokenProcessPool",
        "GPU core dump failed",
        "Error waiting on exit barrier",
        "W&B process to finish... (failed",
    ),
    LineSign("Aborting process on rank", " due to error", "echo"),
    LineSign("CalledProcessError", weight="echo", inside=r"accelerate/commands/|distributed/launch\.py"),
    LineSign("DataLoader worker (pid", "signal: (?:Terminated|Hangup|Interrupt)", "echo"),
    LineSign(
        "Error",
        r"BrokenPipeError|EOFError|Connection\w+Error|FileNotFoundError",
        "echo",
        inside=r"resource_sharer\.py|rebuild_storage_fd|multiprocessing/(?:connection|managers)\.py",
    ),
)
