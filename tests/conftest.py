import os

import pytest
from hypothesis import HealthCheck, settings

import symopt as so

settings.register_profile(
    "symopt",
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("symopt")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="the device that runs the GPU schedule")


@pytest.fixture(scope="session")
def backends(request):
    return {
        "numpy": {"device": "numpy"},
        "cpu": {"device": "cpu"},
        "gpu": {"device": request.config.getoption("--device"), "target": "gpu"},
    }


@pytest.fixture(scope="session", params=["numpy", "cpu", "gpu"])
def backend(request, backends):
    """Keyword arguments for the evaluator, and for each schedule on a real driver."""
    return backends[request.param]


@pytest.fixture(scope="session", params=["cpu", "gpu"])
def schedule(request, backends):
    return backends[request.param]


@pytest.fixture(scope="session")
def make_runtime(backend):
    return lambda graph, **options: so.Runtime(graph, **backend, **options)


@pytest.fixture(scope="session")
def require():
    """Skips a test whose tool is missing, unless SYMOPT_TEST_ALL says that none may be."""

    def check(condition, reason):
        if not condition:
            (pytest.fail if os.environ.get("SYMOPT_TEST_ALL") else pytest.skip)(reason)

    return check
