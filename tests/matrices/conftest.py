import pytest


@pytest.fixture
def opencl_needs_effort(request, effort):
    """The driver takes a second to build each kernel."""
    if effort == 1 and {"cpu", "gpu"} & set(request.node.callspec.params.values()):
        pytest.skip("needs --effort 2")
