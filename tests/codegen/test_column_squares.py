"""Sums of squares down the columns read their tensor where it lies."""

import numpy as np

import symopt as so


def test_value_and_gradient_with_no_temporary(schedule):
    graph, rng = so.Graph(), np.random.default_rng(0)
    x, adjoint = graph.input((150, 67)), graph.input((67,))
    squares = so.sum(x * x, 0)
    value, weights = rng.normal(size=x.shape).astype("f4"), np.arange(67, dtype="f4")
    (slope,) = so.grad(so.sum(squares * adjoint), [x])
    step = so.Runtime(graph, **schedule).compile([], [squares, slope])
    sums, slopes = step.execute({x: value, adjoint: weights})
    np.testing.assert_allclose(sums, np.square(value, dtype="f8").sum(0), 2e-6)
    np.testing.assert_allclose(slopes, 2 * value * weights, 1e-6)
    assert so.lower(graph, [], [squares]).cost.scratch_bytes < value.nbytes / 10
