"""Which GPUs each process has a CUDA context on."""

from msgspec import Struct

from gpudoctor.model.findings import Exit, Result
from gpudoctor.model.process import Role


class Cell(Struct, kw_only=True):
    gpu: int
    memory: int | None
    instance: str | None = None
    stray: bool = False


class Row(Struct, kw_only=True):
    pid: int
    name: str
    role: Role
    rank: int | None
    local_rank: int | None
    job: int  # Rows of one job have the same number.
    own_gpu: int
    assigned_gpu: int | None  # Where LOCAL_RANK and CUDA_VISIBLE_DEVICES point.
    contexts: list[Cell]
    host: str | None = None


class Contexts(Result, kw_only=True):
    gpus: list[int] = []
    processes: list[Row] = []
    wasted_memory: int | None = None
    complete: bool = True  # Every context on every GPU could be traced to its process.

    @property
    def exit_status(self) -> Exit:
        if any(finding.severity != "info" for finding in self.findings):
            return Exit.PROBLEM
        return Exit.OK if self.complete else Exit.UNCLEAR
