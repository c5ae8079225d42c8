"""Steps whose result depends on subnormal numbers keep them."""

import numpy as np
import pytest
import torch

import symopt as so
from tests.front_ends import Bind, Execute, Torch

FRONTS = pytest.mark.parametrize("front", [Execute, Bind, Torch])


@FRONTS
@pytest.mark.parametrize(
    ("name", "grad", "options"),
    [
        ("Adam", 1e-18, {"eps": 0}),
        ("RMSprop", 1e-18, {"eps": 1e-20}),
        ("Adagrad", 1e-19, {"eps": 0}),
        ("Rprop", 1e-20, {}),
    ],
)
def test_tiny_gradients_step_as_in_torch(front, name, grad, options):
    weights, expected = [np.zeros(40, np.float32)], torch.zeros(40)
    trainer = front(getattr(so, name)(0.01, **options), weights)
    reference = getattr(torch.optim, name)([expected], 0.01, **options)
    expected.grad = torch.full((40,), grad)
    for _ in range(10):
        reference.step()
        trainer.step([expected.grad.numpy()])
    np.testing.assert_allclose(weights[0], expected, 1e-5)


@FRONTS
def test_flushing_stops_when_eps_is_lowered_in_mid_run(front):
    rule, weights = so.Adam(0.01), [np.zeros(40, np.float32)]
    trainer, grads = front(rule, weights), [np.full(40, 1e-18, np.float32)]
    rule.lr = 0
    trainer.step([np.zeros(40, np.float32)])
    rule.set(lr=0.01, eps=0)
    trainer.step(grads)
    np.testing.assert_allclose(weights[0], -0.01 * (0.1 / 0.19) / (0.001 / 0.001999) ** 0.5, 1e-5)
