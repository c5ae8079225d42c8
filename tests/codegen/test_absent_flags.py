"""Conditions that outlive the input or the shape that they came from."""

import numpy as np

import symopt as so


def test_a_flag_that_is_not_fed_is_false_whatever_it_was_before(backend):
    graph = so.Graph()
    weight, count, flag = graph.zeros(3), graph.variable(0), graph.input((), "bool")
    moved = graph.update(weight, weight + 1, where=flag)
    counted = graph.update(moved, moved * 2, {count: count + 1})
    runtime = so.Runtime(graph, **backend)
    step = runtime.compile(counted)
    for given in (True, None):
        step.execute({flag: given})
    assert (runtime.read(weight).tolist(), runtime.read(count)) == ([2, 2, 2], 1)


def test_a_sum_over_rows_counts_each_once_under_a_mask_of_elements(backend):
    graph, values = so.Graph(), np.float32([[1, 2], [3, -4], [-5, -6]])
    x = graph.variable(values)
    total = so.sum(so.row_sum(graph.when(x, x > 0)))
    assert so.Runtime(graph, **backend).compile([], total).execute() == [values.sum()]
