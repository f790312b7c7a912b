from tests.why_hang.conftest import start  # noqa: F401
