"""Each kind of kernel, through the Triton back end, against the evaluator."""

import numpy as np
import pytest
import sympy

import symopt as so
from symopt.runtime.devices import open_device
from symopt.runtime.selfcheck import self_check
from tests.codegen import test_kernels as shared
from tests.codegen.examples import EXAMPLES, optimized
from tests.random_graphs import SMALL_SHAPES, RandomGraph
from tests.reference import assert_matches_evaluator, random_feeds, state_of
from tests.runtime import test_outer as outer

FULL_SIZE = {"target": "triton"}
# What the other back ends must pass. The interpreter takes seconds for the later ones.
SHARED = {
    "test_every_operation_treats_special_values_as_numpy_does": [["float32"], ["float64"]],
    "test_a_run_time_exponent_takes_every_shortcut": [[]],
    "test_absent_inputs_skip_their_updates_and_outputs": [[]],
    "test_one_norm_spans_two_dtypes_and_shares_a_term": [[]],
}
SHARED_WITH_EFFORT = {
    "test_broadcasting": [[]],
    "test_masks_and_flags_gate_updates": [[]],
    "test_reductions_over_other_trailing_axes_and_of_reductions": [[]],
    "test_row_reductions_stay_inside_their_pass": [[]],
    "test_every_read_sees_the_value_from_before_the_step": [[]],
    "test_sizes_around_every_boundary": [["float32"], ["float64"]],
}
QUICK_EXAMPLES = {"adamw", "clipped_momentum", "products"}


@pytest.mark.parametrize("name", EXAMPLES)
def test_each_kind_of_kernel(triton, thorough, name):
    if name not in QUICK_EXAMPLES:
        thorough()
    graph, updates, outputs = EXAMPLES[name]()
    is_dynamic = any(n.tensor.duplicates or n.tensor.is_outer for n in graph.inputs.values())
    size = {} if is_dynamic or name == "trained" else FULL_SIZE
    assert_matches_evaluator(graph, updates, outputs, steps=1, **triton, **size)


@pytest.mark.parametrize("name", SHARED | SHARED_WITH_EFFORT)
def test_what_every_back_end_must_pass(triton, thorough, name):
    if name not in SHARED:
        thorough()
    for arguments in (SHARED | SHARED_WITH_EFFORT)[name]:
        getattr(shared, name)(triton | FULL_SIZE, *arguments)


def test_the_self_check_passes(triton, thorough):
    thorough()
    assert self_check(open_device("triton", None, None)) is None


def test_random_graphs(triton, thorough, effort):
    thorough()
    for seed in range(4 * effort):
        case = RandomGraph(seed, 5, SMALL_SHAPES)
        assert_matches_evaluator(*case.step, feeds=case.feeds(2), **triton)


@pytest.mark.parametrize("lr", [so.CosineDecay(0.1, 5), lambda step: 0.1 / (1 + step)])
def test_counts_schedules_and_skips_follow_the_evaluator(triton, lr):
    optimizer = so.chain(so.SkipNonFinite(), so.NAdam(lr))
    graph, updates, _ = optimized(optimizer, [(3,), (2,)])
    feeds = [random_feeds(graph, np.random.default_rng(seed)) for seed in range(3)]
    first, second = graph.inputs.values()
    feeds[0][first], feeds[1][second][0] = None, np.inf
    assert_matches_evaluator(graph, updates, [graph.exposed("skipped")], feeds=feeds, **triton)


def test_a_schedule_that_leaves_its_range_is_refused_by_the_device(triton):
    optimizer = so.SGD(0.75 - sympy.Symbol("step"))
    graph, updates, _ = optimized(optimizer, [(3,)])
    runtime, feeds = so.Runtime(graph, **triton), random_feeds(graph, np.random.default_rng(0))
    step = runtime.compile(updates)
    step.execute(feeds)
    before = state_of(runtime)
    with pytest.raises(so.SettingError, match=r"scheduled .*lr.* -0\.25"):
        step.execute(feeds)
    assert state_of(runtime) == before


