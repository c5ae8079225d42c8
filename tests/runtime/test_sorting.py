"""The host's sort of indices, and the work that a sparse step does beside its rows."""

import sys

import numpy as np
import pytest

import symopt as so
from tests.reference import state_of


def tables_step(rows, opt=None, width=2, device="host"):
    graph = so.Graph()
    tables = [graph.zeros((n, width), name=f"table {k}") for k, n in enumerate(rows)]
    grads = [graph.sparse_input((n, width), name=f"grad {k}") for k, n in enumerate(rows)]
    updates = (opt or so.SGD(1.0)).make_multiple(tables, grads, graph)
    return so.Runtime(graph, device).compile(updates), tables


def random_rows(rng, rows, count, dtype=np.int64, width=2):
    indices = np.where(rng.random(count) < 0.3, rows - 1, rng.integers(rows, size=count))
    return so.SparseRows(indices.astype(dtype), rng.standard_normal((count, width), np.float32))


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_repeats_are_summed_in_order_however_the_sort_is_shared(threads):
    rows, rng = [1, 2048, 2049, 300_000], np.random.default_rng(0)
    step, tables = tables_step(rows)
    step.runtime.threads = threads
    expected = [np.zeros(table.shape, np.float32) for table in tables]
    for counts in ([3, 0, 65, 50_000], [0, 45_000, 1, 40], [3, 20_000, 20_000, 0]):
        for dtype in (np.int64, np.int32):  # the first needs more room, and the second does not
            fed = [random_rows(rng, *each, dtype) for each in zip(rows, counts, strict=True)]
            step.run(fed)
            for table, each in zip(expected, fed, strict=True):
                listed, inverse = np.unique(each.indices, return_inverse=True)
                sums = np.zeros((len(listed), 2), np.float32)
                np.add.at(sums, inverse, each.values)
                table[listed] -= sums
    step.run([None] * len(rows))
    for table, right in zip(tables, expected, strict=True):
        assert np.array_equal(step.runtime.read(table), right)


@pytest.mark.parametrize("lr", [1.0, lambda step: 1.0], ids=["in C", "with Python"])
@pytest.mark.parametrize("threads", [1, 3])
def test_one_bad_index_in_one_table_changes_none(lr, threads):
    rng = np.random.default_rng(0)
    step, _ = tables_step([100, 5000], so.SGD(lr))
    step.runtime.threads = threads
    for dtype, position, bad in ((np.int64, 39_999, 5000), (np.int32, 0, -1), (np.int64, 7, 2**60)):
        fed = [random_rows(rng, 100, 9), random_rows(rng, 5000, 40_000, dtype)]
        step.run(fed)
        before = state_of(step.runtime)
        fed[1].indices[position] = bad
        message = f"Index {bad} at position {position} is outside the 5000 rows of 'grad 1'"
        with pytest.raises(so.InputError, match=message):
            step.run(fed)
        assert state_of(step.runtime) == before


def test_values_inside_the_table_are_refused():
    table = np.zeros((8, 2), np.float32)
    stepper = so.bind(so.SGD(1.0), [table], device="host")
    stepper.step([so.SparseRows(np.arange(2), np.ones((2, 2), np.float32))])
    with pytest.raises(so.InputError, match="shares memory"):
        stepper.step([so.SparseRows(np.arange(2), table[1:3])])


def test_more_tables_run_no_more_python():
    def calls(tables):
        rng, events = np.random.default_rng(0), []
        step, _ = tables_step([50] * tables)
        first, second = ([random_rows(rng, 50, n) for _ in range(tables)] for n in (20, 19))
        for _ in range(2):  # what a step sets up once
            step.run(first)
        sys.setprofile(lambda *event: events.append(event[1]))
        step.run(second)
        sys.setprofile(None)
        return len(events)

    assert calls(12) == calls(2)


def two_lookups(rows, opt):
    graph = so.Graph()
    table = graph.zeros((rows, 3), name="table")
    inputs = [graph.input((None,), "int64", "a"), graph.input((700,), "int64", "b")]
    a, b = (so.sum(so.lookup(table, each, sparse=True)) for each in inputs)
    return graph, opt.minimize(a + 2 * b)


def test_two_lookups_cost_the_same_in_a_larger_table():
    small, large = (so.lower(*two_lookups(n, so.Adagrad(1.0))) for n in (10**4, 10**7))
    assert large.cost_for(50, 50).bytes_moved == small.cost_for(50, 50).bytes_moved
    assert sum(k.chunks(k.bindings[0]) for k in large.kernels) < 1000


def test_a_row_that_two_lookups_name_is_updated_once(schedule):
    graph, updates = two_lookups(3000, so.chain(so.ClipByGlobalNorm(1.0), so.SGD(1.0)))
    runtime, rng = so.Runtime(graph, **schedule), np.random.default_rng(0)
    a, b = rng.integers(3000, size=2500), rng.integers(3000, size=700)
    runtime.compile(updates).execute({"a": a, "b": b})
    grad = np.bincount(a, minlength=3000) + 2 * np.bincount(b, minlength=3000)
    expected = np.outer(-grad / np.linalg.norm(grad) / 3**0.5, np.ones(3))
    np.testing.assert_allclose(runtime.read("table"), expected, 1e-5)


def test_a_norm_of_listed_rows_has_the_same_bits_for_any_number_of_cores(monkeypatch):
    def stepped(cores):
        monkeypatch.setattr("symopt.runtime.backends.host.device.available_cores", lambda: cores)
        opt = so.chain(so.ClipByGlobalNorm(1.0), so.SGD(1.0))
        step, (table,) = tables_step([30_000], opt, width=64)
        for count in (20_000, 300):  # the second leaves most partial results unused
            step.run([random_rows(np.random.default_rng(0), 30_000, count, width=64)])
        kernel = step.program.kernels[0]
        return kernel.chunks(kernel.bindings[0]), step.runtime.read(table)

    (few, one), (many, other) = stepped(1), stepped(128)
    assert few < 64 < 8 * 128 <= many
    assert np.array_equal(one, other)
    first, second = (
        random_rows(np.random.default_rng(0), 30_000, n, width=64) for n in (20_000, 300)
    )
    expected = np.zeros((30_000, 64))
    for rows in (first, second):
        np.add.at(grad := np.zeros_like(expected), rows.indices, rows.values)
        expected -= grad / np.linalg.norm(grad)
    np.testing.assert_allclose(one, expected, rtol=0, atol=1e-4 * np.abs(expected).max())
