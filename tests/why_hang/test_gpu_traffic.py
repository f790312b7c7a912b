"""A rank that spins on its GPU, with stand-ins for the driver's thread and for NVML."""

import sys

import psutil
import pytest

from tests.support.cli import gpudoctor_json
from tests.support.stub_nvml import GIB, StubNvml, client, linked_gpu

RANK = """
import ctypes, hashlib, types
libc, thread = ctypes.CDLL(None), ctypes.c_ulong()
libc.pthread_create(ctypes.byref(thread), None, libc.pause, None)
libc.pthread_setname_np(thread, b"cuda-EvtHandlr")
loss = types.SimpleNamespace(item=hashlib.pbkdf2_hmac)  # It spins in C, without the GIL.
ready()
while True:
    loss.item("sha1", b"", b"", int(sys.argv[1]))
    os.write(1, b".")
"""
ENDLESS, BRIEF = 2**31 - 1, 100_000


@pytest.fixture
def look(start, tmp_path):
    def run(rounds, own_traffic, neighbours_traffic):
        pid = start(RANK, str(rounds))
        env = StubNvml(tmp_path).env(
            {"compute": [client(pid, GIB)], "utilisation": 99, "memory_utilisation": own_traffic},
            {"compute": [client(1, GIB)], "utilisation": 99, "memory_utilisation": neighbours_traffic},
        )
        return gpudoctor_json("why-hang", pid, "--window", 2, env=env)

    return run


def test_a_neighbours_traffic_is_not_taken_for_the_jobs(look):
    report = look(ENDLESS, 0, 40)
    assert (report["verdict"], report["cause"]) == ("unclear", "gpu-sync-wait")
    assert "kernels that were queued" in report["findings"][0]["evidence"][0]
    assert "weak evidence" in " ".join(report["findings"][0]["inferred"])


def test_traffic_on_its_own_gpu_leaves_it_open(look):
    report = look(ENDLESS, 40, 0)
    assert report["verdict"] == "unclear"
    assert "a kernel may be at work" in report["findings"][0]["evidence"][0]


def test_a_rank_that_writes_between_its_waits_is_not_hung_though_no_traffic_shows(look):
    assert look(BRIEF, 0, 0)["verdict"] == "unclear"


@pytest.mark.parametrize("command", ["why-hang", "why-slow"])
def test_ranks_that_all_wait_for_their_gpus_have_their_links_looked_at(command, start, tmp_path):
    two_ranks = ("sh", "-c", 'for n in 0 1; do RANK=$n WORLD_SIZE=2 "$@" & done; wait', "sh", sys.executable)
    pid = start(RANK.replace("ready()", "ready(os.getpid())"), str(ENDLESS), launcher=two_ranks, ready=2)
    gpus = [
        linked_gpu(compute=[client(rank.pid, GIB)], utilisation=99, nvlinks=[1] * up)
        for rank, up in zip(psutil.Process(pid).children(), (18, 16), strict=True)
    ]
    env = {**StubNvml(tmp_path).env(*gpus), "GPUDOCTOR_NVML_SECONDS": "60"}
    report = gpudoctor_json(command, pid, "--window", 2, env=env)
    assert "GPU 1 has 16 NVLinks up" in str(report["findings"])
