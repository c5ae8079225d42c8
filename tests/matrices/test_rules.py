"""Muon, Shampoo and SOAP, step by step against other people's code or a float64 reference."""

import subprocess

import numpy as np
import pytest
import torch
from pytorch_optimizer import SOAP

import symopt as so
from tests.matrices import references
from tests.matrices.references import normal

slow_on_opencl = pytest.mark.usefixtures("opencl_needs_effort")

SHAMPOO = {
    "lr": 0.1,
    "betas": (0.8, 0.9),
    "matrix_eps": 1e-3,
    "precondition_frequency": 3,
    "max_precondition_dim": 30,
}


def run(rule, shapes, steps, dtype=np.float32, scale=1, **backend):
    """For each tensor: its first value, its gradients, and its value after each step."""
    graph = so.Graph()
    first = [normal(*shape, seed=k).astype(dtype) for k, shape in enumerate(shapes)]
    grads = [
        [np.asarray(scale * normal(*shape, seed=100 * k + t + 9), dtype) for t in range(steps)]
        for k, shape in enumerate(shapes)
    ]
    weights, inputs = list(map(graph.variable, first)), [graph.input(s, dtype) for s in shapes]
    updates = rule.make_multiple(weights, inputs, graph)
    runtime = so.Runtime(graph, **backend)
    step, history = runtime.compile(updates), []
    for fed in zip(*grads, strict=True):
        step.execute(dict(zip(inputs, fed, strict=True)))
        history.append(list(map(runtime.read, weights)))
    return list(zip(first, grads, zip(*history, strict=True), strict=True))


def assert_same_steps(first, actual, expected, error):
    """Relative to the length of each step."""
    changes = (np.diff(np.float64([first, *each]), axis=0) for each in (actual, expected))
    for t, (ours, theirs) in enumerate(zip(*changes, strict=True)):
        assert np.linalg.norm(ours - theirs) <= error * np.linalg.norm(theirs), (first.shape, t)


def soap(first, grads, **options):
    start = first if first.ndim == 1 else references.flat(first)
    weight = torch.tensor(start, dtype=torch.float64, requires_grad=True)
    optimizer = SOAP([weight], eps=1e-8, **options)
    for grad in grads:
        weight.grad = torch.tensor(grad, dtype=torch.float64).reshape(weight.shape)
        optimizer.step()
        yield weight.detach().numpy().reshape(first.shape).copy()


@slow_on_opencl
def test_muon_on_every_back_end(backend):
    for first, grads, actual in run(so.Muon(0.1), [(20, 70)], 3, **backend):
        assert_same_steps(first, actual, references.muon(first, grads, 0.1), 1e-4)


def test_muon_on_every_kind_of_weight():
    shapes = [(30, 20), (90, 18), (8, 3, 3, 3), (17,), (), (0, 4), (4, 0), (6, 3000)]
    for first, grads, actual in run(so.Muon(0.1), shapes, 3, device="numpy"):
        assert_same_steps(first, actual, references.muon(first, grads, 0.1), 2e-4)


def test_muon_leaves_out_the_rows_that_a_sparse_gradient_does():
    table, rows, values = normal(12, 40), np.array([7, 2, 3]), normal(3, 40, seed=1)
    expected = table.copy()
    (expected[rows],) = references.muon(table[rows], [values], 0.1)
    so.bind(so.Muon(0.1), [table], device="numpy").step([so.SparseRows(rows, values)])
    np.testing.assert_allclose(table, expected, atol=1e-5)


@slow_on_opencl
def test_shampoo_on_every_back_end(backend):
    for first, grads, actual in run(so.Shampoo(**SHAMPOO), [(20, 27)], 5, **backend):
        assert_same_steps(first, actual, references.shampoo(first, grads, **SHAMPOO), 2e-4)


def test_shampoo_on_every_kind_of_weight():
    shapes = [(40, 9), (9, 40), (40, 40), (8, 3, 3, 3), (17,), ()]
    for first, grads, actual in run(so.Shampoo(**SHAMPOO), shapes, 7, np.float64, device="numpy"):
        assert_same_steps(first, actual, references.shampoo(first, grads, **SHAMPOO), 1e-9)


@slow_on_opencl
def test_soap_on_every_back_end(backend):
    """The first factors must have full rank, or their eigenvectors would be arbitrary."""
    options = {"lr": 0.1, "precondition_frequency": 2}
    for first, grads, actual in run(so.SOAP(**options), [(7, 7)], 7, **backend):
        assert_same_steps(first, actual, soap(first, grads, **options), 2e-3)


