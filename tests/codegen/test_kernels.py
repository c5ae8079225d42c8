"""Each way in which a graph can lower, on both schedules, against the evaluator."""

import numpy as np
import pytest

import symopt as so
from symopt.graph.elementwise import elementwise
from symopt.graph.operations import OPERATIONS
from tests.reference import assert_matches_evaluator, random_feeds

pytestmark = pytest.mark.every_schedule

EDGES = (4, 16, 1024, 4096, 16384, 32768)
SIZES = sorted({0, 1, 2, 7} | {edge + offset for edge in EDGES for offset in (-1, 0, 1)})
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 1e-3, 40.0, np.inf, -np.inf, np.nan]


def weights(graph, shapes, dtype="float32"):
    rng = np.random.default_rng(1)
    variables = [graph.variable(rng.standard_normal(shape).astype(dtype)) for shape in shapes]
    return variables, [graph.input(shape, dtype) for shape in shapes]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_sizes_around_every_boundary(schedule, dtype):
    graph = so.Graph()
    ws, gs = weights(graph, [(size,) for size in SIZES] + [(), (3, 0)], dtype)
    norm = so.norm(gs)
    updates = [graph.update(w, w - g / norm * so.max(abs(g))) for w, g in zip(ws, gs, strict=True)]
    assert_matches_evaluator(graph, updates, [norm, so.min(gs), so.mean(gs)], **schedule)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_operation_treats_special_values_as_numpy_does(schedule, dtype):
    graph = so.Graph()
    grid = np.array(np.meshgrid(SPECIAL, SPECIAL), dtype).reshape(2, -1)
    a, b = graph.variable(grid[0]), graph.variable(grid[1])
    outputs = []
    for op, operation in OPERATIONS.items():
        if operation.kind == "select":
            operands = (a < b, a, b)
        else:
            operands = (a < b, a > 0) if operation.kind == "logic" else (a, b)
            operands = operands[: operation.numpy.nin]
        outputs.append(elementwise(op, *operands))

    def close(actual, expected, what):
        tolerance = 1e-5 if dtype == "float32" else 1e-13
        np.testing.assert_allclose(actual, expected, tolerance, 1e-37, err_msg=what)

    assert_matches_evaluator(graph, [], outputs, steps=1, close=close, **schedule)


def test_a_run_time_exponent_takes_every_shortcut(schedule):
    graph = so.Graph()
    x, power = graph.variable(np.linspace(0.1, 9, 37, dtype="float32")), graph.input(())
    feeds = [{power: p} for p in (0.5, -0.5, 1.0, 2.0, 0.3)]
    assert_matches_evaluator(graph, [], [x**power], feeds=feeds, **schedule)


def test_row_reductions_stay_inside_their_pass(schedule):
    graph = so.Graph()
    shapes = [(5, 2), (300, 3), (70, 16), (9, 33), (3, 1030), (2, 20000), (4, 3, 5), (0, 4)]
    updates = []
    for w, g in zip(*weights(graph, shapes), strict=True):
        total = graph.zeros(so.row_sum(g).shape)
        centred = g - so.row_mean(g)
        new_total = total + so.row_max(centred * centred)
        updates.append(graph.update(w, w - centred / so.sqrt(new_total + 1), {total: new_total}))
    step = assert_matches_evaluator(graph, updates, **schedule)
    assert step.program.cost.launches == 1


def test_reductions_over_other_trailing_axes_and_of_reductions(schedule):
    graph = so.Graph()
    (w,), (g,) = weights(graph, [(6, 5, 19)])
    last, rows = so.sum(g, -1, keepdims=True), so.row_max(g)
    outputs = [so.sum(g, 2), so.norm(last), so.sum(last * rows, (1, 2)), so.max(g, keepdims=True)]
    update = graph.update(w, w + last * rows)
    assert_matches_evaluator(graph, [update], outputs, **schedule)


