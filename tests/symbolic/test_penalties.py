"""Penalties that sympy differentiates, against torch.autograd."""

import numpy as np
import pytest
import sympy

import symopt as so
from symopt.symbolic import functions as f
from tests.optimizers.driver import Trainer, assert_near

w, p = sympy.symbols("w p", real=True)
W = np.array([[-1.5, 0.25, 2], [0.5, 3, -2]])


def slope(penalty, weight):
    optimizer = so.chain(penalty, so.Momentum(0))
    trainer = Trainer(optimizer, {"w": weight})
    trainer.step(w=np.zeros_like(weight))
    return trainer["w/momentum/momentum_buffer"]


@pytest.mark.parametrize(
    ("expression", "reference"),
    [
        (abs(w) ** 1.5 + w**2, lambda w: (w.abs() ** 1.5 + w**2).sum()),
        (sympy.log(1 + w**2), lambda w: (1 + w**2).log().sum()),
        (sympy.Max(abs(w) - 1, 0) ** 2, lambda w: ((w.abs() - 1).relu() ** 2).sum()),
        (sympy.Max(w, 2), lambda w: w.maximum(w.new_tensor(2)).sum()),
        ((w - sympy.floor(w + 0.4)) ** 2, lambda w: ((w - (w + 0.4).floor()) ** 2).sum()),
        (
            sympy.Piecewise((w**2 / 2, abs(w) < 1), (abs(w) - 0.5, True)),
            lambda w: (w**2 / 2).where(w.abs() < 1, w.abs() - 0.5).sum(),
        ),
        ((f.norm(w) - 1) ** 2 + abs(w), lambda w: (w.norm() - 1) ** 2 + w.abs().sum()),
        (sympy.sqrt(f.row_sum(w**2)), lambda w: w.norm(dim=1).sum()),
        ((w - f.mean(w)) ** 4, lambda w: ((w - w.mean()) ** 4).sum()),
        (f.mean((w - f.row_mean(w)) ** 4), lambda w: ((w - w.mean(1, True)) ** 4).mean()),
        (f.sum(abs(w)) / f.norm(w), lambda w: w.abs().sum() / w.norm()),
        (f.sum(w + f.mean(w**2)), lambda w: (w + (w**2).mean()).sum()),
        (f.norm(f.row_sum(w) + f.sum(w)), lambda w: (w.sum(1) + w.sum()).norm()),
        (f.sum(w**2) / f.size(w), lambda w: (w**2).mean()),
    ],
    ids=lambda value: str(value) if isinstance(value, sympy.Basic) else "",
)
def test_the_slope_is_that_of_autograd(expression, reference):
    import torch

    weight = torch.tensor(W, requires_grad=True)
    reference(weight).backward()
    assert_near(slope(so.Penalty(expression, 0.5), W), 0.5 * weight.grad)


@pytest.mark.parametrize(
    ("expression", "hyper", "expected"),
    [
        (abs(w) ** p, {p: 2}, [0, 400, -400]),
        (sympy.sqrt(abs(w)), {}, [0, 0.5 / 200**0.5, -0.5 / 200**0.5]),
        (sympy.log(1 + sympy.exp(w)), {}, [0.5, 1, 0]),
    ],
)
def test_no_nan_at_zero_or_far_from_it(expression, hyper, expected):
    weight = np.float32([0, 200, -200])
    assert_near(slope(so.Penalty(expression, hyper=hyper), weight), expected, 1e-6)


def test_a_norm_of_zero_has_no_slope():
    assert not slope(so.Penalty(f.norm(w)), np.zeros(3)).any()


def test_a_mean_in_a_penalty_counts_the_listed_rows():
    optimizer = so.chain(so.Penalty(f.mean(w**2) + f.norm(w)), so.SGD(1))
    sparse, dense = Trainer(optimizer, {"w": W}, sparse="w"), Trainer(optimizer, {"w": W[1:]})
    sparse.step(w=so.SparseRows(np.array([1]), np.zeros((1, 3))))
    dense.step(w=np.zeros((1, 3)))
    assert_near(sparse["w"], [W[0], *dense["w"]])


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        (w * p, "has p, w"),
        (sympy.Integer(1), "has none"),
        (f.max(w), "through max"),
        (sympy.erf(w), "erf is not supported"),
        (sympy.Symbol("v", positive=True) ** 2, "assume nothing"),
    ],
)
def test_a_wrong_penalty_is_refused(expression, message):
    with pytest.raises(so.SymoptError, match=message):
        so.Penalty(expression)
