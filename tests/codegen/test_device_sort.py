"""Indices that are already on the device are sorted and checked there."""

import numpy as np
import pytest

import symopt as so


def test_device_indices_give_the_bits_of_host_indices(backends, monkeypatch):
    graph, rng = so.Graph(), np.random.default_rng(0)
    table, grad = graph.zeros((1000, 5), name="table"), graph.sparse_input((1000, 5), name="g")
    update = so.Adagrad(0.1).make(table, grad, graph)
    runtime, reference = (so.Runtime(graph, **backends["gpu"]) for _ in range(2))
    step, expected = runtime.compile(update), reference.compile(update)
    from pyopencl.array import to_device

    def on_device(indices):
        values = rng.standard_normal((*indices.shape, 5)).astype("float32")
        return values, so.SparseRows(*(to_device(runtime.queue, a) for a in (indices, values)))

    with monkeypatch.context() as patch:
        for shape, dtype in [((1,), "int64"), ((70, 100), "int32"), ((513,), "int64")]:
            indices = rng.integers(0, 1000, shape).astype(dtype)
            values, rows = on_device(indices)
            expected.execute({grad: so.SparseRows(indices, values)})
            patch.setattr("symopt.runtime.launcher.sorted_keys", None)
            step.execute({grad: rows})
            patch.undo()
    for bad in (-1, 1000, 2**32):
        with pytest.raises(so.InputError, match=f"Index {bad} at position 1 is outside the 1000"):
            step.execute({grad: on_device(np.array([0, bad, 3]))[1]})
    np.testing.assert_array_equal(runtime.read(table), reference.read(table))
