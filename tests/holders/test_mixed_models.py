"""Among GPUs of mixed models, CUDA's numbers are not NVML's. Here `cuda:0` may be either card."""

import pytest

from gpudoctor.collect.live.gpu_pools import GpuCurves, gpu_pools
from gpudoctor.collect.node.readiness import free_gpus
from gpudoctor.model.gpus import Client, Driver, Gpu
from gpudoctor.model.memory import Allocator
from tests.processes.test_jobs import process

PID = 20
CURVE = ["a curve"]


def driver(models=("T4", "H100"), listed_on=()):
    gpus = [
        Gpu(index=index, name=name, uuid=f"GPU-{index}", memory_used=0, memory_total=index + 1, clients=[])
        for index, name in enumerate(models)
    ]
    for index in listed_on:
        gpus[index].clients = [Client(pid=PID, memory=1)]
    return Driver(state="ok", gpus=gpus)


@pytest.mark.parametrize(
    ("environment", "used"),
    [
        ({"CUDA_VISIBLE_DEVICES": "0"}, []),
        ({"CUDA_VISIBLE_DEVICES": "0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, ["GPU-0"]),
        ({"CUDA_VISIBLE_DEVICES": "GPU-1"}, ["GPU-1"]),
        ({"CUDA_VISIBLE_DEVICES": "1,0"}, ["GPU-0", "GPU-1"]),
        ({}, ["GPU-0", "GPU-1"]),
    ],
)
def test_preflight_uses_only_gpus_that_are_known_to_be_the_jobs(environment, used):
    assert free_gpus(driver(), environment) == used


@pytest.mark.parametrize(
    ("models", "listed_on", "limits"),
    [
        (("T4", "H100"), [1], [2]),
        (("T4", "H100"), [0, 1], []),
        (("T4", "H100"), [], [None]),
        (("H100", "H100"), [0, 1], [1]),
    ],
)
def test_why_oom_holds_an_allocator_against_no_card_that_may_be_the_wrong_one(models, listed_on, limits):
    held = {(index, PID): CURVE for index in listed_on}
    curves = GpuCurves(driver(models, listed_on), {0: CURVE, 1: CURVE}, held)
    pools = gpu_pools({PID: process(PID, 1)}, curves, {PID: {0: Allocator()}})
    assert [pool.limit for pool in pools if pool.shares[0].allocator] == limits
