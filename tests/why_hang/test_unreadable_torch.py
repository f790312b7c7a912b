"""A torch whose collectives cannot be read is a gap with advice, and the stacks still count."""

import pytest

from tests.support.cli import gpudoctor_json

# Any library will do for one without torch's symbols. The thread's name says that it has a process group.
JOB = """
import ctypes, shutil
version, remove = sys.argv[1], sys.argv[2] == "remove"
os.makedirs("torch/lib")
with open("torch/version.py", "w") as file:
    file.write(f"__version__ = '{version}'")
libm = next(line.split()[-1] for line in open("/proc/self/maps") if "/libm." in line)
ctypes.CDLL(shutil.copy(libm, os.path.abspath("torch/lib/libtorch_cpu.so")))
if remove:
    shutil.rmtree("torch")
thread = threading.Thread(target=threading.Event().wait, daemon=True)
thread.start()
with open(f"/proc/self/task/{thread.native_id}/comm", "w") as name:
    name.write("pt_nccl_watchdg")
ready()
time.sleep(999)
"""


@pytest.mark.parametrize(
    ("version", "library", "why", "fix"),
    [
        ("9.1.0", "keep", "torch 9.1 keeps its process groups", "upgrade gpudoctor"),
        ("2.1.2", "keep", "torch 2.1 keeps its process groups", "use torch 2.5 or later"),
        ("2.13.0", "remove", "removed or upgraded", "dumps"),
    ],
)
def test_the_gap_fits_the_build(start, version, library, why, fix):
    report = gpudoctor_json("why-hang", start(JOB, version, library), "--window", 0.5)
    [gap] = [gap for gap in report["gaps"] if "flight recorder" in gap["what"]]
    assert why in gap["why"] and fix in gap["fix"]
    assert report["cause"] == "sleep"
