"""Gradients given as two factors, against the same gradients written out in float64."""

import ml_dtypes
import numpy as np
import pytest

import symopt as so
from tests.closeness import assert_same_change

SHAPES = [(70, 300), (131, 64), (3, 1), (0, 5)]
RULES = {
    "clipped": lambda: so.chain(
        so.Unscale(8.0), so.SkipNonFinite(), so.ClipByGlobalNorm(0.5), so.SGD(0.1, momentum=0.9)
    ),
    "layer-wise": lambda: so.LARS(0.1),
    "row-wise": lambda: so.RowWiseAdagrad(0.1),
}


def factors(rng, shape, tokens, dtype=np.float32):
    """Small whole numbers, so that every order of summing gives the same product."""
    return so.Outer(*(rng.integers(-4, 5, (tokens, n)).astype(dtype) for n in shape))


def dense(outer):
    product = outer.left.astype(np.float64).T @ outer.right.astype(np.float64)
    if outer.rows is not None:
        np.add.at(product, outer.rows.indices, outer.rows.values)
    return product.astype(np.float32)


def twins(make_rule, shapes, **backend):
    rng = np.random.default_rng(0)
    start = [rng.standard_normal(shape).astype(np.float32) for shape in shapes]
    ours = so.bind(make_rule(), [w.copy() for w in start], **backend)
    theirs = so.bind(make_rule(), [w.copy() for w in start], device="numpy")

    def check():
        for before, actual, expected in zip(start, ours.params, theirs.params, strict=True):
            assert_same_change(actual, expected, before)
            before[...] = actual[...] = expected

    return ours, theirs, check


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.slow_on("gpu")
def test_any_rule_steps_as_on_the_product(schedule, rule):
    ours, theirs, check = twins(RULES[rule], SHAPES, **schedule)
    rng = np.random.default_rng(1)
    for counts in ([5, 9, 2, 3], [270, 0, 260, 1], [1, None, 4, None]):
        grads = [
            None if n is None else factors(rng, s, n) for s, n in zip(SHAPES, counts, strict=True)
        ]
        report, expected = ours.step(grads), theirs.step([g and dense(g) for g in grads])
        assert report == pytest.approx(expected, 1e-5)
        check()


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_narrow_state_gets_the_bits_of_the_dense_step(dtype):
    rng, shapes = np.random.default_rng(1), [(40, 528), (130, 37)]
    ours, theirs = (
        so.bind(so.AdamW(state_dtype="8bit", seed=1), [np.ones(s, dtype) for s in shapes])
        for _ in range(2)
    )
    for _ in range(3):
        grads = [factors(rng, shape, 7, dtype) for shape in shapes]
        ours.step(grads)
        theirs.step(list(map(dense, grads)))
    assert [w.tobytes() for w in ours.params] == [w.tobytes() for w in theirs.params]


@pytest.mark.parametrize("case", ["plain", "cancelling", "huge", "tiny", "infinite"])
def test_the_norm_is_that_of_the_product(backend, case):
    rng = np.random.default_rng(2)
    left, right = (rng.integers(-4, 5, (6, n)).astype(np.float32) for n in (100, 90))
    if case == "cancelling":  # the product is exact, but the Gram matrices are not
        left[3:], right[3:] = left[:3] * 1001, -right[:3]
        left[:3] *= 1001
        left[0, 0] += 1
    left *= {"huge": 2.0**70, "tiny": 2.0**-70}.get(case, 1)
    right *= {"tiny": 2.0**40}.get(case, 1)
    left[2, 5] *= np.inf if case == "infinite" else 1
    graph = so.Graph()
    g = graph.outer_input((100, 90))
    step = so.Runtime(graph, **backend).compile([], [so.norm(g), so.sum(g * 0)])
    norm, probe = step.execute({g: so.Outer(left, right)})
    assert np.isnan(probe) == (case == "infinite")
    if case != "infinite":
        assert norm == pytest.approx(np.linalg.norm(left.T.astype(float) @ right), 1e-5, 0)


