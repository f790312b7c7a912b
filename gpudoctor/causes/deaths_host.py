"""Deaths on the host: its memory and disks, the job's own code, and the scheduler."""

from gpudoctor.causes.entry import Cause
from gpudoctor.causes.line_sign import LineSign, signs

_SHARED_MEMORY = r"/dev/shm|</torch_|shared memory|shm_open|/psm_"
_FIX_THE_COMMAND = "Fix the job's command line; it failed before any work began."
_FIX_THE_SCRIPT = "Fix that line of the job's script, or the environment that it runs in."
_CANNOT_LAUNCH = (
    ("Error while finding module specification", ""),
    (": No module named ", r"python[\d.]*: No module"),
    ("error while loading shared libraries", r"^(?!.*\bnvidia-smi)"),
    ("error: execve(): ", ""),
    ("nohup: failed to run command", ""),
    ("srun: error: Unable to create step", ""),
    ("srun: unrecognized option", ""),
    ("syntax error near unexpected token", ""),
    ("unexpected EOF while looking for matching", ""),
)
_SHELL_ERRORS = (
    "not found",
    "No such file or directory",
    "Permission denied",
    "unbound variable",
    "Is a directory",
)
# Jobs often run well although one of the commands that set up their environment failed.
_FROM_A_SHELL = (
    r"(?:: line \d+|^-?(?:ba|z)?sh(?:: \d+)?|\.sh: \d+): "
    r"(?!module|conda|source|nvidia-smi|\S*activate|\S*rc:)"
)

