"""Every rule on listed rows."""

import numpy as np
import pytest

import symopt as so
from tests.closeness import assert_same_change
from tests.optimizers.driver import Many, Trainer, assert_near
from tests.optimizers.table import TABLE, on_devices

SHAPE = (11, 19)
INPUTS = {
    "sum": lambda graph: graph.sparse_input(SHAPE, name="g"),
    "sequential": lambda graph: graph.sparse_input(SHAPE, name="g", duplicates="sequential"),
    "zero": lambda graph: graph.sparse_input(SHAPE, name="g", unlisted="zero"),
    "mask": lambda graph: graph.when(
        graph.input(SHAPE, name="g"), graph.input(SHAPE[:1], "bool", "rows")
    ),
}
ON_DEVICES = {
    "sum": on_devices("rowwise_counter", "lamb"),
    "sequential": on_devices("rowwise_adagrad"),
    "zero": on_devices("momentum"),
    "mask": on_devices("adam"),
}
# One row after another has no meaning for a rule that reduces over the tensor.
BY_ROW = [name for name, case in TABLE.items() if case.elementwise or "rowwise" in name]


def rows(*indices, values):
    return so.SparseRows(np.array(indices, np.int64), np.array(values, np.float64))


def densified(indices, values):
    dense = np.zeros(SHAPE)
    np.add.at(dense, indices, values)
    return dense


def one_after_another(reference, indices, values):
    """Counts and other scalars advance once in a step, however often a row comes."""
    count = reference.count
    scalars = {name: value for name, value in reference.state.items() if not np.ndim(value)}
    for index, value in zip(indices, values, strict=True):
        reference.count = count
        reference.state = {k: v for k, v in reference.state.items() if np.ndim(v)} | scalars
        reference.step(value[None], [index])


@pytest.mark.parametrize("mode", INPUTS)
def test_rules_follow_their_references(backend, mode):
    names = list(TABLE) if backend["device"] == "numpy" else ON_DEVICES[mode]
    names = [name for name in names if mode != "sequential" or name in BY_ROW]
    rng = np.random.default_rng(5)
    initial = rng.standard_normal(SHAPE, np.float32)
    many = Many({name: TABLE[name].make() for name in names}, initial, backend, INPUTS[mode])
    references = {name: TABLE[name].reference(initial) for name in names}
    for step in range(7):
        # The last row is never listed. The first step has no repeats, because torch makes its
        # state there and would take a repeat for a second step.
        listed = rng.permutation(SHAPE[0] - 1)[:4]
        indices = rng.permutation([*listed, *listed[[0, 0, 1]]]) if step else listed[:1]
        values = rng.standard_normal((len(indices), SHAPE[1]), np.float32)
        dense, listed = densified(indices, values), np.unique(indices)
        if mode == "mask":
            mask = np.isin(np.arange(SHAPE[0]), listed)
            many.step(np.where(mask[:, None], dense, np.nan).astype(np.float32), rows=mask)
        else:
            many.step(so.SparseRows(indices, values))
        for name, reference in references.items():
            if mode == "sequential":
                one_after_another(reference, indices, values)
            else:
                reference.step(*((dense,) if mode == "zero" else (dense[listed], listed)))
            what = f"{name} at step {step}"
            assert_same_change(many[name], reference.weight, initial, what, steps=step + 1)
    if mode != "zero":
        assert all((many[name][-1] == initial[-1]).all() for name in names)


def test_no_indices_change_no_weight_or_moment():
    initial = np.ones(SHAPE, np.float32)
    optimizers = {name: case.make() for name, case in TABLE.items()}
    many = Many(optimizers, initial, {"device": "numpy"}, INPUTS["sum"])
    many.step(so.SparseRows(np.array([1]), initial[:1]))
    before = {name: many[name] for name in many.graph.variables}
    many.step(so.SparseRows(np.zeros(0, np.int32), initial[:0]))
    for name, old in before.items():
        assert np.isfinite(many[name]).all(), name
        assert not old.ndim or (many[name] == old).all(), name


def test_repeats_are_summed_before_the_rule():
    plain = Trainer(so.Adagrad(0.1), {"w": np.zeros((2, 1))}, sparse="w")
    plain.step(w=rows(1, 1, values=[[1], [2]]))
    assert_near([plain["w"], plain["w/adagrad/sum"]], [[[0], [-0.1]], [[0], [9]]], 1e-9)
    by_row = Trainer(so.RowWiseAdagrad(0.1), {"w": np.zeros((2, 2))}, sparse="w")
    by_row.step(w=rows(1, 1, values=[[1, 2], [2, 2]]))
    assert_near(by_row["w"], np.array([[0, 0], [-0.3, -0.4]]) / (12.5**0.5 + 1e-5))
    assert_near(by_row["w/rowwiseadagrad/sum"], [[0], [12.5]])


