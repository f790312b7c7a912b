"""The GPU, for the programs beside this file.

In a rehearsal there is none. These functions then do to the stand-in device nodes and the stub NVML what
the driver was recorded doing.
"""

import fcntl
import mmap
import os
import re
from pathlib import Path

DEVICE = os.environ["GPU_TESTS_DEVICE"]
ON_CARD = DEVICE == "cuda"

_CONTEXT_BYTES = 518 << 20
_held = []


def ready(name):
    """Tell the test that this process has come far enough, and what its pid is."""
    Path(f"almost-{name}").write_text(str(os.getpid()))
    os.rename(f"almost-{name}", f"ready-{name}")


def start(allocate=0):
    """Make a CUDA context, and hold so many bytes on the card."""
    import torch

    if not ON_CARD:
        _start_stand_in(allocate)
        return
    torch.cuda.set_device(0)
    torch.cuda.mem_get_info(0)
    _held.append(torch.ones(allocate // 4, device="cuda"))
    torch.cuda.synchronize()


def note_fork():
    """In a rehearsal, let this child pin its parent's memory if it still has the device open."""
    if ON_CARD or os.readlink(f"/proc/self/fd/{_held[0]}") != "/dev/nvidia0":
        return
    entry = rf"(?m)^(1\.compute\.\d+ {os.getppid()} \d+) \d+$"
    answers = Path(os.environ["STUB_NVML"])
    answers.write_text(re.sub(entry, rf"\1 {os.getpid()}", answers.read_text()))


def touch_illegal_address():
    import torch

    if not ON_CARD:
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    small = torch.zeros(8, device="cuda")
    far_outside = torch._C._construct_storage_from_data_pointer(1 << 20, small.device, 4096)
    small.set_(far_outside).add_(1)
    torch.cuda.synchronize()


def _start_stand_in(allocate):
    _held.extend(os.open(f"/dev/{name}", os.O_RDWR) for name in ("nvidia0", "nvidiactl", "nvidia-uvm"))
    _held.append(mmap.mmap(_held[0], 4096, mmap.MAP_PRIVATE))
    with open(os.environ["STUB_NVML"], "r+") as answers:
        fcntl.flock(answers, fcntl.LOCK_EX)
        place = answers.read().count("1.compute.")
        answers.write(f"1.compute.{place} {os.getpid()} {_CONTEXT_BYTES + allocate} {os.getpid()}\n")
