import pytest


@pytest.fixture(scope="session", params=["numpy", "host", "cpu", "gpu"])
def backend(request, backends):
    """What surrounds a kernel differs between all four, and these tests build few kernels."""
    return backends[request.param]
