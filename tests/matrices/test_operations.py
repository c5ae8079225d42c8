"""Slices, random numbers, factorisations and work under a flag, against NumPy on every back end."""

from unittest import mock

import numpy as np
import pytest
import scipy.linalg
import scipy.stats

import symopt as so
import symopt.runtime.launcher as launcher
from tests.matrices.references import newton_schulz, normal

slow_on_opencl = pytest.mark.usefixtures("opencl_needs_effort")

KEYS = [
    np.s_[1:4],
    np.s_[:, 2:],
    np.s_[-1],
    np.s_[..., 1::3],
    np.s_[::2, None, 3, :-1],
    np.s_[2, 1, 5],
    np.s_[3:3],
]


@slow_on_opencl
def test_slices_and_concatenation_are_exact(make_runtime):
    graph, array, other = so.Graph(), normal(5, 4, 19), normal(5, 2, 19, seed=1)
    array[0, 0, :3] = -0.0, np.inf, np.nan
    x, y = graph.input(array.shape), graph.variable(other)
    outputs = [x[key] for key in KEYS] + [so.concatenate([x, y, x[:, :0]], -2), y * x[:, 1:2, 4:5]]
    expected = [array[key] for key in KEYS] + [np.concatenate([array, other], 1)]
    results = make_runtime(graph).compile([], outputs).execute({x: array})
    for result, wanted in zip(results, [*expected, other * array[:, 1:2, 4:5]], strict=True):
        assert (result.shape, result.tobytes()) == (wanted.shape, wanted.tobytes())


def test_slices_of_a_batch_have_gradients(make_runtime):
    graph, weights = so.Graph(), normal(7, 6)
    x, w = graph.input((None, 7)), graph.variable(weights)
    hidden = x @ w
    loss = so.sum(so.concatenate([hidden[:, ::2], 3 * hidden[:, 1:3]], 1) ** 2)
    step = make_runtime(graph).compile([], so.grad(loss, [w]))
    for batch in (3, 20):
        fed = normal(batch, 7)
        expected = 2 * fed.T @ (fed @ weights * [1, 9, 10, 0, 1, 0])
        np.testing.assert_allclose(step.execute({x: fed})[0], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda x: x[::-1], "positive"),
        (lambda x: x[3], "out of range"),
        (lambda x: x[0, 0, 0], "too many"),
        (lambda x: x[[0, 1]], "Cannot index"),
        (lambda x: x.graph.input((None, 2))[:1], "batch size"),
        (lambda x: so.concatenate([x, x.T]), "along axis 0"),
        (lambda x: so.eigh(x), "square"),
        (lambda x: so.qr(x[0]), "takes a matrix"),
        (lambda x: so.sort_by(x, x[0], 0), "one key for each"),
        (lambda x: so.orthogonalize(x, 100), "from 0 to 99"),
        (lambda x: so.grad(so.sum(so.qr(x)[0]), [x]), "no gradient through qr"),
    ],
)
def test_mistakes_are_refused_as_they_are_made(make, words):
    with pytest.raises(so.GraphError, match=words):
        make(so.Graph().zeros((3, 4), name="x"))


def test_weighted_cross_entropy_is_torchs():
    import torch

    graph, scores, labels = so.Graph(), normal(6, 4), np.array([0, 1, 2, 3, 3, 1])
    by_class, kept = np.float32([1, 0.5, 0, 3]), np.float32([1, 1, 1, 0, 1, 0])
    logits, y, mask = graph.variable(scores), graph.input(6, "int64"), graph.input(6)
    weights = {"class_weights": graph.variable(by_class), "example_weights": mask}
    loss = so.cross_entropy(logits, y, label_smoothing=0.1, **weights)
    step = so.Runtime(graph, "numpy").compile([], [loss, *so.grad(loss, [logits])])
    given = torch.tensor(scores, requires_grad=True)
    targets = torch.tensor(np.where(kept, labels, -100))
    expected = torch.nn.functional.cross_entropy(
        given, targets, torch.tensor(by_class), label_smoothing=0.1
    )
    expected.backward()
    for result, wanted in zip(
        step.execute({y: labels, mask: kept}), [expected, given.grad], strict=True
    ):
        np.testing.assert_allclose(result, wanted.detach(), rtol=1e-5, atol=1e-7)
    assert step.execute({y: labels, mask: 0 * kept})[0] == 0


