"""Dropping a runtime, and ending the process, at any moment."""

import gc
import sys
import weakref

import numpy as np
import pytest

from symopt.graph import tensor
from tests.steps import adam_step, ones, sgd_step


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_a_dropped_step_frees_its_state_without_the_cycle_collector(backend, no_collector):
    step = adam_step([3, 3], **backend)
    for _ in range(2):
        step.execute(ones(step))
    weight = step.runtime.graph.lookup("w0")
    step.runtime.substitute({weight: weight * 2})
    held = list(map(weakref.ref, (step.runtime.store, step.runtime.device, step._runner)))
    del step
    assert [each() for each in held] == [None] * 3


def test_no_python_runs_when_things_are_freed(backend, monkeypatch, no_collector):
    """Python swallows a Ctrl-C that comes during a finalizer, and those run at any moment."""
    monkeypatch.setattr(tensor, "_SNAPSHOT_MEMORY", 16)
    step = adam_step([3, 3], **backend)
    step.execute(ones(step))
    values = [step.runtime.graph.variable(np.full(3, k, "f")) for k in range(3)]
    assert [step.runtime.read(each)[2] for each in values] == [0, 1, 2]
    called = []
    gc.collect()
    callbacks, gc.callbacks[:] = list(gc.callbacks), []  # those of other packages
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code))
    del step, values
    gc.collect()
    sys.setprofile(None)
    gc.callbacks[:] = callbacks
    assert called == []


def test_an_attached_array_cannot_be_resized_under_the_step():
    step, whole = sgd_step(device="numpy"), np.zeros(9, np.float32)
    step.runtime.attach("w0", whole[:3])
    with pytest.raises(ValueError, match="cannot resize"):
        whole.resize(1 << 20, refcheck=False)


def test_the_process_may_end_while_daemon_threads_step(python):
    script = """
        import threading, time, numpy as np, symopt as so

        def loop(stepper, grads):
            while True:
                stepper.step(grads)

        runs = []
        for device, target in (("host", None), ("cpu", None), ("cpu", "gpu")):
            weights, grads = ([np.zeros(1_000_000, "f")] for _ in range(2))
            runs.append((so.bind(so.SGD(1.0), weights, device=device, target=target), grads))
            for _ in range(2):
                runs[-1][0].step(grads)
        for run in runs:
            threading.Thread(target=loop, args=run, daemon=True).start()
        time.sleep(0.1)
        print("done")
    """
    assert python(script) == "done\n"