def test_broadcasting(schedule):
    graph = so.Graph()
    (w,), _ = weights(graph, [(4, 3, 21)])
    shapes = [(21,), (3, 1), (4, 1, 1), (4, 1, 21), (1, 1), (), (1, 3, 21)]
    value = w
    for shape in shapes:
        value = value * 0.5 + graph.input(shape)
    assert_matches_evaluator(graph, [graph.update(w, value)], **schedule)


def test_every_read_sees_the_value_from_before_the_step(schedule):
    graph = so.Graph()
    (a, b, c, scale), _ = weights(graph, [(50000,), (50000,), (250, 200), ()])
    updates = [
        graph.update(a, b * scale),
        graph.update(b, a + so.reshape(c, (-1,))),
        graph.update(c, c / so.norm(c) + so.reshape(a, (250, 200))),
        graph.update(scale, scale + so.mean(b)),
    ]
    assert_matches_evaluator(graph, updates, [a, scale], **schedule)


def test_masks_and_flags_gate_updates(schedule):
    graph = so.Graph()
    (w, v, u), (g, h, k) = weights(graph, [(40, 7), (300,), (9, 20)])
    rows, flag = graph.input((40,), "bool"), so.sum(h) > 0
    masked = graph.when(g, rows)
    updates = [
        graph.update(w, w - masked / so.norm(masked)),
        graph.update(v, v + h, where=h > 0.3),
        graph.update(graph.update(u, u + k, where=flag), u * 2, where=so.row_sum(k) > 0),
    ]
    assert_matches_evaluator(graph, updates, [flag, h > 0], steps=4, **schedule)


def test_absent_inputs_skip_their_updates_and_outputs(schedule):
    graph = so.Graph()
    ws, gs = weights(graph, [(33,), (4, 5), ()])
    norm = so.norm(gs)
    updates = [graph.update(w, w - g / norm) for w, g in zip(ws, gs, strict=True)]
    follower = graph.zeros(33)
    updates.append(graph.update(follower, follower * 0.5 + updates[0]))
    fed = random_feeds(graph, np.random.default_rng(0))
    feeds = [fed, *(fed | {g: None} for g in gs), dict.fromkeys(gs), fed]
    assert_matches_evaluator(graph, updates, [norm, gs[0] * 2, gs[2]], feeds=feeds, **schedule)


def test_one_norm_spans_two_dtypes_and_shares_a_term(schedule):
    graph = so.Graph()
    (w,), (g,) = weights(graph, [(100,)])
    (v,), (h,) = weights(graph, [(70,)], "float64")
    norm = so.norm([g, h])
    outputs = [so.norm(g), so.sum([g * g, g * g]), so.sum([g * g, w])]
    updates = [graph.update(w, w - g / norm), graph.update(v, v - h / norm)]
    assert_matches_evaluator(graph, updates, outputs, **schedule)


@pytest.mark.parametrize("options", [{}, {"unlisted": "zero"}, {"duplicates": "sequential"}])
def test_sparse_rows(schedule, options):
    graph = so.Graph()
    updates = []
    for shape in [(50,), (50, 1), (3000, 3), (40, 16), (10, 70), (7, 2, 3), (0, 3)]:
        w = graph.variable(np.ones(shape, "float32"))
        g = graph.sparse_input(shape, **options)
        total = graph.zeros(so.row_sum(g).shape)
        new_total = total + so.row_mean(g * g)
        updates.append(graph.update(w, w * 0.9 - g / so.sqrt(new_total + 1), {total: new_total}))
    assert_matches_evaluator(graph, updates, **schedule)


def test_a_norm_of_rows_applied_one_after_another_is_refused(backend):
    graph = so.Graph()
    w, g = graph.zeros((4, 3)), graph.sparse_input((4, 3), name="g", duplicates="sequential")
    with pytest.raises(so.GraphError, match=r"'g'.* one after another"):
        so.Runtime(graph, **backend).compile(graph.update(w, w - g / so.norm(g)))
