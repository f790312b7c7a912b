"""Each rank works on its own GPU, and with the argument "careless" touches GPU 0 first."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

RANK = int(os.environ["LOCAL_RANK"])

if sys.argv[1] == "careless":
    torch.cuda.mem_get_info()  # No device is chosen yet, so this asks the first.
torch.cuda.set_device(RANK)
dist.init_process_group("nccl")
weights = torch.empty(20 << 30, dtype=torch.uint8, device="cuda")
dist.barrier()
Path(f"ready-{RANK}").write_text(str(os.getpid()))
time.sleep(3600)