@pytest.mark.parametrize("index", [-1, 5])
def test_an_index_out_of_range_is_refused_by_the_device(triton, index):
    graph, updates, _ = optimized(so.Adam(0.1), [(5, 2)], sparse={})
    runtime, (grad,) = so.Runtime(graph, **triton), graph.inputs.values()
    step, before, resident = runtime.compile(updates), state_of(runtime), runtime.device.resident
    values = resident(np.ones((2, 2), np.float32))
    with pytest.raises(so.InputError, match=f"Index {index} is outside the 5 rows"):
        step.execute({grad: so.SparseRows(resident(np.array([1, index])), values)})
    assert state_of(runtime) == before
    step.execute({grad: so.SparseRows(resident(np.array([1, 4])), values)})
    assert state_of(runtime) != before


def test_library_calls_run_when_they_are_due(triton):
    graph, rng = so.Graph(), np.random.default_rng(0)
    count, x = graph.variable(np.int64(0)), graph.input((4, 4))
    values, vectors = so.eigh(x)
    results = {"values": values, "vectors": abs(so.sort_by(vectors, -values)), "q": so.qr(x)[0]}
    updates = [graph.update(count, count + 1)]
    for name, result in results.items():
        kept = graph.zeros(result.shape, name=name)
        updates.append(graph.update(kept, so.where(so.equal(count, 1), kept, result)))
    feeds = [{x: rng.standard_normal((4, 4), np.float32)} for _ in range(3)]
    feeds[2][x][3, 0] = np.nan

    def close(actual, expected, what):
        np.testing.assert_allclose(actual, expected, 0, 1e-5, err_msg=what)

    assert_matches_evaluator(graph, updates, feeds=feeds, close=close, **triton, **FULL_SIZE)


def test_a_gradient_as_two_factors(triton, thorough):
    thorough()
    ours, theirs, check = outer.twins(outer.RULES["clipped"], [(70, 9)], **triton)
    for tokens in (5, 70):
        grad = outer.factors(np.random.default_rng(tokens), (70, 9), tokens)
        assert ours.step([grad]) == pytest.approx(theirs.step([outer.dense(grad)]), 1e-5)
        check()


@pytest.mark.parametrize("shape", [(68, 36), (67, 35)], ids=["aligned", "unaligned"])
def test_a_symmetric_product_of_several_tiles_is_exactly_symmetric(triton, shape):
    graph = so.Graph()
    x, other = graph.input(shape), graph.input(shape[:1] * 2)
    kept = graph.zeros(other.shape)
    outputs = [x @ x.T, so.sum((x.T @ x) ** 2)]
    assert_matches_evaluator(
        graph, [graph.update(kept, x @ x.T + other)], outputs, steps=1, **triton
    )
    step = so.Runtime(graph, **triton).compile([], outputs[:1])
    (gram,) = step.execute({x: np.random.default_rng(0).standard_normal(shape, np.float32)})
    assert np.array_equal(gram, gram.T)


@pytest.mark.parametrize("shape", [(600, 20), (513, 3)])
def test_sums_of_long_columns(triton, shape):
    graph = so.Graph()
    x = graph.input(shape)
    assert_matches_evaluator(graph, [], [so.sum(x * x, 0)], steps=1, **triton)


def test_a_row_that_is_listed_many_times(triton):
    graph, updates, _ = optimized(so.SGD(0.1), [(5, 3)], sparse={})
    indices = np.repeat([3, 0, 4], [35, 16, 15])
    values = np.random.default_rng(0).standard_normal((len(indices), 3), np.float32)
    feeds = [dict.fromkeys(graph.inputs.values(), so.SparseRows(indices, values))]
    assert_matches_evaluator(graph, updates, feeds=feeds, **triton)


def test_only_a_store_that_does_not_wait_for_its_load_has_a_barrier():
    def barriers(keeps):
        graph = so.Graph()
        weight, pending = graph.zeros(9), graph.zeros(9)
        update = graph.update(weight, weight - pending, {pending: graph.input(9) + keeps(pending)})
        return so.lower(graph, update, target="triton").source.count("debug_barrier")

    assert barriers(lambda _: 0)
    assert not barriers(lambda old: old)
