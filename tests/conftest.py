import gc

import pytest
from hypothesis import settings

from tests.support.jobs import jobs  # noqa: F401
from tests.support.stub_nvml import StubNvml

LONGER_TIME_LIMITS = {"cluster": 1200, "compat": 2400}  # Seconds, by marker.

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        for marker, seconds in LONGER_TIME_LIMITS.items():
            if item.get_closest_marker(marker) and not item.get_closest_marker("timeout"):
                item.add_marker(pytest.mark.timeout(seconds))


def pytest_collection_finish():
    gc.freeze()  # Or each collection, in the tests and in their forks, searches thousands of test items.


@pytest.fixture(scope="session")
def nvml(tmp_path_factory):
    return StubNvml(tmp_path_factory.mktemp("nvml"))
