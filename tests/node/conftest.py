import pytest

from tests.support.stub_nvml import StubNvml


@pytest.fixture(scope="session")
def nvml(tmp_path_factory):
    return StubNvml(tmp_path_factory.mktemp("nvml"))
