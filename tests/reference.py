"""Compares a device with the NumPy evaluator."""

import numpy as np

import symopt as so
from symopt.graph.indexing import index_limits
from symopt.graph.lengths import shape_at


def random_feeds(graph, rng, batch=5):
    feeds, limits = {}, index_limits(list(graph.nodes.values()))
    for node in graph.inputs.values():
        shape = shape_at(node.shape, batch)
        if node in limits:
            feeds[node] = rng.integers(0, limits[node][0], shape)
            continue
        if node.tensor.duplicates:
            indices = rng.integers(0, max(shape[0], 1), (shape[0] * 2 + 2) // 3)
            shape = indices.shape + shape[1:]
        values = rng.standard_normal(shape)
        values = values > 0 if node.dtype == bool else values.astype(node.tensor.storage)
        feeds[node] = (
            so.SparseRows(indices, values) if node.tensor.duplicates else np.asarray(values)
        )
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


def assert_rounds_alike(actual, expected, storage, what="", same_noise=True):
    """Values a last bit apart may round to neighbouring narrow codes, but few of them do."""
    assert (actual is None) == (expected is None), what
    if expected is None:
        return
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), what
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    error = 1e-4 * np.abs(expected[np.isfinite(expected)]).max(initial=1)
    spacing = {"uint8": 0.3, "bfloat16": 2**-7, "float16": 2**-10}.get(storage.name, 0)
    np.testing.assert_allclose(actual, expected, spacing, error, err_msg=what)
    differing = ~np.isclose(actual, expected, 0, error, equal_nan=True)
    assert not same_noise or differing.sum() <= 2 + differing.size // 50, what


def assert_each_step_matches_evaluator(graph, updates, outputs, feeds, **backend):
    """For any mix of dtypes. Each step starts from the evaluator's state, so errors do not add."""
    runtime, reference = so.Runtime(graph, **backend), so.Runtime(graph, "numpy")
    step, expected = runtime.compile(updates, outputs), reference.compile(updates, outputs)
    for fed in feeds:
        results = zip(outputs, step.execute(fed), expected.execute(fed), strict=True)
        for position, (node, actual, wanted) in enumerate(results):
            assert_rounds_alike(actual, wanted, node.dtype, f"output {position}")
        assert_same_state(runtime, reference)
        for variable in graph.variables.values():
            runtime.store.write(variable, reference.store.read(variable))


def assert_same_state(runtime, reference, same_noise=True):
    for name, variable in reference.graph.variables.items():
        actual, expected = runtime.read(name), reference.read(name)
        if variable.tensor.role == "compensation":  # it jumps where its weight rounds the other way
            weight = variable.tensor.owner.name
            actual, expected = actual + runtime.read(weight), expected + reference.read(weight)
        assert_rounds_alike(actual, expected, variable.tensor.storage, name, same_noise)


def state_of(runtime):
    """Every variable, bit for bit."""
    return {name: runtime.read(name).tobytes() for name in runtime.graph.variables}
