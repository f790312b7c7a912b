"""The memory that glibc's malloc keeps, as read from real processes."""

import subprocess
import sys
from pathlib import Path

import pytest

from gpudoctor.probes.job.memory.malloc import find_malloc
from gpudoctor.probes.proc.process_memory import Memory
from gpudoctor.probes.proc.procfs import ProcFs
from tests.support.cli import wait_until

MIB = 1 << 20
# For each line of its input, it leaves 20 gaps of a MiB each between blocks that it keeps.
GAPS = """
import ctypes, threading
libc = ctypes.CDLL(None)
libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
M_MMAP_THRESHOLD = -3
libc.mallopt(M_MMAP_THRESHOLD, 16 << 20)

def leave_gaps(touch):
    blocks = [libc.malloc(1 << 20) for _ in range(41)]
    for block in blocks if touch else ():
        ctypes.memset(block, 1, 1 << 20)
    for block in blocks[1::2]:
        libc.free(block)

print(flush=True)
for line in sys.stdin:
    exec(line)
    print(flush=True)
"""


def kept_at_rest(malloc, job):
    wait_until(
        lambda: Path(f"/proc/{job.pid}/syscall").read_text().split()[1:2] == ["0x0"]
    )  # It reads its input.
    return malloc.kept()


@pytest.mark.parametrize(
    ("order", "mebibytes"),
    [
        ("leave_gaps(True)", 20),
        ("leave_gaps(True); libc.malloc(2 << 20)", 20),  # That sorts them into their bin.
        ("leave_gaps(True); [libc.malloc(1 << 19) for _ in range(10)]", 15),
        ("one = threading.Thread(target=leave_gaps, args=[True]); one.start(); one.join()", 20),
        ("leave_gaps(False)", 0),
        ("leave_gaps(True); libc.malloc_trim(0)", 0),
    ],
)
def test_only_gaps_that_take_memory_count(jobs, order, mebibytes):
    job, proc = jobs.start(sys.executable, jobs.script(GAPS), stdin=subprocess.PIPE), ProcFs()
    assert job.stdout.readline()
    with Memory(proc, job.pid) as memory, open(proc.path(job.pid, "pagemap"), "rb") as pagemap:
        malloc = find_malloc(proc, job.pid, memory, pagemap.fileno())
        before = kept_at_rest(malloc, job)
        print(order, file=job.stdin, flush=True)
        assert job.stdout.readline()
        assert (kept_at_rest(malloc, job) - before) / MIB == pytest.approx(mebibytes, abs=1.5)