CAUSES = (
    Cause(
        code="shm-exhausted",
        kind="death",
        title="Shared memory ran out",
        doing="ran out of shared memory",
        explanation="DataLoader workers and NCCL pass data through /dev/shm, which a container limits to 64 "
        "MiB unless told otherwise. When it fills, writers get a bus error or 'No space left on device', "
        "however empty the disks are.",
        remedies=(
            "Enlarge /dev/shm: `--shm-size=16g` or `--ipc=host` in Docker, an emptyDir with `medium: Memory` "
            "in Kubernetes.",
            "Remove files that dead jobs left in /dev/shm, or lower num_workers and prefetch_factor.",
        ),
        restart="once",
        fault_of="environment",
        explains=("dataloader-worker-died", "dataloader-timeout", "native-crash", "disk-full"),
        lines=(
            LineSign("No space left on device", _SHARED_MEMORY),
            LineSign(
                "No space left on device",
                inside=r"_share_\w+_cpu|_new_shared|multiprocessing/(?:synchronize|shared_memory|heap)",
            ),
            LineSign("failed to extend", _SHARED_MEMORY),
            LineSign("unable to write to file </torch_"),
            LineSign("killed by signal: Bus error"),
            *signs(
                "cause",
                "Unexpected bus error encountered in worker",
                "insufficient shared memory",
                "unable to allocate shared memory",
                "Error while creating shared memory segment",
            ),
        ),
    ),
    Cause(
        code="host-oom",
        kind="death",
        title="The host ran out of memory",
        doing="ran out of host memory",
        explanation="The node's RAM, or the job's share of it, ran out, and an allocation failed or a "
        "process was killed to make room. GPU memory has nothing to do with it. The process killed need not "
        "be the one that grew.",
        remedies=(
            "Ask for more memory (--mem, the pod's limit), or use less: fewer DataLoader workers, smaller "
            "caches, checkpoints loaded with mmap=True.",
            "If memory grows with every step, look for tensors kept in lists, and for Python objects that "
            "forked workers copy.",
        ),
        restart="once",
        explains=("sigkill", "dataloader-worker-died", "native-crash"),
        lines=(
            LineSign("ut of memory: Kill", r"Kill(?:ed)? process"),
            LineSign("oom-kill", r"oom-kill(?::| event)|invoked oom-killer|result 'oom-kill'"),
            LineSign("oom_kill", r"Detected \d+ oom_kill"),
            LineSign("Out Of Memory", r"srun: |tasks? \d"),
            LineSign("OUT_OF_ME", r"(?<![A-Z_])OUT_OF_ME"),
            LineSign("OOMKilled", r"^(?!.*OOMKilled\W+false)"),
            LineSign("MemoryError", r"(?<![A-Za-z])(?:_Array)?MemoryError(?::|$)"),
            LineSign("Cannot allocate memory", r"^(?!.*(?:ibv_|NCCL))"),
            LineSign("bad_alloc", r"^(?!.*(?i:cuda|rmm))"),
            *signs(
                "cause",
                "DefaultCPUAllocator: ",
                "node running low on memory",
                "killed due to memory pressure",
                "ray.exceptions.OutOfMemoryError",
                "RayOutOfMemoryError",
                "Exceeded job memory limit",
                "TERM_MEMLIMIT",
                "low on resource: memory",
                "killed by the OOM killer",
                "Failed to CUDA host alloc",
            ),
            LineSign("exceeded memory limit", r"(?i)slurm|\b(?:job|step|task|container|pod|process)"),
            LineSign("job killed: mem"),
        ),
    ),
    Cause(
        code="disk-full",
        kind="death",
        title="A disk or quota is full",
        doing="could not write to a full disk",
        explanation="A write failed for lack of space, inodes or quota. torch.save reports this only as a "
        "failed write or an unexpected position, and leaves a broken checkpoint behind.",
        remedies=(
            "Check `df -h`, `df -i` and your quota where the job writes, /tmp and ~/.cache included; free "
            "space, and delete the half-written file.",
            "Keep fewer checkpoints, and write each to a temporary name first.",
        ),
        restart="never",
        lines=(
            LineSign("No space left on device", r"^(?!.*(?:inotify|ibv_|NCCL))"),
            *signs(
                "cause",
                "isk quota exceeded",
                "Quota exceeded (os error",
                "Not enough disk space",
                "database or disk is full",
                "StorageFull",
                "OutOfDiskError",
                "low on resource: ephemeral-storage",
                "ephemeral local storage usage exceeds",
            ),
            LineSign("file write failed", "PytorchStreamWriter|inline_container"),
            LineSign("unexpected pos ", r"unexpected pos \d+ vs \d+"),
            LineSign("iostream error", inside=r"serialization\.py:_?save"),
            LineSign("Not enough free disk space", weight="hint"),
        ),
    ),
    Cause(
        code="storage-error",
        kind="death",
        title="The storage failed under the job",
        doing="could not reach a file",
        explanation="A file system, usually a shared one, failed a read or a write. A stale handle means that "
        "the server was restarted, or that another node replaced or deleted a file that was in use.",
        remedies=(
            "Check the mount that holds the file, and this node's kernel log; remount it if it still fails.",
            "Do not replace files that a job is reading, and keep Triton's and Inductor's caches on local disk.",
        ),
        restart="yes",
        lines=(
            *signs("cause", "Stale file handle", "Stale NFS file handle", pattern=r"Error\b|Exception\b"),
            # Without a file's name, these come from a terminal or a socket just as well.
            *signs(
                "cause",
                "Input/output error: '",
                "Transport endpoint is not connected: '",
                "transport endpoint shutdown: '",
                pattern=r"\[Errno \d+\] [^']+'(?!/dev/|/proc/|/sys/)",
            ),
        ),
    ),
    Cause(
        code="dataloader-timeout",
        kind="death",
        title="A DataLoader timed out",
        doing="got no batch within its DataLoader's timeout",
        explanation="No worker delivered the next batch within DataLoader(timeout=...). The workers were "
        "alive, but stuck or slow: on storage, on the network, or on a lock inherited across fork.",
        remedies=(
            "Check the storage behind the dataset, and stage the data on a local disk.",
            "Try num_workers=0: if it still stalls the storage is at fault, and if not, the workers are.",
        ),
        restart="yes",
        lines=(LineSign("DataLoader timed out after"),),
    ),
    Cause(
        code="dataloader-worker-died",
        kind="death",
        title="A DataLoader worker died",
        doing="lost a DataLoader worker",
        explanation="A worker process was killed or crashed. Its rank notices through a signal, so the "
        "traceback shows whatever line it happened to be on. 'Killed' is usually the kernel's OOM killer; a "
        "segfault is usually a native decoder.",
        remedies=(
            "Look for an OOM kill in `dmesg -T`; if there is one, lower num_workers or prefetch_factor.",
            "Try num_workers=0, which makes a crash in the dataset show its own stack.",
        ),
        restart="yes",
        follows_a_kill=True,
        lines=(
            # A worker that got SIGTERM was ended along with its job.
            LineSign("DataLoader worker (pid", r"^(?!.*signal: (?:Terminated|Hangup|Interrupt))"),
            LineSign("encountered in worker", "ERROR: Unexpected"),
            *signs(
                "vague", "Pin memory thread exited unexpectedly", "One of the subprocesses has abruptly died"
            ),
        ),
    ),
    Cause(
        code="time-limit",
        kind="death",
        title="The job reached its time limit",
        doing="was ended at the job's time limit",
        explanation="The scheduler ended the job because its time was up. Errors after that line are only "
        "the teardown.",
        remedies=(
            "Resume from the last checkpoint; ask for more time, or save on a warning signal (sbatch "
            "--signal=USR1@300).",
            "If the log fell silent long before the limit, the job had hung: run it under `gpudoctor run`.",
        ),
        restart="resubmit",
        restart_reason="the scheduler's time limit was reached",
        fault_of="scheduler",
        lines=(
            *signs(
                "outside",
                "DUE TO TIME LIMIT",
                "TERM_RUNLIMIT",
                "job killed: walltime",
                "longer than specified deadline",
                "longer than the specified deadline",
                "exceeded the maximum execution time",
                "MaxRuntimeExceeded",
                "has exceeded its time limit",
                "Job has timed out. Ran",
            ),
            LineSign("TIMEOUT", r"State[:=] ?TIMEOUT|^\d+\S*[ |].*[ |]TIMEOUT(?:[ |]|$)", "outside"),
            LineSign(
                "DeadlineExceeded", r"(?i)reason\W+DeadlineExceeded|Warning +DeadlineExceeded", "outside"
            ),
        ),
    ),
    Cause(
        code="preempted",
        kind="death",
        title="The job was preempted",
        doing="was preempted",
        explanation="The scheduler or the cloud took the job's nodes away, for other work or for "
        "maintenance. Nothing was wrong with the job.",
        remedies=(
            "Resume from the last checkpoint; submit with --requeue, and save a checkpoint on SIGTERM.",
        ),
        restart="yes",
        fault_of="scheduler",
        lines=(
            *signs(
                "outside",
                "DUE TO PREEMPTION",
                "DUE TO JOB REQUEUE",
                "PREEMPTED",
                "TERM_PREEMPT",
                "Preempted by",
                "Preempted in order to",
                "Preempted to accommodate",
                "PreemptionByScheduler",
                "compute.instances.preempted",
                "imminent node shutdown",
                "TerminationByKubelet",
                "EvictionByEvictionAPI",
                "DeletionByTaintManager",
                "Reason: Evicted",
                "SpotInterrupt",
            ),
            LineSign(
                "reempt",
                r"(?i)^(?!.*\b(?:if|when|unless|not)\b).*(?:job|node|pod|instance|vm|task"
                r"|worker)\b.{0,40}(?:was|been|being|is|got) preempted"
                r"|(?:received|got|caught) .{0,20}preemption|preemption (?:notice|signal) (?:received"
                r"|detected)",
                "outside",
            ),
            LineSign(
                "pot ", r"(?i)spot (?:instance |vm )?(?:interruption|termination|eviction|reclaim)", "outside"
            ),
        ),
    ),
    Cause(
        code="sigkill",
        kind="death",
        title="A process was killed with SIGKILL",
        doing="was killed by SIGKILL",
        explanation="The process had no chance to say anything. The usual sender is the kernel's OOM killer, "
        "but a scheduler, a container runtime or a person can be too; only the node's own logs tell.",
        remedies=(
            "Look for an OOM kill in that node's `dmesg -T`, in `sacct -o State,MaxRSS` or in `kubectl "
            "describe pod`, and pass that output to `gpudoctor explain` too.",
        ),
        restart="yes",
        is_signal=True,
        follows_a_kill=True,
    ),
    Cause(
        code="native-crash",
        kind="death",
        title="Native code crashed",
        doing="crashed in native code",
        explanation="A segmentation fault, abort or illegal instruction in C or C++ code, with no better "
        "cause in the log. Extensions built against another version of torch are a common source.",
        remedies=(
            "Rebuild extensions against the installed torch and CUDA.",
            "For the native stack, rerun with `ulimit -c unlimited`; where no Python line is shown, also "
            "with PYTHONFAULTHANDLER=1.",
        ),
        restart="once",
        is_signal=True,
        lines=(
            LineSign("Fatal Python error: ", r"error: (?:Segmentation|Bus error|Illegal|Floating)"),
            LineSign("Caught signal ", r"Caught signal (?:11|7|4|8) \("),
            LineSign(
                "Signal: ", r"Signal: (?:Segmentation fault|Bus error|Illegal instruction|Floating point)"
            ),
            LineSign("*** SIG", r"SIG(?:SEGV|BUS|ILL|FPE)"),
            LineSign("Segfault encountered"),
            *signs(
                "vague",
                "Fatal Python error: ",
                "terminate called",
                "double free or corruption",
                "free(): invalid",
                "malloc(): ",
                "corrupted size vs",
                "corrupted double-linked list",
                "munmap_chunk(): ",
                "stack smashing detected",
                "*** SIGABRT",
                "Signal: Aborted",
                "LLVM ERROR: ",
            ),
            LineSign("Check failed: ", r"(?<![A-Za-z] )Check failed: ", "vague"),
            LineSign("segfault at ", r"(?:python|pt_)\S*\[\d+\]: segfault", "vague"),
        ),
    ),
    Cause(
        code="user-exception",
        kind="death",
        title="The program raised an exception",
        doing="raised an exception",
        explanation="An ordinary Python exception ended a process. The other ranks then lose their peer or "
        "time out, often more loudly than the rank that failed.",
        remedies=(
            "Fix the error at the line shown; a restart on the same code and data will meet it again.",
        ),
        restart="once",
        lines=(
            # Ray reports this as a worker's death, and the driver then fails in some way of its own.
            LineSign("Error", inside="_load_actor_class_from_gcs"),
            LineSign(".py: error: ", weight="vague", remedy=_FIX_THE_COMMAND),  # argparse
            LineSign("can't open file '", r"python[\d.]*: can't", "vague", remedy=_FIX_THE_COMMAND),
            *(
                LineSign(literal, pattern, "vague", remedy=_FIX_THE_COMMAND, restart_helps=False)
                for literal, pattern in _CANNOT_LAUNCH
            ),
            *(LineSign(literal, _FROM_A_SHELL, "hint", remedy=_FIX_THE_SCRIPT) for literal in _SHELL_ERRORS),
            *signs("hint", "Error: ", "ERROR: ", "FATAL: ", pattern=r"^(?:Error|ERROR|FATAL): +\S"),
        ),
    ),
)
