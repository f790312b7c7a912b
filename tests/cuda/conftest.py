import os

import pytest

from gpudoctor.model.toolkit import VARIABLES
from tests.support.toolkits import Machine


@pytest.fixture(autouse=True)
def _no_cuda_variables(monkeypatch, tmp_path):
    for name in {*VARIABLES, "CONDA_PREFIX", "CPATH", "LIBRARY_PATH"} & set(os.environ):
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path.resolve())
