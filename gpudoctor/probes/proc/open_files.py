"""How close processes are to their limits of open files."""

import os
import re

from gpudoctor.model.checkup import OpenFiles
from gpudoctor.probes.proc.procfs import ProcFs

_SOFT_LIMIT = re.compile(rb"Max open files +(\d+)")
_TOO_FEW_TO_MATTER = 32  # Sandboxed helpers lower their own limit to what they already have.


def open_files(proc: ProcFs) -> tuple[list[OpenFiles], int]:
    """The use of the system and of each process with many, and how many processes we could not count."""
    uses, denied = [], 0
    if len(numbers := (proc.read("sys/fs/file-nr") or b"").split()) == 3:
        uses.append(OpenFiles(None, "the system", int(numbers[0]), int(numbers[2])))
    for pid in proc.numbers():
        try:
            # Since Linux 6.2 the folder's size is the count.
            count = os.stat(proc.path(pid, "fd")).st_size or len(os.listdir(proc.path(pid, "fd")))
        except PermissionError:
            process = proc.process(pid)
            denied += bool(process and not process.kernel_thread and not process.exiting)
            continue
        except OSError:
            continue
        if count >= _TOO_FEW_TO_MATTER and (limit := _SOFT_LIMIT.search(proc.read(pid, "limits") or b"")):
            if int(limit[1]) >= _TOO_FEW_TO_MATTER and (process := proc.process(pid)):
                uses.append(OpenFiles(pid, process.name, count, int(limit[1])))
    return uses, denied