def draws(runtime_of):
    graph = so.Graph()
    x, row = graph.zeros((50, 201), name="x"), graph.zeros(201, name="row")
    outputs = [so.random_uniform(x), so.random_uniform(x), so.random_normal(x)]
    runtime = runtime_of(graph)
    return runtime, runtime.compile([], [*outputs, x + so.random_uniform(row)])


def test_random_numbers_are_alike_on_every_back_end_and_resume(make_runtime, tmp_path):
    (runtime, step), (_, reference) = draws(make_runtime), draws(lambda g: so.Runtime(g, "numpy"))
    step.execute({}), reference.execute({})
    runtime.save(tmp_path / "saved")
    results, expected = step.execute({}), reference.execute({})
    for k in (0, 1, 3):
        np.testing.assert_array_equal(results[k], expected[k])
    np.testing.assert_allclose(results[2], expected[2], atol=2e-5)
    runtime.load(tmp_path / "saved")
    np.testing.assert_array_equal(step.execute({})[2], results[2])


def test_random_numbers_have_their_distribution_and_are_independent():
    _, step = draws(lambda graph: so.Runtime(graph, "numpy"))
    (first, second, gaussian, _), (later, *_) = step.execute({}), step.execute({})
    assert scipy.stats.kstest(first.ravel(), "uniform").pvalue > 0.001
    assert scipy.stats.kstest(gaussian.ravel(), "norm").pvalue > 0.001
    others = [first, second, later, np.roll(first, 1), np.roll(first, 1, 0)]
    correlations = np.corrcoef([each.ravel() for each in others]) - np.eye(5)
    assert abs(correlations).max() < 4 / first.size**0.5


def test_factorisations_are_numpys(make_runtime):
    graph, array = so.Graph(), normal(9, 6)
    x = graph.input(array.shape)
    values, vectors = so.eigh(x.T @ x)
    outputs = [values, vectors, *so.qr(x), so.sort_by(vectors, -values)]
    step = make_runtime(graph).compile([], outputs)
    values, vectors, q, r, descending = step.execute({x: array})
    wide = array.astype(np.float64)
    true_values, true_vectors = np.linalg.eigh(wide.T @ wide)
    np.testing.assert_allclose(values, true_values, atol=2e-5)
    np.testing.assert_allclose(abs(vectors.T @ true_vectors), np.eye(6), atol=2e-5)
    true_q, true_r = np.linalg.qr(wide)
    np.testing.assert_allclose(q, true_q * np.sign(true_r.diagonal()), atol=2e-6)
    np.testing.assert_allclose(q @ r, array, atol=2e-6)
    np.testing.assert_array_equal(descending, vectors[:, ::-1])

    array[2, 3] = np.nan
    fallbacks = [np.zeros(6), np.eye(6), np.eye(9, 6), np.zeros((6, 6)), np.eye(6)]
    for result, expected in zip(step.execute({x: array}), fallbacks, strict=True):
        np.testing.assert_array_equal(result, expected)
    assert step.execute({x: None}) == [None] * 5


def test_a_failed_eigh_is_tried_again_in_float64():
    graph, real = so.Graph(), scipy.linalg.eigh

    def failing(matrix, **options):
        if matrix.dtype == np.float32:
            raise np.linalg.LinAlgError
        return real(matrix, **options)

    values, _ = so.eigh(graph.variable(np.float32([[2, 1], [1, 2]])))
    with mock.patch.object(scipy.linalg, "eigh", failing):
        (result,) = so.Runtime(graph, "host").compile([], [values]).execute({})
    np.testing.assert_allclose(result, [1, 3])


def every_third_step():
    graph = so.Graph()
    x, t = graph.input((20, 20), name="x"), graph.variable(0, name="t")
    basis, seen = graph.zeros((20, 20), name="basis"), graph.zeros((20, 20), name="seen")
    new = so.where(so.equal(t % 3, 0), so.qr(x @ x / so.norm(x))[0], basis)
    return graph, x, [graph.update(basis, new), graph.update(seen, new @ x), graph.update(t, t + 1)]


