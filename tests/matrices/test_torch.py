"""symopt.torch.Muon against torch's."""

import copy
import inspect

import pytest
import torch

import symopt.torch

pytestmark = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch 2.9")

CONFIGURATIONS = [
    {},
    {"lr": 0.01},
    {"lr": torch.tensor(0.02)},
    {"weight_decay": 0.2, "momentum": 0.8},
    {"nesterov": False},
    {"ns_steps": 6},
    {"ns_coefficients": (3.4, -4.7, 2.0), "eps": 1e-3},
    {"adjust_lr_fn": "original"},
    {"adjust_lr_fn": "match_rms_adamw"},
]


def parameters():
    torch.manual_seed(0)
    shapes = [(12, 40), (20, 14)]
    return [(0.01 * torch.randn(shape)).requires_grad_() for shape in shapes]


def train(optimizer, steps):
    params = [p for group in optimizer.param_groups for p in group["params"]]
    for step in steps:
        torch.manual_seed(step + 1)
        for number, param in enumerate(params):
            param.grad = None if number == step else torch.randn(param.shape)
        optimizer.step()
    return params


def assert_near(actual, expected, error):
    for ours, theirs, first in zip(actual, expected, parameters(), strict=True):
        assert (ours - theirs).norm() < error * (theirs - first).norm()


@pytest.mark.parametrize("options", CONFIGURATIONS)
def test_state_goes_both_ways_and_steps_match_torchs_in_float32(options, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    params, saved = parameters(), None
    for turn, module in enumerate((torch.optim, symopt.torch, torch.optim)):
        device = {"device": "numpy"} if module is symopt.torch else {}
        optimizer = module.Muon(params, **options, **device)
        if saved:
            optimizer.load_state_dict(saved)
        train(optimizer, range(2 * turn, 2 * turn + 2))
        saved = copy.deepcopy(optimizer.state_dict())
        assert [list(entry) for entry in saved["state"].values()] == [["momentum_buffer"]] * 2
    theirs = torch.optim.Muon(parameters(), **options)
    assert_near(params, train(theirs, range(6)), 1e-4)
    assert saved["param_groups"] == theirs.state_dict()["param_groups"]
    torch.testing.assert_close(saved["state"], theirs.state_dict()["state"])


def test_steps_are_within_the_rounding_of_torchs_bfloat16():
    ours, theirs = symopt.torch.Muon(parameters(), device="numpy"), torch.optim.Muon(parameters())
    assert_near(train(ours, range(4)), train(theirs, range(4)), 0.05)
    assert isinstance(ours, torch.optim.Muon)


def test_the_signature_and_the_refusals_are_torchs():
    theirs = list(inspect.signature(torch.optim.Muon).parameters.values())
    assert list(inspect.signature(symopt.torch.Muon).parameters.values())[: len(theirs)] == theirs
    with pytest.raises(ValueError, match="only supports 2D"):
        symopt.torch.Muon([torch.zeros(3, requires_grad=True)])
    with pytest.raises(RuntimeError, match="complex"):
        symopt.torch.Muon([torch.zeros(3, 3, dtype=torch.complex64, requires_grad=True)])
