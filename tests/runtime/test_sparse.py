"""`SparseRows` through `execute`, against values worked out by hand or with plain NumPy."""

import numpy as np
import pytest

import symopt as so
from tests.reference import state_of


def table_step(shape, opt=None, sparse=None, **runtime):
    graph = so.Graph()
    table = graph.zeros(shape, name="table")
    grad = graph.sparse_input(shape, name="grad", **sparse or {})
    update = (opt or so.SGD(1.0)).make(table, grad, graph)
    return so.Runtime(graph, **runtime).compile(update)


def feed(step, indices, values):
    step.execute({"grad": so.SparseRows(indices, values)})
    return step.runtime.read("table")


@pytest.mark.parametrize(
    ("opt", "sparse", "values", "row"),
    [
        (so.Adagrad, {}, [[1], [2]], [-0.1]),
        (so.Adagrad, {"duplicates": "sequential"}, [[1], [2]], [-0.1 - 0.2 / 5**0.5]),
        (so.RowWiseAdagrad, {}, [[1, 2], [2, 2]], [-0.084853, -0.113137]),
    ],
)
def test_a_repeated_row(backend, opt, sparse, values, row):
    step = table_step((3, len(row)), opt(0.1), sparse, **backend)
    expected = np.outer([0, 1, 0], row)
    np.testing.assert_allclose(feed(step, [1, 1], values), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize(("unlisted", "first"), [("skip", -1), ("zero", -1.5)])
def test_an_unlisted_row(backend, unlisted, first):
    step = table_step((3, 1), so.SGD(1.0, momentum=0.5), {"unlisted": unlisted}, **backend)
    feed(step, [0], [[1]])
    assert feed(step, [2], [[1]]).ravel().tolist() == [first, 0, -1]


@pytest.mark.parametrize("row", [(), (1,), (19,), (2, 3)])
def test_indices_of_any_shape_dtype_and_number(backend, row):
    step, rng = table_step((100, *row), **backend), np.random.default_rng(0)
    expected = np.zeros((100, *row), np.float32)
    shapes = [(5,), (), (3, 4), (0,), (70000,), (1,), (2, 0, 3), (64,), (65,)]
    dtypes = ["int32", "int64", "uint8", "uint64", ">i4", "int8"]
    for number, shape in enumerate(shapes * 2):
        indices = np.asarray(rng.integers(0, 100, shape)).astype(dtypes[number % 6]).T
        values = np.asarray(rng.integers(-9, 9, shape[::-1] + row), np.float32, order="F")
        np.subtract.at(expected, indices, values)
        np.testing.assert_array_equal(feed(step, indices, values), expected)


def test_duplicates_are_summed_in_the_order_given(backend):
    rng = np.random.default_rng(0)
    indices = np.where(rng.random(40000) < 0.5, 7, rng.zipf(1.2, 40000) % 500)
    values = rng.standard_normal((40000, 19), np.float32)
    expected = np.zeros((500, 19), np.float32)
    np.subtract.at(expected, indices, values)
    np.testing.assert_array_equal(feed(table_step((500, 19), **backend), indices, values), expected)


def test_no_indices_is_no_error(backend):
    step = table_step((5, 1), so.Adagrad(0.1), **backend)
    feed(step, [1], [[1]])
    before = state_of(step.runtime)
    for rows in ([[], []], [np.zeros(0, np.int32), np.zeros((0, 1), np.float32)]):
        feed(step, *rows)
    after = state_of(step.runtime)
    assert all(after[name] == before[name] for name in after if not name.endswith("step"))


ROWS = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("indices", "values", "message"),
    [
        ([0, 3], ROWS, "Index 3 at position 1 is outside the 3 rows of 'grad'"),
        ([0, -1], ROWS, "Index -1 at position 1"),
        ([0, 2**32], ROWS, "Index 4294967296 at position 1"),
        (np.array([0, 2**63], np.uint64), ROWS, "Index 9223372036854775808 at position 1"),
        ([[0, 5]], ROWS[None], r"Index 5 at position \(0, 1\)"),
        ([0.0, 1.0], ROWS, "must be integers, but are float64"),
        ([True, False], ROWS, "must be integers, but are bool"),
        ([0, 2], ROWS[:, 0], r"needs shape \(2, 3\), but was given \(2,\)"),
        ([0], ROWS, r"needs shape \(1, 3\), but was given \(2, 3\)"),
        ([], ROWS, r"needs shape \(0, 3\), but was given \(2, 3\)"),
        ([0, 2], ROWS.astype(np.float64), "needs dtype float32"),
    ],
)
def test_bad_rows_change_nothing(backend, indices, values, message):
    step = table_step((3, 3), so.Adagrad(0.1), **backend)
    feed(step, [0, 1], ROWS)
    before = state_of(step.runtime)
    with pytest.raises(so.InputError, match=message):
        feed(step, indices, values)
    assert state_of(step.runtime) == before


