"""TEST_TORCH=2.9.1, or TEST_TORCH=newest, tests that release alone. It is then an error if it cannot be had."""

import os

import pytest

from tests.support.pretend_gpu import MATRIX, Unavailable, pretend_torch
from tests.support.pretend_gpu.wheels import newest_release

_CHOSEN = os.environ.get("TEST_TORCH")
_VERSIONS = [_CHOSEN] if _CHOSEN else list(MATRIX)
_, _NEWEST_PYTHON = list(MATRIX.values())[-1]


def _torch(version):
    if _CHOSEN:
        python = os.environ.get("TEST_TORCH_PYTHON", None if version in MATRIX else _NEWEST_PYTHON)
        return pretend_torch(newest_release(python) if version == "newest" else version, python)
    try:
        return pretend_torch(version)
    except Unavailable as reason:
        pytest.skip(str(reason))


@pytest.fixture(scope="session", params=_VERSIONS)
def torch(request):
    """Each torch of the matrix, ready to run on the pretend GPU."""
    return _torch(request.param)


@pytest.fixture(scope="session", params=list(dict.fromkeys([_VERSIONS[0], _VERSIONS[-1]])))
def either_torch(request):
    """The oldest and the newest, which between them have both of torch's NCCL backends."""
    return _torch(request.param)


@pytest.fixture(scope="session")
def newest_torch():
    return _torch(_VERSIONS[-1])
