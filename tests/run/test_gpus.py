"""The state of the GPUs between attempts, through a stub NVML whose answers the job replaces as it dies."""

import shutil

import pytest

from tests.support.stub_nvml import GIB, StubNvml, client

DIE = """
if not attempt:
    os.replace("afterwards", os.environ["STUB_NVML"])
    sys.exit(3)
"""
NO_SUCH_PID = 2**22 - 1


@pytest.fixture
def gpus(jobs):
    nvml = StubNvml(jobs.folder)

    def environment(before, afterwards):
        shutil.copy(nvml.env(*afterwards)["STUB_NVML"], jobs.folder / "afterwards")
        return nvml.env(*before)

    return environment


def test_waits_for_the_memory_of_the_dead_but_not_for_a_neighbours(supervised, jobs, gpus):
    driver, neighbour = jobs.start("sleep", "999"), jobs.start("sleep", "999")
    clients = [client(NO_SUCH_PID, 9 * GIB, pinned_by=driver.pid), client(neighbour.pid, 5 * GIB)]
    source = DIE + f"sys.exit(os.path.exists('/proc/{driver.pid}'))"
    child = supervised.start(source, "--max-restarts", 1, env=gpus([{}], [{"compute": clients}]))
    assert any("waiting for 9.0 GiB on GPU 0" in line for line in child.stderr)
    driver.kill()
    driver.wait()
    assert "although" not in child.stderr.read()
    assert child.wait() == 0


def test_stops_when_a_gpu_has_come_to_need_a_reset(supervised, gpus):
    assert supervised.run(DIE, env=gpus([{}, {}], [{}, {"recovery": 1}])).returncode == 3
    assert supervised.column("reason") == ["GPU 1 is not fit for another attempt: reset the GPU"]


@pytest.mark.parametrize(
    ("before", "afterwards", "reason"),
    [
        ([{}, {}], [{}, {"error": 999}], "GPU 1 is not fit for another attempt: reset it"),
        ([{}, {}], [], "this node is not fit for another attempt: NVML no longer lists any GPU"),
        ([{}], [{"error": 999}], "GPU 0 is not fit for another attempt: NVML can no longer reach it"),
        (
            [{"uuid": "GPU-a"}, {"uuid": "GPU-b"}],
            [{"uuid": "GPU-b"}],
            "GPU 0 is not fit for another attempt: NVML no longer lists it",
        ),
    ],
)
def test_stops_when_a_gpu_has_been_lost(supervised, gpus, before, afterwards, reason):
    assert supervised.run(DIE, env=gpus(before, afterwards)).returncode == 3
    assert supervised.column("reason") == [reason]


def test_does_not_wait_for_memory_that_linux_manages(supervised, gpus):
    done = supervised.run(DIE, env=gpus([{"numa_node": 1}], [{"numa_node": 1, "unlisted": 9 * GIB}]))
    assert done.returncode == 0
    assert "given back" not in done.stderr


def test_a_gpu_that_was_broken_all_along_is_not_ours(supervised, gpus):
    node = [{}, {"recovery": 1}]
    assert supervised.run(DIE, env=gpus(node, node)).returncode == 0
