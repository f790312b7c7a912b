"""Deaths of the program itself: a signal, a crash, an exception or a NaN loss."""

from gpudoctor.causes.entry import Cause
from gpudoctor.causes.line_sign import LineSign, signs

_FIX_THE_COMMAND = "Fix the job's command line; it failed before any work began."
_FIX_THE_SCRIPT = "Fix that line of the job's script, or the environment that it runs in."
_CANNOT_LAUNCH = (
    ("python: «Error while finding module specification» for 'tundra.train'", ""),
    ("/v/bin/python«: No module named »trainer", r"python[\d.]*: No module"),
    ("./train: «error while loading shared libraries»: libmpi.so.40", r"^(?!.*\bnvidia-smi)"),
    ("slurmstepd: «error: execve(): »torchrun: No such file or directory", ""),
    ("«nohup: failed to run command» 'torchrun': No such file or directory", ""),
    ("«srun: error: Unable to create step» for job 7: More processors requested than permitted", ""),
    ("«srun: unrecognized option» '--gpu=8'", ""),
    ("run.sh: line 9: «syntax error near unexpected token» `fi'", ""),
    ("run.sh: line 9: «unexpected EOF while looking for matching» `\"'", ""),
)
_FROM_ARGPARSE = (
    "train«.py: error: »--fp16 and --bf16 exclude each other",
    "accelerate launch«: error: argument »--num_processes: invalid int value: 'auto'",
    "torchrun«: error: unrecognized arguments»: --local-rank=2",
    "torchrun«: error: the following arguments» are required: training_script",
)
_SHELL_ERRORS = (
    "run.sh: line 4: torchrun: command «not found»",
    "run.sh: line 4: ./train: «No such file or directory»",
    "run.sh: line 4: ./train: «Permission denied»",
    "run.sh: line 4: DATA: «unbound variable»",
    "run.sh: line 4: ./train: «Is a directory»",
)
# Jobs often run well although one of the commands that set up their environment failed.
_FROM_A_SHELL = (
    r"(?:: line \d+|^-?(?:ba|z)?sh(?:: \d+)?|\.sh: \d+): "
    r"(?!module|conda|source|nvidia-smi|\S*activate|\S*rc:)"
)

CAUSES = (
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
            LineSign(
                "«Fatal Python error: »Segmentation fault",
                r"error: (?:Segmentation|Bus error|Illegal|Floating)",
            ),
            LineSign(
                "«Caught signal »11 (Segmentation fault: address not mapped to object at address 0x10)",
                r"Caught signal (?:11|7|4|8) \(",
            ),
            LineSign(
                "«Signal: »Segmentation fault (11)",
                r"Signal: (?:Segmentation fault|Bus error|Illegal instruction|Floating point)",
            ),
            LineSign("«*** SIG»SEGV received at time=1767261600 on cpu 3 ***", r"SIG(?:SEGV|BUS|ILL|FPE)"),
            LineSign("FatalError: «`Segmentation fault` is detected» by the operating system."),  # Paddle
            LineSign("FatalError: «`Illegal instruction` is detected» by the operating system."),
            LineSign("FatalError: «`Erroneous arithmetic operation`» is detected by the operating system."),
            LineSign("FatalError: `Access to an «undefined portion of a memory object`» is detected"),
            LineSign(
                "FatalError: «`Process abort signal`» is detected by the operating system.", weight="vague"
            ),
            LineSign("!!!!!!! «Segfault encountered» !!!!!!!"),
            *signs(
                "vague",
                "«Fatal Python error: »Aborted",
                "«terminate called» after throwing an instance of 'c10::DistBackendError'",
                "«double free or corruption» (!prev)",
                "«free(): invalid» pointer",
                "«malloc(): »corrupted top size",
                "«corrupted size vs». prev_size",
                "corrupted double-linked list",
                "«munmap_chunk(): »invalid pointer",
                "*** «stack smashing detected» ***: terminated",
                "«*** SIGABRT» received at time=1767261600 on cpu 3 ***",
                "«Signal: Aborted» (6)",
                "«LLVM ERROR: »Failed to compute parent layout for slice layout.",
            ),
            LineSign(
                "F0101 10:00:00.000000 90 pjrt_client.cc:120] «Check failed: »status.ok()",
                r"(?<![A-Za-z] )Check failed: ",
                "vague",
            ),
            LineSign(
                "python[4312]: «segfault at »10 ip 00007f10 sp 00007ffc error 4 in libtorch_cpu.so",
                r"(?:python|pt_)\S*\[\d+\]: segfault",
                "vague",
            ),
        ),
    ),
    Cause(
        code="loss-nan",
        kind="death",
        title="The loss turned NaN or infinite",
        doing="went on with a NaN loss",
        explanation="From some step on, every loss or gradient norm in the log is NaN or infinite. The job keeps "
        "running and saving, but it learns nothing, and its later checkpoints are probably ruined. A few skipped "
        "steps under fp16 loss scaling are normal, and do not count.",
        remedies=(
            "Resume from a checkpoint from before that step, with a lower learning rate, gradient clipping, or "
            "bf16 in place of fp16.",
            "If it comes back at the same step, look at that batch, and run it under "
            "torch.autograd.detect_anomaly().",
        ),
        restart="once",
        fault_of="nobody",
    ),
    Cause(
        code="user-exception",
        kind="death",
        title="The program raised an exception",
        doing="raised an exception",
        explanation="An ordinary Python exception ended a process. The other ranks then lose their peer or "
        "time out, often more loudly than the rank that failed.",
        remedies=("Go by the error's own message; a restart on the same code and data will meet it again.",),
        restart="once",
        lines=(
            # Ray reports this as a worker's death, and the driver then fails in some way of its own.
            LineSign("ModuleNotFound«Error»: No module named 'trainer'", inside="_load_actor_class_from_gcs"),
            *(LineSign(line, weight="vague", remedy=_FIX_THE_COMMAND, fatal=True) for line in _FROM_ARGPARSE),
            LineSign(
                "python: «can't open file '»/w/train.py': [Errno 2] No such file or directory",
                r"python[\d.]*: can't",
                "vague",
                remedy=_FIX_THE_COMMAND,
            ),
            *(
                LineSign(line, pattern, "vague", remedy=_FIX_THE_COMMAND, restart_helps=False)
                for line, pattern in _CANNOT_LAUNCH
            ),
            LineSign(
                "«CondaError: »Run 'conda init' before 'conda activate'",
                weight="hint",
                remedy=_FIX_THE_SCRIPT,
            ),
            *(LineSign(line, _FROM_A_SHELL, "hint", remedy=_FIX_THE_SCRIPT) for line in _SHELL_ERRORS),
            LineSign(
                "attempt 3 failed with NotFound«Error: »Key bias not found in checkpoint",
                r"(?i:fail|exception).{0,120}\wError: \S",
                "hint",
            ),
            *signs(
                "hint",
                "«Error: »no such checkpoint",
                "«ERROR: »no such checkpoint",
                "«FATAL: »container creation failed",
                pattern=r"^(?:Error|ERROR|FATAL): +\S",
            ),
        ),
    ),
)