@pytest.mark.parametrize("batch", [None, 8])
def test_nothing_the_size_of_the_gradient_is_stored(batch):
    graph, rule = so.Graph(), so.chain(so.ClipByGlobalNorm(1.0), so.AdamW())
    weight = graph.zeros((512, 1024))
    if batch is None:
        updates = rule.make(weight, graph.outer_input(weight.shape), graph)
    else:
        updates = rule.minimize(so.sum(so.tanh(graph.input((batch, 512)) @ weight)))
    cost = so.lower(graph, updates, target="host").cost_for(batch=8)
    assert cost.scratch_bytes < 4 * weight.size / 20


@pytest.mark.slow_on("gpu")
def test_minimize_gives_the_same_step_on_a_fixed_batch(backend):
    rng = np.random.default_rng(3)
    start, x = (rng.standard_normal(s).astype(np.float32) / 8 for s in ((64, 80), (4, 64)))
    graph = so.Graph()
    weight, given = graph.variable(start), graph.input(x.shape)
    updates = so.chain(so.ClipByGlobalNorm(0.5), so.SGD(1.0)).minimize(
        so.sum((given @ weight) ** 2)
    )
    runtime = so.Runtime(graph, **backend)
    runtime.compile(updates).execute({given: x})
    grad = 2 * x.T.astype(float) @ (x.astype(float) @ start)
    change = 0.5 * grad / (np.linalg.norm(grad) + 1e-6)
    np.testing.assert_allclose(start - runtime.read(weight), change, 0, 1e-5 * abs(change).max())


def test_rows_micro_batches_and_workers(backend):
    shape, rng = (70, 300), np.random.default_rng(4)
    ours, theirs, check = twins(lambda: so.SGD(0.1, momentum=0.9), [shape], **backend)
    outer, rows = factors(rng, shape, 3), so.SparseRows([69, 2, 2], np.ones((3, 300), np.float32))
    tied, long = so.Outer(outer.left, outer.right, rows), factors(rng, shape, 60)
    for parts in ([tied], [outer, tied], [outer, long, outer, outer], [outer, dense(long)]):
        written = [[x if isinstance(x, np.ndarray) else dense(x)] for x in parts]
        ours.step_on_mean([[part] for part in parts])
        theirs.step_on_mean(written)
        check()
        for part in parts:
            ours.accumulate([part])
        ours.step()
        theirs.step_on_mean(written)
        check()


def test_factors_that_do_not_fit_are_refused():
    weights = {"w": np.zeros((4, 3), np.float32), "b": np.zeros(3, np.float32)}
    stepper, ones = so.bind(so.SGD(1.0), weights), lambda *shape: np.ones(shape, np.float32)
    for name, outer, message in [
        ("w", so.Outer(ones(2, 3), ones(2, 4)), r"w' needs factors of shapes \(tokens, 4\)"),
        ("w", so.Outer(ones(2, 4), ones(5, 3)), r"given \(2, 4\) and \(5, 3\)"),
        ("w", so.Outer(ones(4, 4), weights["w"]), "shares memory"),
        ("b", so.Outer(ones(2, 3), ones(2, 1)), "'b' has shape .* an Outer is a matrix"),
    ]:
        with pytest.raises(so.InputError, match=message):
            stepper.step({name: outer})
    stepper.step({"w": so.Outer(ones(2, 5, 4), ones(3, 5, 2).T)})
    assert (weights["w"] == -10).all()


@pytest.mark.parametrize("form", [lambda grad: grad, dense], ids=["factors", "dense"])
def test_a_long_sum_keeps_its_digits(form):
    """Whole numbers round the same way again and again, once their sum outgrows float32."""
    grad = factors(np.random.default_rng(0), (96, 300), 270)
    stepper = so.bind(RULES["clipped"](), [np.zeros((96, 300), np.float32)])
    norm = stepper.step([form(grad)])["grad_norm"]
    assert 8 * norm == pytest.approx(np.linalg.norm(dense(grad).astype(float)), 3e-7)
