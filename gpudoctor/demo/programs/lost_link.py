"""Every rank enters the same collective, but the link between them carries nothing."""

import ctypes
import os
import socket
import struct
from pathlib import Path

import torch
import torch.distributed as dist

from gpudoctor.demo.programs.loop import join, ready

SO_ATTACH_FILTER = 26
DROP_EVERYTHING = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0))


def go_deaf() -> None:
    for link in list(Path("/proc/self/fd").iterdir()):
        if link.is_socket():
            with socket.socket(fileno=os.dup(int(link.name))) as ours:
                program = struct.pack("HP", 1, ctypes.addressof(DROP_EVERYTHING))
                ours.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, program)


join()
dist.barrier()
store = dist.FileStore("store", 2)


def meet(name: str) -> None:
    store.set(f"{name}{dist.get_rank()}", "")
    store.wait([f"{name}0", f"{name}1"])


meet("connected")
go_deaf()
meet("deaf")
ready()
dist.all_reduce(torch.ones(64))
