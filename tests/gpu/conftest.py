"""Triton's kernels run in its interpreter on CPU tensors, or with --gpu on torch's GPU."""

import importlib.util

import pytest

import symopt as so
from symopt.runtime.backends.triton import device

SMALL_GROUP = 4


@pytest.fixture(scope="session")
def on_gpu(request):
    return request.config.getoption("--gpu")


@pytest.fixture
def triton(require, on_gpu, monkeypatch):
    """Keywords for a runtime. The interpreter gets small blocks, so tiny tensors span several."""
    require(importlib.util.find_spec("triton"), "Triton is not installed")
    if not on_gpu:
        monkeypatch.setattr(device, "DEFAULT_TARGET", so.Target("triton", group_size=SMALL_GROUP))
    return {"device": "triton"}


@pytest.fixture
def place(triton):
    """Where torch's tensors go."""
    return device.torch_device("triton")


@pytest.fixture
def thorough(effort, on_gpu):
    """Skips what takes the interpreter too long for every run."""
    return lambda: on_gpu or effort > 1 or pytest.skip("needs --effort 2, or --gpu")
