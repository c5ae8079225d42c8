"""The evaluator, which every kernel is compared with, against plain NumPy."""

from types import SimpleNamespace

import numpy as np
import pytest

import symopt as so

X = np.random.default_rng(0).standard_normal((4, 3, 5))


def value_of(node, feeds=None):
    return so.Runtime(node.graph, "numpy").compile([], node).execute(feeds)[0]


@pytest.mark.parametrize(
    "expression",
    [
        lambda m, x: (2 - x) / (3 + x * x) + 1 / x,
        lambda m, x: -x % 0.7 + x // 0.3,
        lambda m, x: sum(abs(x) ** p for p in (0, 1, 2, 3, 7, -1, -2, 0.5, 0.25, -1.5, 0.3, 9)),
        lambda m, x: np.float64(2) ** x,
        lambda m, x: m.where((x > 0) & ~(x >= 1) | (x < -1), m.log1p(abs(x)), m.expm1(x)),
        lambda m, x: m.clip(x, -0.5, 1) * m.sign(x) + m.arctan2(x, 2) + m.ceil(x) * (x <= 0),
        lambda m, x: m.sum(x, -1) - m.mean(x, (1, 2), keepdims=True),
        lambda m, x: m.max(x, 2, keepdims=True) * m.min(x) + m.mean(x),
        lambda m, x: m.sum(m.reshape(x, (-1, 6)), 1),
    ],
)
def test_expressions_mean_what_they_do_in_numpy(expression):
    node, expected = expression(so, so.Graph().variable(X)), expression(np, X)
    assert (node.shape, node.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(value_of(node), expected, 1e-13)


def test_reductions_over_lists_leave_out_absent_tensors():
    graph = so.Graph()
    a, b = graph.input(2), graph.input(3)
    step = so.Runtime(graph, "numpy").compile([], [f([a, b]) for f in (so.norm, so.mean, so.min)])
    assert step.execute({a: [3, 4], b: [0, 12, 0]}) == [13, np.float32(3.8), 0]
    assert step.execute({a: [3, 4], b: None}) == [5, 3.5, 3]


def test_scalars_do_not_widen_data():
    graph = so.Graph()
    narrow, single, double = (graph.input(3, d) for d in ("bfloat16", "float32", "float64"))
    count = graph.variable(0)
    nodes = [narrow * 2, single * np.float64(2) / count, single * double, count + 1, count / 2]
    assert [node.dtype for node in nodes] == ["float32", "float32", "float64", "int64", "float64"]


def test_equal_expressions_are_one_node_and_arithmetic_is_left_as_written():
    x = so.Graph().variable(np.float32([np.inf, 1e-8]))
    assert x * 2 + 1 is x * 2 + 1
    assert x * 0.0 is not x * -0.0
    np.testing.assert_array_equal(value_of(x * 0), [np.nan, 0])
    np.testing.assert_array_equal(value_of(x + 1 - 1), [np.inf, 0])


@pytest.mark.parametrize("size", [3, 5_000_000], ids=["in memory", "in a file"])
def test_a_variable_starts_as_the_array_was_when_given(size):
    graph, array = so.Graph(), np.arange(size, dtype=">f4")[::-1]
    variable, expected = graph.variable(array), array.copy()
    array[...] = 0
    for _ in range(2):
        runtime = so.Runtime(graph, "numpy")
        np.testing.assert_array_equal(runtime.read(variable), expected)
        runtime.write(variable, array)


def test_reads_see_old_values_and_only_what_is_reached_runs():
    graph = so.Graph()
    a, b, c = (graph.variable(value) for value in (1.0, 2.0, 3.0))
    graph.update(c, 0)
    runtime = so.Runtime(graph, "numpy")
    new_a = graph.update(a, b)
    assert runtime.compile([new_a, graph.update(b, a)], [a, new_a]).execute() == [1, 2]
    assert [runtime.read(each) for each in (a, b, c)] == [2, 1, 3]


def test_a_mask_a_flag_or_an_absent_gradient_holds_back_weight_state_and_count():
    graph, rule = so.Graph(), SimpleNamespace(stage="rule")
    w, g = graph.zeros((2, 1), name="w"), graph.input((2, 1))
    rows, flag = graph.input(2, "bool"), graph.input((), "bool")
    m = graph.state(rule, w, "m", initial=10)
    update = graph.update(w, graph.when(g, flag) * graph.count(rule, w), {m: m + 1}, where=rows)
    runtime, one = so.Runtime(graph, "numpy"), [[1], [1]]
    step = runtime.compile(update)
    for grad, given in [(one, True), (None, True), (one, False), (one, True)]:
        step.execute({g: grad, rows: [True, False], flag: given})
    assert runtime.read(w).tolist() == [[2], [0]]
    assert runtime.read("w/rule/m").tolist() == [[12], [10]]
    assert runtime.read("w/rule/step") == 2


def test_depth_is_not_bound_by_pythons_stack():
    graph = so.Graph()
    value = x = graph.zeros(2)
    for _ in range(3000):
        value = value + 1
    assert value_of(value).tolist() == [3000, 3000]
    assert (
        so.lower(graph, graph.update(x, value)).source.count("1.0f") == 2 * 3000
    )  # the tail repeats it
