"""What one process is, judged by its own name, command and environment."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from gpudoctor.model.process import Process, Role

FORK_MONITOR = "gpudoctor-mon"  # The parent that fork_and_monitor leaves behind.
# Kernel names, which are cut to 15 bytes.
_ROLE_BY_NAME: dict[str, Role] = {
    "pt_data_worker": "dataloader-worker",
    **dict.fromkeys(
        (
            "pt_elastic", "torchrun", "deepspeed", "horovodrun", "accelerate", "srun", "slurmstepd", "mpirun",
            "mpiexec", "mpiexec.hydra", "hydra_pmi_proxy", "orterun", "orted", "prterun", "prted", "raylet",
            FORK_MONITOR,
        ),
        "launcher",
    ),
    **dict.fromkeys(
        (
            "nvidia-persiste", "nv-fabricmanage", "nvidia-imex", "nvidia-cuda-mps", "nv-hostengine",
            "dcgm-exporter", "nvidia-device-p", "gpu-feature-dis", "nvidia-powerd", "nvidia-gridd",
            "nvidia-vgpu-mgr", "nvidia-vgpud", "Xorg", "Xwayland", "gnome-shell", "kwin_wayland", "kwin_x11",
            "plasmashell",
        ),
        "system-daemon",
    ),
    **dict.fromkeys(("nvidia-smi", "nvtop", "nvitop", "gpustat", "rocm-smi", "amd-smi"), "monitor"),
    **dict.fromkeys(("gpudoctor", "gpudoctor-watch", "output-relay"), "monitor"),
}  # fmt: skip
_LAUNCHER_MODULES = re.compile(
    r"torch\.distributed\.(?:run|launch)|deepspeed\.launcher\.\w+|accelerate\.commands\.\w+|horovod\.runner\.\w+"
)
_RANK_TITLE = re.compile(r"(?:\w+::Worker|sglang::scheduler)((?:_[A-Z]+\d+)*)\b")
_TITLE = re.compile(r"(?:VLLM|sglang|ray)::|\w+::(?:Worker|EngineCore)")

# Rank, local rank, world size and local size. Launchers nest, so the innermost kind comes first.
_RANK_VARIABLES = (
    ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    ("HOROVOD_RANK", "HOROVOD_LOCAL_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_SIZE"),
    *(
        tuple(f"{mpi}_COMM_WORLD_{name}" for name in ("RANK", "LOCAL_RANK", "SIZE", "LOCAL_SIZE"))
        for mpi in ("OMPI", "MV2")
    ),
    ("PMI_RANK", "MPI_LOCALRANKID", "PMI_SIZE", "MPI_LOCALNRANKS"),
    ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_NUM_TASKS", ""),
)  # fmt: skip
_LARGEST_NUMBER = 1 << 20  # An environment is the job's to choose, and we iterate over world sizes.


class Identity(NamedTuple):
    rank: int | None  # None under Lightning, which gives only the local rank and the node's.
    local_rank: int | None
    world_size: int | None
    local_size: int | None


def role_of(process: Process) -> Role:
    """Any role but `rank`, which depends on the process's relatives: see `jobs.placements`."""
    if role := _ROLE_BY_NAME.get(process.name):
        return role
    program = _python_program(process)
    if "_inductor/compile_worker" in program:
        return "compile-worker"
    if _LAUNCHER_MODULES.fullmatch(program):
        return "launcher"
    role = _ROLE_BY_NAME.get(program.rpartition("/")[2])
    return role if role in ("launcher", "monitor") else "other"


def can_be_rank(process: Process) -> bool:
    return process.python and role_of(process) == "other"


def identity(process: Process) -> Identity | None:
    """What its launcher told it. Every descendant of a rank inherits the same."""
    variables = process.environment or {}
    for names in _RANK_VARIABLES:
        found = Identity(*(number(variables, name) for name in names))
        # A batch script or an interactive allocation is task 0 of one, without being a rank.
        if found.rank is not None and (names[0] != "SLURM_PROCID" or (found.world_size or 1) > 1):
            return found
    local_rank = number(variables, "LOCAL_RANK")
    return None if local_rank is None else Identity(None, local_rank, number(variables, "WORLD_SIZE"), None)


def number(values: Mapping[str, str], name: str) -> int | None:
    value = values.get(name, "")
    return int(value) if re.fullmatch(r"[0-9]{1,7}", value) and int(value) <= _LARGEST_NUMBER else None


def slurm_job(process: Process) -> str | None:
    variables = process.environment or {}
    job = variables.get("SLURM_JOB_ID") or variables.get("SLURM_JOBID") or ""
    return job if re.fullmatch(r"[0-9]{1,12}", job) else None


def title_position(title: str) -> tuple[int, ...] | None:
    """The parallelism coordinates in the title of a vLLM or SGLang rank, outermost first."""
    found = _RANK_TITLE.match(title)
    return tuple(map(int, re.findall(r"\d{1,6}", found[1]))) if found else None


def made_by_multiprocessing(process: Process) -> bool:
    """It is a part of its parent's program, rather than a program that the parent ran."""
    command = " ".join(process.command)
    return process.forked or "from multiprocessing." in command or bool(_TITLE.match(command))


def _python_program(process: Process) -> str:
    """The script or module that an interpreter was asked to run."""
    if not process.python:
        return ""
    words = iter(process.command[1:])
    for word in words:
        if word in ("-W", "-X"):
            next(words, None)
        elif word == "-c":
            break
        elif not word.startswith("-"):
            return word
    return ""
