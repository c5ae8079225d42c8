"""Adafactor against torch's, and Prodigy against its authors' package, step by step."""

import numpy as np
import prodigyopt
import pytest
import torch

import symopt as so
from tests.closeness import assert_same_change
from tests.optimizers.driver import Trainer

SHAPES = {"matrix": (19, 35), "vector": (21,), "kernel": (4, 3, 3, 2), "scalar": ()}


def follow(ours, make_theirs, backend, dtype, steps, shapes=SHAPES, rates=(), tolerance=None):
    """Both descend on a noisy quadratic, with gradients taken at the reference's weights."""
    random = np.random.default_rng(0)
    start = {name: random.normal(size=shape).astype(dtype) for name, shape in shapes.items()}
    params = {name: torch.tensor(value) for name, value in start.items()}
    trainer, theirs = Trainer(ours, start, backend), make_theirs(params.values())
    for step in range(steps):
        if step < len(rates):
            ours.lr = theirs.param_groups[0]["lr"] = rates[step]
        grads = {
            name: np.asarray(
                (p.numpy() - 1) * 10.0 ** (step % 2) + random.normal(size=p.shape), dtype
            )
            for name, p in params.items()
        }
        if step == 3:
            del grads["vector"]
        for name, param in params.items():
            param.grad = torch.tensor(grads[name]) if name in grads else None
        trainer.step(**grads)
        theirs.step()
        actual = {name: trainer[name] for name in params}
        assert_same_change(
            actual, params, start, f"step {step}", steps=step + 1, tolerance=tolerance
        )
    return trainer, theirs, params


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": 0.6, "weight_decay": 0.1, "beta2_decay": -0.5, "maximize": True},
        {"eps": (3.0, 2.0), "d": 1.1},
    ],
)
def test_adafactor_in_float64(options):
    trainer, theirs, params = follow(
        so.Adafactor(**options), lambda p: torch.optim.Adafactor(p, **options), None, "f8", 20
    )
    for name, param in params.items():
        for key, value in theirs.state[param].items():
            assert_same_change(trainer[f"{name}/adafactor/{key}"], value, what=key)


def test_adafactor_on_each_back_end(backend):
    options, shapes = {"lr": 0.1, "weight_decay": 0.1}, dict(list(SHAPES.items())[:2])
    ours = so.Adafactor(**options)
    follow(ours, lambda p: torch.optim.Adafactor(p, **options), backend, "f4", 5, shapes)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weight_decay": 0.1, "safeguard_warmup": True, "beta3": 0.8, "d_coef": 2.0, "eps": 0.1},
        {"weight_decay": 0.1, "decouple": False, "growth_rate": 1.2, "betas": (0.5, 0.9)},
    ],
)
def test_prodigy_in_float64(options):
    options = {"d0": 1e-3, **options}
    ours, rates = so.Prodigy(**options), (0.0, 0.5, 1.0)
    trainer, theirs, _ = follow(
        ours,
        lambda p: prodigyopt.Prodigy(p, **options),
        None,
        "f8",
        30,
        rates=rates,
        tolerance=1e-9,
    )
    assert trainer["prodigy/d"] == pytest.approx(theirs.param_groups[0]["d"], rel=1e-9)
    assert trainer["prodigy/d"] > 0.02


def test_prodigy_on_each_back_end(backend):
    options, shapes = {"d0": 0.1, "use_bias_correction": True}, dict(list(SHAPES.items())[:2])
    follow(
        so.Prodigy(**options), lambda p: prodigyopt.Prodigy(p, **options), backend, "f4", 3, shapes
    )


@pytest.mark.parametrize("rule", [so.Adafactor(eps=(0, 0)), so.Prodigy(eps=0)], ids=type)
def test_empty_and_zero_tensors_give_no_nan(rule):
    shapes = [(0,), (0, 3), (3, 0), (2, 0, 3), (3, 4)]
    weights = [np.zeros(shape, "f4") for shape in shapes] + [np.ones((3, 4), "f4")]
    stepper = so.bind(rule, weights)
    stepper.step([np.zeros_like(w) for w in weights])
    assert (weights[-1] == 1).all()
    stepper.step([np.zeros_like(w) for w in weights[:-1]] + [np.eye(3, 4, dtype="f4")])
    assert not weights[-2].any() and ((weights[-1] < 1) == np.eye(3, 4)).all()
    assert all(np.isfinite(stepper.read(name)).all() for name in stepper.graph.variables)


@pytest.mark.parametrize("state_dtype", ["bfloat16", "8bit"])
def test_prodigy_with_narrow_moments_finds_the_same_rate(state_dtype):
    def run(**options):
        weight, target = np.zeros((64, 128), "f4"), np.random.default_rng(0).normal(size=(64, 128))
        stepper = so.bind(so.Prodigy(seed=1, **options), [weight])
        for _ in range(100):
            report = stepper.step([(weight - target).astype("f4")])
        assert np.mean((weight - target) ** 2) < 1e-2
        return report["d"], stepper.program.cost.state_bytes

    (d, size), (full_d, full_size) = run(state_dtype=state_dtype), run()
    assert d == pytest.approx(full_d, rel=0.1) and size < 0.76 * full_size


@pytest.mark.parametrize("rule", [so.Adafactor, so.Prodigy])
def test_a_sparse_gradient_steps_as_a_matrix_of_its_rows_would(rule):
    random = np.random.default_rng(0)
    table, rows = random.normal(size=(9, 5)), np.array([1, 4, 7])
    start, part = table.copy(), table[rows]
    sparse, dense = so.bind(rule(), [table]), so.bind(rule(), [part], device="numpy")
    for _ in range(4):
        grad = random.normal(size=part.shape) + 1
        sparse.step([so.SparseRows(rows, grad)])
        dense.step([grad])
    expected = start.copy()
    expected[rows] = part
    assert_same_change(table, expected, start, steps=4, tolerance=1e-9)