@slow_on_opencl
def test_work_under_a_flag_runs_only_when_it_holds(schedule):
    graph, x, updates = every_third_step()
    runtime = so.Runtime(graph, **schedule)
    step = runtime.compile(updates)
    with mock.patch.object(launcher, "run_routine", wraps=launcher.run_routine) as routine:
        for t in range(7):
            step.execute({x: normal(20, 20, seed=t)})
            source = normal(20, 20, seed=t - t % 3).astype(np.float64)
            q, r = np.linalg.qr(source @ source)
            expected = q * np.sign(r.diagonal()) @ normal(20, 20, seed=t)
            np.testing.assert_allclose(runtime.read("seen"), expected, atol=2e-3)
    assert routine.call_count == 3
    (call,) = step.program.calls
    early = [k for k in step.program.kernels if k.stage < call.stage and not k.combines]
    flag = updates[0].args[1].args[0]
    for kernel in early:
        assert flag in [kernel.bindings[0].nodes[k] for k in kernel.body.predicate]
    assert any(kernel.body.product for kernel in early)


def test_explain_shows_library_calls_and_the_export_names_them(tmp_path):
    graph, x, updates = every_third_step()
    program = so.lower(graph, updates, [x[2:5] + so.random_uniform(x[0])])
    text = str(program.explain(show=False))
    for words in ("q_factor(", "window(g, 0, 2, 5)", "uniform(", "(20, 20)  under a flag"):
        assert words in text
    assert program.cost.flops > 2 * 2 * 20**3 + 8 * 20**3 // 3
    with pytest.raises(so.ExportError, match="uses qr"):
        program.export(tmp_path / "out")


def test_orthogonalize_is_newton_schulz():
    graph, shapes = so.Graph(), [(150, 310), (310, 150), (70, 90), (0, 5)]
    inputs = [graph.input(shape) for shape in shapes]
    step = so.Runtime(graph, "host").compile([], list(map(so.orthogonalize, inputs)))
    kinds = {
        "gaussian": lambda m, n: normal(m, n),
        "decaying": lambda m, n: normal(m, n) * np.float32(0.9) ** np.arange(n, dtype=np.float32),
        "rank 2": lambda m, n: normal(m, 2) @ normal(2, n, seed=1),
        "huge": lambda m, n: normal(m, n) * np.float32(1e30),
        "zero": lambda m, n: np.zeros((m, n), np.float32),
    }
    for kind, make in kinds.items():
        arrays = [make(*shape) for shape in shapes]
        for result, array in zip(
            step.execute(dict(zip(inputs, arrays, strict=True))), arrays, strict=True
        ):
            expected = newton_schulz(array)
            assert np.linalg.norm(result - expected) <= 1e-3 * np.linalg.norm(expected), kind


def test_many_steps_stay_accurate_on_a_matrix_of_low_rank():
    graph, array = so.Graph(), normal(40, 30) @ normal(30, 100, seed=1) + 0.01 * normal(40, 100)
    output = so.orthogonalize(graph.variable(array), 12)
    (result,) = so.Runtime(graph, "numpy").compile([], [output]).execute({})
    np.testing.assert_allclose(result, newton_schulz(array, 12), atol=0.01)


@slow_on_opencl
def test_any_work_may_follow_a_symmetric_product(make_runtime):
    graph, array, other = so.Graph(), normal(203, 150), normal(203, 203, seed=1)
    x, y, row = graph.variable(array), graph.variable(other), graph.variable(other[0])
    joined = (x @ x.T) * y + row
    step = make_runtime(graph).compile([], [joined, so.sum(joined)])
    result, total = step.execute({})
    expected = array.astype(np.float64) @ array.T * other + other[0]
    np.testing.assert_allclose(result, expected, rtol=1e-5, atol=2e-4)
    np.testing.assert_allclose(total, expected.sum(), atol=0.05)


def test_only_polynomials_of_one_gram_matrix_count_as_symmetric():
    graph = so.Graph()
    x, y = graph.zeros((64, 64)), graph.zeros((64, 64))
    a, b = x @ x.T, x.T @ x

    def halved(output):
        kernels = so.lower(graph, [], [output]).kernels
        return [kernel.body.product.attr.symmetric for kernel in kernels if kernel.body.product][-1]

    assert all(map(halved, [a, b, a @ a, (2 * a - a @ a / 3) @ a.T]))
    assert not any(map(halved, [x @ x, x @ y.T, a @ b, (a * a) @ a, (a + 1) @ a, (a * y[0]) @ a]))
    assert so.lower(graph, [], [a]).cost.flops == 64**3
