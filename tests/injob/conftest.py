from tests.support.jobs import jobs  # noqa: F401
