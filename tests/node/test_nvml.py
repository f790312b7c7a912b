import json
import os
import subprocess
import sys

import pytest

from tests.support.stub_nvml import GIB, client


def ask(env, call="read_driver(30)"):
    """The dynamic loader reads its path once, so each question needs a new process."""
    code = f"import msgspec; from gpudoctor.probes.nvml import *; print(msgspec.json.encode({call}).decode())"
    return json.loads(subprocess.check_output([sys.executable, "-c", code], env={**os.environ, **env}))


def test_load(nvml):
    env = nvml.env({"utilisation": 100, "memory_utilisation": 7, "compute": [client(5, GIB)]})
    [gpu] = ask(env, "read_load(30)")["gpus"]
    assert (gpu["utilisation"], gpu["memory_utilisation"], gpu["memory_used"]) == (100, 7, GIB)


def test_a_sick_gpu_costs_only_its_own_answer(nvml):
    garbled = [client(5, GIB), client(4_000_000_000, GIB)]
    driver = ask(nvml.env({"error": 15}, {"hangs": 1}, {"compute": garbled}), "read_driver(3)")
    assert [gpu["fault"] for gpu in driver["gpus"]] == ["lost", "no-answer", None]
    assert [entry["pid"] for entry in driver["gpus"][2]["clients"]] == [5]
    assert len(driver["gaps"]) == 2


@pytest.mark.parametrize(("error", "state"), [(9, "not-loaded"), (18, "mismatch"), (999, "failed")])
def test_a_driver_that_will_not_start(nvml, error, state):
    driver = ask(nvml.env(error=error))
    assert (driver["state"], len(driver["gaps"])) == (state, 1)


@pytest.mark.gpu
def test_agrees_with_nvidia_smi():
    uuids = subprocess.check_output(["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], text=True)
    assert [gpu["uuid"] for gpu in ask({})["gpus"]] == uuids.split()
