"""Deaths on the host: its memory, its disks, and the DataLoader's workers that depend on them."""

from gpudoctor.causes import risks
from gpudoctor.causes.entry import Cause
from gpudoctor.causes.line_sign import LineSign, signs
from gpudoctor.causes.remedy import with_risk

_SHARED_MEMORY = r"/dev/shm|</torch_|shared memory|shm_open|/psm_"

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
            with_risk(
                "Remove files that dead jobs left in /dev/shm, or lower num_workers and prefetch_factor.",
                risks.DELETING,
            ),
        ),
        restart="once",
        fault_of="environment",
        explains=("dataloader-worker-died", "dataloader-timeout", "native-crash", "disk-full"),
        lines=(
            LineSign(
                "RuntimeError: unable to write to file </torch_812_1234_7>: «No space left on device» (28)",
                _SHARED_MEMORY,
            ),
            LineSign(
                "OSError: [Errno 28] «No space left on device»",
                inside=r"_share_\w+_cpu|_new_shared|multiprocessing/(?:synchronize|shared_memory|heap)",
            ),
            LineSign(
                "NCCL WARN Error: «failed to extend» /dev/shm/nccl-Ab3dEf to 9637892 bytes", _SHARED_MEMORY
            ),
            LineSign("RuntimeError: «unable to write to file </torch_»812_1234_7>"),
            LineSign("RuntimeError: DataLoader worker (pid 4411) is «killed by signal: Bus error»."),
            *signs(
                "cause",
                "ERROR: «Unexpected bus error encountered in worker».",
                "This might be caused by «insufficient shared memory» (shm).",
                "RuntimeError: «unable to allocate shared memory»(shm) for file </torch_812_1234_7>",
                "«Error while creating shared memory segment» /dev/shm/nccl-Ab3dEf (size 9637888)",
            ),
        ),
    ),
    Cause(
        code="host-oom",
        kind="death",
        title="Host memory (RAM) ran out",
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
            LineSign(
                "Memory cgroup o«ut of memory: Kill»ed process 4312 (python) total-vm:99kB, anon-rss:88kB",
                r"Kill(?:ed)? process",
            ),
            LineSign(
                "python invoked «oom-kill»er: gfp_mask=0xcc0(GFP_KERNEL), order=0, oom_score_adj=0",
                r"oom-kill:|invoked oom-killer",
                "vague",  # The kernel goes on to name the victim and its size.
            ),
            LineSign("train.service: Failed with result '«oom-kill»'.", r"oom-kill event|result 'oom-kill'"),
            LineSign(
                "slurmstepd: error: Detected 1 «oom_kill» event in StepId=7.0.", r"Detected \d+ oom_kill"
            ),
            LineSign("srun: error: n2: task 6: «Out Of Memory»", r"srun: |tasks? \d"),
            LineSign("State: «OUT_OF_ME»MORY (exit code 0)", r"(?<![A-Z_])OUT_OF_ME"),
            LineSign("Reason:       «OOMKilled»", r"^(?!.*OOMKilled\W+false)"),
            LineSign(
                "numpy.core._exceptions._Array«MemoryError»: Unable to allocate 74.5 GiB",
                r"(?<![A-Za-z])(?:_Array)?MemoryError(?::|$)",
            ),
            LineSign("OSError: [Errno 12] «Cannot allocate memory»", r"^(?!.*(?:ibv_|NCCL))"),
            LineSign("what():  std::«bad_alloc»", r"^(?!.*(?i:cuda|rmm))"),
            *signs(
                "cause",
                "RuntimeError: «DefaultCPUAllocator: »can't allocate memory",
                "1 worker(s) were killed due to the «node running low on memory».",
                "3 Workers (tasks / actors) «killed due to memory pressure» (OOM)",
                "«ray.exceptions.OutOfMemoryError»: Task was killed",
                "«RayOutOfMemoryError»: More than 95% of the memory on node n1 is used",
                "slurmstepd: error: «Exceeded job memory limit»",
                "«TERM_MEMLIMIT»: job killed after reaching LSF memory usage limit.",
                "The node was «low on resource: memory».",
                "train.service: A process of this unit has been «killed by the OOM killer».",
                "NCCL WARN «Failed to CUDA host alloc» 4194304 bytes",
            ),
            LineSign(
                "slurmstepd: error: Job 7 «exceeded memory limit» (8392704 > 8388608), being killed",
                r"(?i)slurm|\b(?:job|step|task|container|pod|process)",
            ),
            LineSign("=>> PBS: «job killed: mem» 8392704kb exceeded limit 8388608kb"),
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
            with_risk(
                "Check `df -h`, `df -i` and your quota where the job writes, /tmp and ~/.cache included; free "
                "space, and delete the half-written file.",
                risks.DELETING,
            ),
            "Keep fewer checkpoints, and write each to a temporary name first.",
        ),
        restart="never",
        lines=(
            LineSign("OSError: [Errno 28] «No space left on device»", r"^(?!.*(?:inotify|ibv_|NCCL))"),
            *signs(
                "cause",
                "OSError: [Errno 122] D«isk quota exceeded»",
                "SafetensorError: I/O error: Disk «Quota exceeded (os error» 122)",
                "OSError: «Not enough disk space». Needed: 120.00 GiB",
                "sqlite3.OperationalError: «database or disk is full»",
                "SafetensorError: IoError(Os { code: 28, kind: «StorageFull» })",
                "ray.exceptions.«OutOfDiskError»: Local disk is full",
                "The node was «low on resource: ephemeral-storage».",
                "Pod «ephemeral local storage usage exceeds» the total limit of containers 10Gi.",
            ),
            LineSign(
                "RuntimeError: PytorchStreamWriter failed writing file data/3: «file write failed»",
                "PytorchStreamWriter|inline_container",
            ),
            LineSign(
                "RuntimeError: [enforce fail at inline_container.cc:672] . «unexpected pos »896 vs 790",
                r"unexpected pos \d+ vs \d+",
            ),
            LineSign("RuntimeError: basic_ios::clear: «iostream error»", inside=r"serialization\.py:_?save"),
            LineSign("UserWarning: «Not enough free disk space» to download the file.", weight="hint"),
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
            with_risk(
                "Check the mount that holds the file, and this node's kernel log; remount it if it still fails.",
                risks.REMOUNTING,
            ),
            "Do not replace files that a job is reading, and keep Triton's and Inductor's caches on local disk.",
        ),
        restart="yes",
        lines=(
            *signs(
                "cause",
                "OSError: [Errno 116] «Stale file handle»",
                "OSError: [Errno 116] «Stale NFS file handle»",
                pattern=r"Error\b|Exception\b",
            ),
            # Without a file's name, these come from a terminal or a socket just as well.
            *signs(
                "cause",
                "OSError: [Errno 5] «Input/output error: '»/data/0012.npy'",
                "OSError: [Errno 107] «Transport endpoint is not connected: '»/data/0012.npy'",
                "BrokenPipeError: [Errno 108] Cannot send after «transport endpoint shutdown: '»/data/0012.npy'",
                pattern=r"\[Errno \d+\] [^']+'(?!/dev/|/proc/|/sys/)",
            ),
            # TensorFlow, which TensorBoard writes through, puts the name first.
            LineSign(
                "tensorflow.python.framework.errors_impl.UnknownError: logs/events.out«; Input/output error»",
                r"Error: (?!/dev/|/proc/|/sys/)[^;]+; Input/output",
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
        lines=(LineSign("RuntimeError: «DataLoader timed out after» 120 seconds"),),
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
            LineSign(
                "RuntimeError: «DataLoader worker (pid» 4411) is killed by signal: Killed.",
                r"^(?!.*signal: (?:Terminated|Hangup|Interrupt))",
            ),
            LineSign("ERROR: Unexpected segmentation fault «encountered in worker».", "ERROR: Unexpected"),
            *signs(
                "vague",
                "RuntimeError: «Pin memory thread exited unexpectedly»",
                "RuntimeError: «One of the subprocesses has abruptly died» during map operation.",
            ),
        ),
    ),
)
