"""With stand-in device nodes. CUDA opens and maps them; NVML only opens them."""

import sys

import pytest

from tests.support.cli import GPUDOCTOR
from tests.support.jobs import PROJECT, python
from tests.support.sandbox import sandboxed

NVML = """
import mmap
fds = [os.open(f"/dev/{name}", os.O_RDWR) for name in ("nvidia0", "nvidia-uvm", "zero")]
def show(*_): print(*(os.readlink(f"/proc/self/fd/{fd}") for fd in fds), flush=True)
"""
CUDA = NVML + "context = mmap.mmap(fds[0], 4096, mmap.MAP_PRIVATE)\n"
FORK = "if os.fork(): os.wait()\nshow()\n"
HELD, RELEASED = "/dev/nvidia0 /dev/nvidia-uvm /dev/zero", "/dev/null /dev/null /dev/zero"


def lines(jobs, source, *interpreter):
    done = jobs.run(*(interpreter or [sys.executable]), jobs.script(source), env={"PYTHONPATH": PROJECT})
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.parametrize("version", ["3.8", "3.13"])
@sandboxed
def test_guarded_children_hold_no_device_and_the_parent_keeps_its_own(jobs, version):
    source = "import gpudoctor; gpudoctor.guard_forks()" + CUDA + FORK
    assert lines(jobs, source, python(version)) == [RELEASED, HELD]


@sandboxed
def test_a_child_of_nvml_alone_keeps_its_descriptors(jobs):
    assert lines(jobs, "import gpudoctor; gpudoctor.guard_forks()" + NVML + FORK) == [HELD, HELD]


@sandboxed
def test_run_guards_forks_only_on_request(jobs):
    assert lines(jobs, CUDA + FORK, GPUDOCTOR, "run", "--guard-forks", sys.executable) == [RELEASED, HELD]
    assert lines(jobs, CUDA + FORK, GPUDOCTOR, "run", sys.executable) == [HELD, HELD]


@sandboxed
def test_as_a_worker_init_fn_alone_and_wrapped(jobs):
    source = """
import pickle, gpudoctor
from torch.utils.data import DataLoader
for init in (None, gpudoctor.close_gpu_fds, pickle.loads(pickle.dumps(gpudoctor.close_gpu_fds(print)))):
    list(DataLoader([0], num_workers=1, collate_fn=show, worker_init_fn=init))
"""
    assert lines(jobs, CUDA + source) == [HELD, RELEASED, "0", RELEASED]


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
@pytest.mark.parametrize("preload", [[], ["gpudoctor.injob.gpu_fds"]])
@sandboxed
def test_a_worker_that_runs_the_script_again_keeps_its_own_descriptors(jobs, method, preload):
    source = f"""
import multiprocessing, gpudoctor
def work(): gpudoctor.close_gpu_fds(0); show()
if __name__ == "__main__":
    multiprocessing.set_forkserver_preload({preload})
    worker = multiprocessing.get_context({method!r}).Process(target=work); worker.start(); worker.join()
"""
    assert lines(jobs, CUDA + source) == [HELD]


LOADED = {"before the fork": "from gpudoctor import close_gpu_fds\n", "in the worker": ""}


@pytest.mark.parametrize("version", ["3.8", "3.13"])
@pytest.mark.parametrize("loaded", LOADED)
@sandboxed
def test_a_forked_worker_gives_up_only_what_it_inherited(jobs, loaded, version):
    source = """
if os.fork(): os.wait(); sys.exit()
fds.append(os.open("/dev/nvidia0", os.O_RDWR))
import gpudoctor; gpudoctor.close_gpu_fds(); show()
"""
    assert lines(jobs, LOADED[loaded] + CUDA + source, python(version)) == [f"{RELEASED} /dev/nvidia0"]


@pytest.mark.parametrize("loaded", LOADED)
@sandboxed
def test_the_same_numbers_opened_on_both_sides_of_a_fork_are_not_inherited(jobs, loaded):
    fork = "opened, tell = os.pipe(); worker = os.fork()"
    source = """
if worker: os.write(tell, b"!"); os.wait(); sys.exit()
os.read(opened, 1)
import gpudoctor; gpudoctor.close_gpu_fds(); show()
"""
    assert lines(jobs, LOADED[loaded] + fork + CUDA + source) == [HELD]


@sandboxed
def test_fork_and_monitor_refuses_once_cuda_has_started(jobs):
    call = "import gpudoctor; gpudoctor.fork_and_monitor(); print('forked')"
    done = jobs.run(sys.executable, jobs.script(CUDA + call))
    assert (done.returncode, done.stdout) == (1, "")
    assert "after CUDA had started" in done.stderr
    assert lines(jobs, NVML + call) == ["forked"]
