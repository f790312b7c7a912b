import functools
import os
import subprocess
import sys

import pytest
from hypothesis import settings

from tests.support.jobs import jobs  # noqa: F401
from tests.support.stub_nvml import StubNvml

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@functools.cache
def has_gpu():
    probe = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return os.path.exists("/dev/nvidiactl") and subprocess.run([sys.executable, "-c", probe]).returncode == 0


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("no NVIDIA GPU with a CUDA build of torch")


@pytest.fixture(scope="session")
def nvml(tmp_path_factory):
    return StubNvml(tmp_path_factory.mktemp("nvml"))
