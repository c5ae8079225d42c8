"""Compares a device with the NumPy evaluator."""

import numpy as np

import symopt as so


def random_feeds(graph, rng):
    feeds = {}
    for node in graph.inputs.values():
        shape = node.shape
        if node.attr.duplicates:
            indices = rng.integers(0, max(shape[0], 1), (shape[0] * 2 + 2) // 3)
            shape = indices.shape + shape[1:]
        values = rng.standard_normal(shape)
        values = values > 0 if node.dtype == bool else values.astype(node.attr.storage)
        feeds[node] = so.SparseRows(indices, values) if node.attr.duplicates else np.asarray(values)
    return feeds


def assert_close(actual, expected, what=""):
    assert (actual is None) == (expected is None), what
    if expected is None:
        return
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), what
    if expected.dtype.kind in "bi":
        np.testing.assert_array_equal(actual, expected, err_msg=what)
        return
    tolerance = 1e-12 if expected.dtype == np.float64 else 2e-5
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(actual, expected, tolerance, tolerance * scale, err_msg=what)


def assert_matches_evaluator(
    graph, updates, outputs=(), *, feeds=None, steps=2, close=assert_close, **backend
):
    """Returns the executable that was checked."""
    runtime, reference = so.Runtime(graph, **backend), so.Runtime(graph, "numpy")
    step, expected = runtime.compile(updates, outputs), reference.compile(updates, outputs)
    rng = np.random.default_rng(0)
    for fed in feeds or [random_feeds(graph, rng) for _ in range(steps)]:
        results = zip(step.execute(fed), expected.execute(fed), strict=True)
        for position, (actual, wanted) in enumerate(results):
            close(actual, wanted, f"output {position}")
        for name in graph.variables:
            close(runtime.read(name), reference.read(name), name)
    return step
