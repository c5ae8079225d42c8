"""Whole training steps, with a batch size that varies."""

from itertools import pairwise
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.nn import functional

import symopt as so
from tests.closeness import assert_same_change
from tests.reference import assert_matches_evaluator
from tests.steps import count_builds


def classifier(widths, dtype="float32"):
    graph, rng = so.Graph(), np.random.default_rng(0)
    x = graph.input((None, widths[0]), dtype, name="x")
    labels = graph.input((None,), "int64", name="labels")
    logits = x
    for layer, shape in enumerate(pairwise(widths)):
        w = graph.variable(
            (rng.standard_normal(shape) / shape[0] ** 0.5).astype(dtype), f"w{layer}"
        )
        b = graph.variable(rng.standard_normal(shape[1]).astype(dtype), f"b{layer}")
        logits = (so.relu(logits) if layer else logits) @ w + b
    return graph, logits, so.cross_entropy(logits, labels)


def batch(size, widths, dtype="float32"):
    rng = np.random.default_rng(size)
    x = rng.standard_normal((size, widths[0])).astype(dtype)
    return {"x": x, "labels": rng.integers(0, widths[-1], size).astype(np.int32)}


@pytest.mark.slow_on("gpu")
def test_an_mlp_trains_as_in_torch_at_every_batch_size(backend):
    widths = (131, 70, 10)
    graph, logits, loss = classifier(widths)
    runtime = so.Runtime(graph, **backend)
    params = {n: torch.tensor(runtime.read(n), requires_grad=True) for n in list(graph.variables)}
    theirs = torch.optim.SGD(params.values(), 0.05, momentum=0.9, weight_decay=0.01)
    updates = so.SGD(0.05, momentum=0.9, weight_decay=0.01).minimize(loss)
    train, predict = runtime.compile(updates, [loss]), runtime.compile([], [logits])

    def forward(x):
        hidden = torch.relu(torch.tensor(x) @ params["w0"] + params["b0"])
        return hidden @ params["w1"] + params["b1"]

    initial = {name: runtime.read(name) for name in params}
    builds = count_builds()
    for size in (32, 1, 129, 7, 300, 32):
        fed = batch(size, widths)
        expected = functional.cross_entropy(forward(fed["x"]), torch.tensor(fed["labels"]).long())
        theirs.zero_grad()
        expected.backward()
        theirs.step()
        assert train.execute(fed)[0] == pytest.approx(expected.item(), rel=1e-5)
        (scores,) = predict.execute({"x": fed["x"][:5]})
        assert_same_change(scores, forward(fed["x"][:5]))
    assert_same_change({name: runtime.read(name) for name in params}, params, initial, steps=6)
    assert count_builds() == builds


@pytest.mark.slow_on("gpu")
def test_a_recipe_with_a_norm_an_average_and_absent_inputs(schedule):
    widths = (5, 20, 3)
    graph, _, loss = classifier(widths, "float64")
    opt = so.chain(so.ClipByGlobalNorm(0.1), so.AdamW(0.01), so.EMA(0.9))
    feeds = [batch(9000, widths, "float64"), {"x": None, "labels": None}]
    feeds += [batch(3, widths, "float64") | {"labels": None}, batch(4, widths, "float64")]
    outputs = [loss]
    updates = opt.minimize(loss)

    assert_matches_evaluator(graph, updates, outputs, feeds=feeds, **schedule)


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (130, 257, 65), (67, 16, 33), (3, 0, 5), (9, 300, 17)]
)
def test_products_across_tile_edges(schedule, shape):
    rows, depth, columns = shape
    graph = so.Graph()
    a, b = graph.input((rows, depth)), graph.input((depth, columns))
    at, bt = graph.input((depth, rows)), graph.input((columns, depth), "bfloat16")
    outputs = [a @ b, so.sum(b, 0)] if depth != 257 else [a @ b, at.T @ bt.T]
    assert_matches_evaluator(graph, [], outputs, steps=1, **schedule)


def test_a_weight_is_read_by_a_product_before_it_is_stored(schedule):
    graph = so.Graph()
    w = graph.variable(np.random.default_rng(0).standard_normal((140, 140)).astype("float32"))
    assert_matches_evaluator(graph, [graph.update(w, w - 0.01 * (w @ w))], **schedule)


def test_eight_bit_state_follows_a_product(schedule):
    graph = so.Graph()
    w, x = graph.zeros((70, 75)), graph.input((None, 70), name="x")
    updates = so.Lion(0.5, state_dtype="8bit").minimize(so.sum(x @ w))
    feeds = [{"x": np.random.default_rng(n).integers(-9, 9, (n, 70)).astype("f")} for n in (3, 5)]
    assert_matches_evaluator(graph, updates, feeds=feeds, **schedule)


