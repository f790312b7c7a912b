import pytest

from tests.support.jobs import jobs  # noqa: F401
from tests.support.pretend_gpu import MATRIX, Unavailable, pretend_torch
from tests.support.stub_nvml import StubNvml


@pytest.fixture(scope="session", params=MATRIX)
def torch(request):
    """Each torch of the matrix, ready to run on the pretend GPU."""
    try:
        return pretend_torch(request.param)
    except Unavailable as reason:
        pytest.skip(str(reason))


@pytest.fixture(scope="session")
def nvml(tmp_path_factory):
    return StubNvml(tmp_path_factory.mktemp("nvml"))
