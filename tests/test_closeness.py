"""The comparisons that other tests rely on can fail."""

import numpy as np
import pytest

import symopt as so
from tests.closeness import assert_same_change
from tests.reference import ExpectedStep


@pytest.mark.parametrize(
    ("actual", "expected", "before"),
    [
        (np.float32([1.09e-3]), [1e-3], 0),
        (np.float32([1.001e-20, 1e-20, 5]), [1e-20, 1e-20, 5], 0),
        (np.float32([1 - 1.001e-3]), [1 - 1e-3], 1),
        (np.float32([1e-30]), [0], 0),
        (np.float32([np.nan]), [1], 0),
        (np.float32([3e38]), [np.inf], 0),
        (np.ones(2), np.ones((2, 2)), 0),
        ({"w": [np.ones(2), np.ones(3)]}, {"w": [np.ones(2), np.ones(3) + 1e-10]}, 0),
    ],
)
def test_a_small_error_in_a_small_change_is_seen(actual, expected, before):
    assert_same_change(actual, actual, before)
    with pytest.raises(AssertionError):
        assert_same_change(actual, expected, before)


@pytest.mark.parametrize("name", ["w", "w/adam/exp_avg", "w/adam/exp_avg_sq"])
def test_a_device_may_not_miss_one_element_by_a_thousandth_of_its_change(name):
    graph = so.Graph()
    weight, grad = graph.variable(np.ones(99, np.float32), "w"), graph.input(99)
    step = so.Runtime(graph, "numpy").compile(so.Adam(0.01).make(weight, grad, graph))
    expected = ExpectedStep(step, {grad: np.geomspace(1e-6, 1, 99, dtype=np.float32)})
    wrong = expected.results[name].copy()
    wrong[0] += 1e-3 * (wrong[0] - (name == "w"))
    expected.assert_matches(expected.results)
    with pytest.raises(AssertionError, match="1 of 99 elements"):
        expected.assert_matches(expected.results | {name: wrong})