def test_eight_bit_state_keeps_its_blocks_where_a_gradient_has_other_rows(schedule):
    graph, rng = so.Graph(), np.random.default_rng(0)
    shapes = [(128, 40), (130, 36)]  # as of position embeddings, whose gradient is one long row
    pairs = [(graph.zeros(shape), graph.input((None, *shape))) for shape in shapes]
    loss = so.sum([w * x for w, x in pairs])
    updates = so.SGD(0.5, momentum=0.5, state_dtype="8bit").minimize(loss)
    feeds = [
        {x: rng.integers(-9, 9, (size, *w.shape)).astype("f") for w, x in pairs} for size in (3, 2)
    ]
    assert_matches_evaluator(graph, updates, feeds=feeds, **schedule)


def test_two_lookups_of_a_table_share_their_gradient(schedule):
    graph = so.Graph()
    table = graph.variable(np.random.default_rng(0).standard_normal((4, 5)).astype("float32"))
    first, second = graph.input((None,), "int64"), graph.input((None,), "int64")
    updates = so.SGD(0.1).minimize(so.sum((table[first] + table[second]) ** 2))
    assert_matches_evaluator(graph, updates, **schedule)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_lookup_is_dense_unless_asked(backend, sparse):
    graph = so.Graph()
    once, twice = (graph.variable(np.ones((6, 3), "float32")) for _ in range(2))
    first, second = graph.input((None, 2), "int64"), graph.input((None,), "int64")
    pairs = [(once, first), (twice, first), (twice, second)]
    loss = so.sum([so.lookup(table, indices, sparse=sparse) for table, indices in pairs])
    runtime = so.Runtime(graph, **backend)
    step = runtime.compile(so.SGD(1, weight_decay=0.5).minimize(loss))
    step.execute({first: [[0, 1], [1, 1]], second: [4, 0]})
    idle = 1 if sparse else 0.5
    assert runtime.read(once)[:, 2].tolist() == [-0.5, -2.5, idle, idle, idle, idle]
    assert runtime.read(twice)[:, 0].tolist() == [-1.5, -2.5, idle, idle, -0.5, idle]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": [0, 3, 1]}, "Index 3 at position 1 is outside the 3 classes, in 'labels'"),
        ({"labels": np.int32([0, 1, -1])}, "Index -1 at position 2"),
        ({"labels": np.int64([0, 1, 2**32])}, "Index 4294967296 at position 2"),
        ({"labels": [0.0, 1.0, 2.0]}, "must be integers"),
        ({"labels": [0, 1]}, r"'labels' needs shape \(3,\)"),
        ({"x": np.zeros(3, "float32")}, r"'x' needs shape \(3, 5\)"),
    ],
)
@pytest.mark.slow_on("gpu")
def test_bad_batches_change_nothing(backend, change, message):
    graph, _, loss = classifier((5, 3))
    runtime = so.Runtime(graph, **backend)
    step = runtime.compile(so.SGD(0.1).minimize(loss))
    step.execute(batch(3, (5, 3)))
    before = {name: runtime.read(name) for name in graph.variables}
    with pytest.raises(so.InputError, match=message):
        step.execute(batch(3, (5, 3)) | change)
    np.testing.assert_equal({name: runtime.read(name) for name in graph.variables}, before)


def test_an_absent_term_of_a_loss_moves_nothing(backend):
    graph = so.Graph()
    a, b, x, y = graph.zeros(2), graph.zeros(2), graph.input((2,)), graph.input((2,))
    runtime = so.Runtime(graph, **backend)
    step = runtime.compile(so.SGD(1).minimize(so.sum([a + x, b + y])))
    step.execute({x: None, y: [1, 1]})
    assert (runtime.read(a).tolist(), runtime.read(b).tolist()) == ([0, 0], [-1, -1])
    with pytest.raises(so.InputError, match="has 2 inputs, but was given 1"):
        step.run([np.ones(2, "float32")])


def test_a_new_rate_reaches_the_device_after_an_interrupt(backends, monkeypatch):
    graph, opt = so.Graph(), so.SGD(1)
    w, runtime = graph.zeros(2), so.Runtime(graph, **backends["gpu"])
    step = runtime.compile(opt.minimize(so.sum(w)))
    step.execute()
    opt.lr = 10
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runtime.device.memory, "start_upload", Mock(side_effect=KeyboardInterrupt))
        step.execute()
    step.execute()
    assert runtime.read(w).tolist() == [-11, -11]


def test_temporaries_share_memory():
    graph, rng = so.Graph(), np.random.default_rng(0)
    x = graph.input((100, 50))
    for _ in range(12):
        x = so.tanh(x @ graph.variable(rng.standard_normal((50, 50)).astype("float32")))
    sizes = so.lower(graph, [], [x]).scratch.sizes
    assert sum(size for region, size in sizes.items() if region.kind == "temporary") == 2 * 20000


def test_elementwise_work_is_fused_into_products():
    graph, _, loss = classifier((64, 128, 10))
    program = so.lower(graph, so.Adam().minimize(loss))
    with_products = [kernel for kernel in program.kernels if kernel.body.product is not None]
    assert sum(len(kernel.bindings) for kernel in with_products) == 2 + 1 + 4
    assert len(program.kernels) == len(with_products) + 1  # the softmax
