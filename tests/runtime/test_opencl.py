"""Events, fills, and devices unlike this machine's."""

import threading

import numpy as np
import pytest

import symopt as so
from symopt.runtime import selfcheck
from symopt.runtime.backends.opencl import device as opencl
from symopt.runtime.backends.opencl import driver, memory
from tests.steps import outcome, sgd_step


@pytest.fixture
def step(backends):
    return sgd_step(**backends["gpu"])


def test_a_step_waits_for_its_arrays_events_and_leaves_its_own(step):
    import pyopencl as cl
    from pyopencl.array import to_device

    queue = step.runtime.queue
    weight, grad = (to_device(queue, np.zeros(3, np.float32)) for _ in range(2))
    step.runtime.attach("w0", weight)
    step.run([grad])
    step.runtime.wait()
    other, held = cl.CommandQueue(queue.context), cl.UserEvent(queue.context)
    grad.add_event(cl.enqueue_fill_buffer(other, grad.data, np.float32(2), 0, 12, wait_for=[held]))
    other.flush()
    complete = cl.command_execution_status.COMPLETE
    rescue = threading.Timer(20, held.set_status, [complete])
    rescue.start()
    step.run([grad])
    statuses = [event.command_execution_status for event in weight.events]
    rescue.cancel()
    held.set_status(complete)
    assert statuses and complete not in statuses
    assert weight.get(other).tolist() == [-2] * 3


def test_new_device_arrays_are_checked_like_the_first(step):
    from pyopencl.array import to_device

    flat = to_device(step.runtime.queue, np.arange(12, dtype=np.float32))
    step.runtime.attach("w0", flat[:3])
    step.run([flat[3:6]])
    step.run([flat[6:9]])
    for grad, message in [(flat[2:5], "shares memory"), (flat[6::2], "gaps"), (flat[8:], "shape")]:
        with pytest.raises(so.InputError, match=message):
            step.run([grad])
    assert step.runtime.read("w0").tolist() == [-9, -10, -11]


def test_a_large_buffer_is_zeroed_in_several_fills(step, monkeypatch):
    import pyopencl as cl

    fills, fill = [], cl.enqueue_fill_buffer
    monkeypatch.setattr(memory, "_LARGEST_FILL", 1024)
    monkeypatch.setattr(cl, "enqueue_fill_buffer", lambda *a: (fills.append(a[3:]), fill(*a))[1])
    assert not step.runtime.read(step.runtime.graph.zeros(625)).any()
    assert fills == [(0, 1024), (1024, 1024), (2048, 452)]


@pytest.fixture
def only_a_gpu(monkeypatch, tmp_path):
    """The CPU's driver, taken for a GPU's, on a machine with no C compiler."""
    so.Runtime(so.Graph(), "cpu")
    monkeypatch.setattr(opencl, "kind_of", lambda device: "gpu")
    monkeypatch.setattr(selfcheck, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(selfcheck, "_passed", set())
    monkeypatch.setenv("CC", str(tmp_path / "missing"))
    monkeypatch.delenv("SYMOPT_DEVICE", raising=False)


def test_a_gpu_that_computes_something_else_is_refused(only_a_gpu, monkeypatch):
    evaluate = selfcheck.evaluate

    def off_by_a_thousandth(step, read, feeds):
        right, _ = evaluate(step, read, feeds)
        matrix = step.graph.lookup("a matrix product")
        right[matrix] += (right[matrix] - read(matrix)) / 1000
        return right, []

    monkeypatch.setattr(selfcheck, "evaluate", off_by_a_thousandth)
    assert "fails symopt's self-check: a matrix product differs" in outcome()
    monkeypatch.setattr(selfcheck, "evaluate", evaluate)
    assert outcome() == "-1.0"
    monkeypatch.setattr(selfcheck, "_passed", set())
    monkeypatch.setattr(selfcheck, "evaluate", None)  # the pass is remembered on disk
    assert outcome() == "-1.0"


def test_pocls_devices_are_not_named_where_that_could_hide_a_gpu(monkeypatch, tmp_path):
    monkeypatch.delenv("POCL_DEVICES", raising=False)
    monkeypatch.setattr(driver, "_GPU_FILES", [tmp_path / "dri"])
    assert "basic" in driver.driver_environment()["POCL_DEVICES"]
    (tmp_path / "dri").mkdir()
    assert "POCL_DEVICES" not in driver.driver_environment()


def test_host_arrays_use_a_gpu_if_there_is_nothing_else(only_a_gpu):
    weight = np.zeros(3, np.float32)
    stepper = so.bind(so.SGD(1.0), [weight])
    stepper.step([weight + 1])
    assert stepper.runtime.queue is not None and weight[0] == -1


def test_float64_passes_over_devices_that_lack_it(monkeypatch):
    import pyopencl as cl

    monkeypatch.delenv("SYMOPT_DEVICE", raising=False)
    monkeypatch.setattr(cl.Device, "double_fp_config", 0)
    graph = so.Graph()
    graph.zeros(3)
    assert so.Runtime(graph).queue is not None
    graph.zeros(3, "float64")
    assert so.Runtime(graph).target.kind == "host"