@pytest.mark.parametrize("source", ["variable", "input", "written"])
def test_a_supplied_counter_scales_the_decay(source):
    graph, counts = so.Graph(), np.array([0, 2, 8], np.float64)
    weight, grad = graph.variable(np.ones((3, 2)), "w"), graph.sparse_input((3, 2), "float64")
    feeds = {grad: rows(0, 1, 2, values=np.zeros((3, 2)))}
    options = {"update_counter": False}
    if source == "variable":
        options = {"counter": graph.variable(counts)}
    elif source == "input":
        options = {"counter": graph.input(3, "float64")}
        feeds[options["counter"]] = counts
    optimizer = so.RowWiseAdagrad(1, eps=1, weight_decay=1, counter_halflife=4, **options)
    update = optimizer.make(weight, grad, graph)
    runtime = so.Runtime(graph, "numpy")
    if source == "written":
        runtime.write("w/rowwiseadagrad/counter", counts[:, None])
    runtime.compile([update]).execute(feeds)
    decay = np.array([1, 2, 0.5])
    assert_near(runtime.read(weight)[:, 0], 1 - decay / (decay + 1))
    assert "counter_halflife/counter" in str(
        so.RowWiseAdagrad(counter_halflife=4, counter="counter").equations()
    )


def test_the_counter_forgets_by_exact_steps_late_in_training():
    optimizer = so.RowWiseAdagrad(counter_halflife=2)
    trainer = Trainer(optimizer, {"w": np.ones((2, 2), np.float32)}, sparse="w")
    for step in (2**33 - 1, 2**33 + 1):
        trainer.runtime.write(optimizer.global_step(trainer.graph), step)
        trainer.step(w=so.SparseRows(np.array([1]), np.ones((1, 2), np.float32)))
    assert_near(trainer["w/rowwiseadagrad/counter"], [[0], [1.5]], 1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"counter": "counts"}, "no use without counter_halflife"),
        ({"counter": "count", "counter_halflife": 1}, "Did you mean 'counts'"),
        ({"counter": "counts", "counter_halflife": 1}, "one value for each row"),
    ],
)
def test_a_wrong_counter_is_refused(options, message):
    graph = so.Graph()
    graph.zeros(2, name="counts")
    with pytest.raises(so.GraphError, match=message):
        so.RowWiseAdagrad(**options).make(graph.zeros((3, 2)), graph.input((3, 2)), graph)


def test_a_chain_spans_dense_and_sparse_and_averages_every_row(backend):
    optimizer = so.chain(
        so.SkipNonFinite(), so.L2(0.5), so.ClipByGlobalNorm(1, 0), so.SGD(0.5), so.EMA(0.75)
    )
    rng = np.random.default_rng(1)
    weights = {"table": rng.standard_normal(SHAPE), "bias": rng.standard_normal(5)}
    trainer = Trainer(optimizer, weights, backend, ["table"], ["grad_norm", "skipped"])
    table, bias, average = *weights.values(), None
    for indices in ([3, 1, 3], [7], [0, 7]):
        values, dense = rng.standard_normal((len(indices), SHAPE[1])), rng.standard_normal(5)
        before = trainer.snapshot()
        assert trainer.step(table=rows(*indices, values=values * np.inf), bias=dense)[1]
        assert trainer.snapshot() == before

        norm, skipped = trainer.step(table=rows(*indices, values=values), bias=dense)
        grad, dense = densified(indices, values), dense + 0.5 * bias
        grad[indices] += 0.5 * table[indices]
        expected = np.sqrt((grad**2).sum() + (dense**2).sum())
        table, bias = table - 0.5 * grad / expected, bias - 0.5 * dense / expected
        average = table if average is None else 0.75 * average + 0.25 * table
        assert not skipped
        assert_near(norm, expected)
        assert_near(trainer["bias"], bias)
        assert_near([trainer["table"], trainer["table/ema/average"]], [table, average])


def test_model_average_follows_rows_that_are_not_listed():
    optimizer = so.chain(so.SGD(1), so.ModelAverage(1))
    trainer = Trainer(optimizer, {"w": [[0], [0], [5]]}, sparse="w")
    for row in (0, 1, 1, 1):
        trainer.step(w=rows(row, values=[[-4]]))
    with optimizer.apply(trainer.runtime):
        assert_near(trainer["w"], [[4], [6], [5]])
