"""Values near the ends of float32's range."""

import numpy as np
import pytest
import torch

import symopt as so
from tests.front_ends import Bind, Execute, Torch

FRONTS = pytest.mark.parametrize("front", [Execute, Bind, Torch])


def full(value, size=1000):
    return np.full(size, value, np.float32)


@FRONTS
def test_norms_of_huge_gradients_are_finite(front):
    rule = so.chain(so.SkipNonFinite(), so.ClipByGlobalNorm(1e30), so.ClipByNorm(2), so.SGD(1))
    weights = [full(0), full(0, 1)]
    trainer = front(rule, weights)
    for size in (1e18, 1e36, 1.0):
        for weight in weights:
            weight[...] = 0
        report = trainer.step([full(size), full(0, 1)])
        assert not report["skipped"]
        np.testing.assert_allclose(report["grad_norm"], size * 1000**0.5, 1e-5)
        np.testing.assert_allclose(weights[0], -2 / 1000**0.5, 1e-5)


@FRONTS
def test_trust_ratios_hold_at_any_scale(front):
    """Both rules move the weights by a fixed share of their norm."""
    for rule in (so.LAMB(0.1, betas=(0, 0)), so.LARS(100, momentum=0)):
        weights = [full(0)]
        trainer = front(rule, weights)
        huge = 1e20 if isinstance(rule, so.LARS) else 1e19  # LAMB's state is the square
        for weight, grad in ((1e20, huge), (1e20, 1), (1, huge), (1, 1e-21), (1e-21, 1)):
            weights[0][...] = weight
            trainer.step([full(grad)])
            np.testing.assert_allclose(weights[0], 0.9 * weight, 1e-5)


def test_guarding_a_norm_moves_no_more_memory():
    def moved(norm):
        graph = so.Graph()
        cost = so.lower(graph, (), norm([graph.input(10**7), graph.input(10**7)])).cost
        return cost.bytes_read

    plain = moved(lambda xs: so.sqrt(so.sum([x * x for x in xs])))
    assert plain <= moved(so.norm) < 1.001 * plain


@FRONTS
def test_rprop_passes_over_a_nan_gradient_as_torch_does(front):
    weights, expected = [full(1, 2)], torch.ones(2)
    trainer, reference = front(so.Rprop(0.1), weights), torch.optim.Rprop([expected], 0.1)
    for grad in ([1, 1], [np.nan, 1], [1, -1], [1, 1], [-1, np.inf], [0, 0]):
        expected.grad = torch.tensor(grad, dtype=torch.float32)
        reference.step()
        trainer.step([np.float32(grad)])
        np.testing.assert_allclose(weights[0], expected, 1e-6, equal_nan=False)