def test_soap_on_every_kind_of_weight():
    options = {"lr": 0.1, "precondition_frequency": 3, "max_precondition_dim": 20}
    shapes = [(18, 18), (30, 9), (9, 30), (30, 30), (12, 3, 2, 2), (17,)]
    for first, grads, actual in run(so.SOAP(**options), shapes, 9, np.float64, device="numpy"):
        # That package does its QR in float32.
        assert_same_steps(first, actual, soap(first, grads, **options), 2e-5)


@pytest.mark.parametrize("rule", [so.Muon, so.Shampoo, so.SOAP])
@pytest.mark.parametrize("scale", [0, 1e-30, 1e25])
def test_no_gradient_gives_nan(rule, scale):
    """At 1e25 the factors overflow, and so every factorisation fails."""
    shapes = [(6, 9), (4, 2, 3), (5,), (0, 3)]
    for first, _, actual in run(rule(0.1, weight_decay=0), shapes, 13, scale=scale, device="numpy"):
        assert np.isfinite(actual[-1]).all()
        assert scale or np.array_equal(actual[-1], first)


@pytest.mark.parametrize("rule", [so.Shampoo, so.SOAP])
def test_a_sparse_gradient_is_refused(rule):
    stepper = so.bind(rule(), {"table": normal(5, 4)}, device="numpy")
    with pytest.raises(so.GraphError, match=r"mixes the rows of 'table'.*cannot be sparse"):
        stepper.step({"table": so.SparseRows(np.array([1]), normal(1, 4))})


@pytest.mark.parametrize("rule", [so.Muon, so.Shampoo, so.SOAP])
def test_narrow_state_stays_near_float32(rule):
    options = {} if rule is so.Muon else {"precondition_frequency": 2, "max_precondition_dim": 32}
    shapes, compiled = [(32, 8, 4, 4)], "host" if rule is so.SOAP else "numpy"
    ((first, _, exact),) = run(rule(0.1, **options), shapes, 5, device="numpy")
    for dtype, error, device in [("bfloat16", 0.02, "numpy"), ("8bit", 0.15, compiled)]:
        ((_, _, actual),) = run(rule(0.1, state_dtype=dtype, **options), shapes, 5, device=device)
        assert (
            0 < np.linalg.norm(actual[-1] - exact[-1]) < error * np.linalg.norm(exact[-1] - first)
        )


def lowered(rule, layers):
    graph, shapes = so.Graph(), [(2304, 768), (768, 768), (3072, 768), (768, 3072), (768,)] * layers
    weights, grads = list(map(graph.zeros, shapes)), list(map(graph.input, shapes))
    return so.lower(graph, rule.make_multiple(weights, grads, graph), target="host")


@pytest.mark.parametrize(
    ("make", "largest"),
    [
        (so.Muon, 3072 * 768),
        (lambda: so.chain(so.ClipByGlobalNorm(1.0), so.Muon()), 3072 * 768),
        (lambda: so.chain(so.SkipNonFinite(), so.Muon()), 3072 * 768),
        (so.Shampoo, 3072 * 3072),
        (so.SOAP, 3072 * 3072),
    ],
)
def test_neither_scratch_nor_kernels_grow_with_the_model(make, largest):
    small, large = lowered(make(), 1), lowered(make(), 3)
    assert large.cost.scratch_bytes <= 4 * 4 * largest
    assert len(large.functions) == len(small.functions)


def test_tensors_that_take_turns_give_the_evaluators_result():
    def results(device):
        rule = so.chain(so.ClipByGlobalNorm(1.0), so.Muon(0.1), so.EMA(0.9))
        return run(rule, [(150, 400)] * 4, 2, device=device)

    for (first, _, actual), (_, _, expected) in zip(results("host"), results("numpy"), strict=True):
        assert_same_steps(first, actual, expected, 1e-4)


def test_muon_is_exported_with_its_workspace(tmp_path):
    graph, shapes = so.Graph(), [(150, 400)] * 4
    weights, grads = list(map(graph.zeros, shapes)), list(map(graph.input, shapes))
    program = so.lower(graph, so.Muon().make_multiple(weights, grads, graph), target="host")
    subprocess.run(["make", "check"], cwd=program.export(tmp_path / "muon"), check=True)
