import gc
import os
import signal
import subprocess
import sys
import textwrap
from collections import defaultdict
from pathlib import Path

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
# A shell starts background jobs with Ctrl-C ignored, and some tests wait for one.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="the device that runs the GPU schedule")
    parser.addoption(
        "--gpu", action="store_true", help="run Triton on torch's GPU, not interpreted"
    )
    parser.addoption("--effort", type=int, default=1, help="multiplies the random and long runs")
    parser.addoption("--update-golden", action="store_true", help="rewrite the golden kernels")


def pytest_configure(config):
    if not config.getoption("--gpu"):
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as it is imported


def pytest_collection_modifyitems(config, items):
    """A driver takes seconds to build a kernel, so each OpenCL schedule gets a third of a test's
    cases. The host gets all of them, and so does OpenCL with `--effort 2` or the mark."""
    if config.getoption("--effort") > 1 or config.getoption("--device") != "cpu":
        return
    cases, left_out = defaultdict(list), set()
    for item in items:
        params = getattr(getattr(item, "callspec", None), "params", {})
        kind = next((params[k] for k in ("backend", "schedule", "device") if k in params), None)
        if any(kind in mark.args for mark in item.iter_markers("slow_on")):
            left_out.add(item)
        elif kind in ("cpu", "gpu") and not item.get_closest_marker("every_schedule"):
            cases[item.function, kind].append(item)
    left_out |= {
        item
        for (_, kind), found in cases.items()
        for number, item in enumerate(found[::-1] if kind == "cpu" else found)
        if number % 3
    }
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all of torch and sympy


@pytest.fixture(scope="session")
def effort(request):
    return request.config.getoption("--effort")


@pytest.fixture(scope="session")
def backends(request):
    return {
        "numpy": {"device": "numpy"},
        "host": {"device": "host"},
        "cpu": {"device": "cpu"},
        "gpu": {"device": request.config.getoption("--device"), "target": "gpu"},
    }


@pytest.fixture(scope="session", params=["numpy", "host", "gpu"])
def backend(request, backends):
    """Keyword arguments for the evaluator, and for each schedule. C stands for the CPU's."""
    return backends[request.param]


@pytest.fixture(scope="session", params=["cpu", "gpu"])
def opencl(request, backends):
    return backends[request.param]


@pytest.fixture(scope="session", params=["host", "cpu", "gpu"])
def schedule(request, backends):
    """Each language and schedule of kernels."""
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


@pytest.fixture(scope="session")
def python():
    """Runs a script in a new process and returns its output. A variable set to None is unset."""

    def run(script, *arguments, under=(), **variables):
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])} | variables
        child = subprocess.run(
            [*under, sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)],
            env={name: str(value) for name, value in environment.items() if value is not None},
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert child.returncode == 0, child.stdout + child.stderr
        return child.stdout

    return run
