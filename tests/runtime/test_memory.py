"""State in several buffers, running out of memory, and memory that stays flat."""

import numpy as np
import pytest

import symopt as so
from tests.reference import assert_steps_match, random_feeds, state_of
from tests.steps import adam_step, ones


def adam_graph(shapes):
    step = adam_step(shapes, device="numpy")
    return step.runtime, step, list(step.step.assignments.values())


@pytest.mark.parametrize("cap", [1 << 10, 1 << 13])
def test_state_spans_many_buffers_under_a_small_cap(schedule, cap):
    reference, _, updates = adam_graph([7, 250, 1, 200, 0, 33] * 8)
    runtime, rng = so.Runtime(reference.graph, **schedule), np.random.default_rng(0)
    runtime.device.memory.largest = cap
    assert_steps_match(runtime, updates, [], [random_feeds(runtime.graph, rng) for _ in range(2)])
    assert len({id(block.buffer) for block in runtime.store.blocks.values()}) > 47000 / cap


def test_a_tensor_larger_than_the_cap_is_whole(schedule):
    reference, _, updates = adam_graph([1000])
    runtime = so.Runtime(reference.graph, **schedule)
    runtime.device.memory.largest = 1 << 10
    step = runtime.compile(updates)
    step.execute(ones(step))
    np.testing.assert_allclose(runtime.read("w0"), -0.1, 1e-5)


def test_running_out_of_memory_names_the_tensor_and_leaves_state_whole(backend):
    step, twin = (adam_step([3, 3], **backend) for _ in range(2))
    step.execute(ones(step))
    graph, names = step.runtime.graph, list(step.runtime.graph.variables)
    huge = graph.zeros((1 << 22, 1 << 22), name="huge")
    with pytest.raises(so.DeviceError, match=r"Cannot allocate 70,368,744,177,664 .*'huge'"):
        step.runtime.compile(graph.update(huge, huge + 1))
    step.execute(ones(step))
    for _ in range(2):
        twin.execute(ones(twin))
    assert {name: step.runtime.read(name).tobytes() for name in names} == state_of(twin.runtime)


@pytest.mark.parametrize("target", ["host", "cpu", "gpu"])
def test_memory_is_flat_over_many_steps(python, effort, target):
    """`--effort 100` makes it 200,000 steps."""
    script = """
        import os, sys, numpy as np, symopt as so
        graph, opt = so.Graph(), so.Adam(0.1)
        devices = {name: {"device": name} for name in ("host", "cpu")}
        devices["gpu"] = {"device": "cpu", "target": "gpu"}
        weights = [graph.zeros((9, 5)) for _ in range(2)]
        dense, sparse = graph.input((9, 5)), graph.sparse_input((9, 5))
        updates = opt.make_multiple(weights, [dense, sparse], graph)
        step = so.Runtime(graph, **devices[sys.argv[2]]).compile(updates, weights[0])

        def resident_after(steps):
            for k in range(steps):
                opt.lr, count = 1 / (k + 10), k % 17
                rows = so.SparseRows(np.arange(count) % 9, np.ones((count, 5), "float32"))
                step.execute({dense: np.ones((9, 5), "float32") if k % 5 else None, sparse: rows})
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

        warm = resident_after(500)
        print(resident_after(int(sys.argv[1])) - warm)
    """
    assert int(python(script, 2000 * effort, target)) < 256 << 10