def test_a_dense_gradient_for_a_sparse_input_is_refused(backend):
    with pytest.raises(so.InputError, match=r"'grad'.* is a sparse input: feed SparseRows"):
        table_step((2, 3), **backend).execute({"grad": ROWS})


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_rows_that_are_already_on_the_device(opencl, dtype):
    step = table_step((3, 3), **opencl)
    from pyopencl.array import to_device

    indices = to_device(step.runtime.queue, np.array([2, 2], dtype))
    rows = so.SparseRows(indices, to_device(step.runtime.queue, ROWS))
    step.execute({"grad": rows})
    indices.set(np.array([1, 2], dtype))
    step.execute({"grad": rows})
    for bad in (3, -1):
        indices.set(np.array([0, bad], dtype))
        with pytest.raises(so.InputError, match=f"Index {bad} at position 1"):
            step.execute({"grad": rows})
    assert step.runtime.read("table")[:, 0].tolist() == [0, -1, -3]


def test_one_norm_spans_dense_tensors_and_many_tables(backend):
    graph = so.Graph()
    weights = [graph.zeros((4, 1)) for _ in range(4)]
    grads = [graph.input((4, 1)), *(graph.sparse_input((4, 1)) for _ in range(3))]
    updates = so.chain(so.ClipByGlobalNorm(1.0), so.SGD(13.0)).make_multiple(weights, grads, graph)
    runtime = so.Runtime(graph, **backend)
    fed = [
        [[3], [0], [0], [0]],
        so.SparseRows([1, 1], [[1], [3]]),
        so.SparseRows([2], [[12]]),
        None,
    ]
    step = runtime.compile(updates, graph.exposed("grad_norm"))
    assert step.execute(dict(zip(grads, fed, strict=True))) == [13]
    moved = np.hstack([runtime.read(weight) for weight in weights])
    np.testing.assert_allclose(moved, np.diag([-3, -4, -12, 0]), 1e-6)


def test_a_memmap_past_four_gigabytes_and_two_billion_elements(tmp_path):
    """The file has holes, so this also shows that a step touches only the listed rows."""
    shape, path = (2**27 + 3, 19), tmp_path / "table"
    graph = so.Graph()
    table, grad = graph.zeros(shape), graph.sparse_input(shape)
    runtime = so.Runtime(graph, "cpu")
    runtime.attach(table, mapped := np.memmap(path, np.float32, "w+", shape=shape))
    indices = np.array([shape[0] - 1, 0, 2**30 // 19, 2**31 // 19], np.int32)
    values = np.arange(4 * 19, dtype=np.float32).reshape(4, 19)
    step = runtime.compile(so.SGD(1.0).make(table, grad, graph))
    step.execute({grad: so.SparseRows(indices, values)})
    mapped.flush()
    np.testing.assert_array_equal(np.memmap(path, np.float32, "r", shape=shape)[indices], -values)
    assert path.stat().st_blocks * 512 < 1 << 28
