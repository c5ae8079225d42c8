"""symopt.torch.Adafactor against torch's, in the configurations that torch tests its own with."""

import inspect

import pytest
import torch
from torch import nn

import symopt.torch
from tests.closeness import assert_same_change
from tests.torch_front.test_dropins import through_a_file, train

CONFIGURATIONS = [
    {},
    {"weight_decay": 0.1, "lr": 0.01},
    {"weight_decay": 0.1, "maximize": True},
    {"beta2_decay": -1.0},
    {"d": 1.5},
    {"lr": torch.tensor(0.001)},
    {"eps": [1e-30, 1e-3], "foreach": True},
]


def parameters():
    torch.manual_seed(0)
    channels_last = torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last)
    return [nn.Parameter(t) for t in (torch.randn(5, 7).t(), torch.randn(20)[::2], channels_last)]


@pytest.mark.parametrize("options", CONFIGURATIONS, ids=str)
def test_state_goes_both_ways_in_mid_training(options):
    params, saved = parameters(), None
    for turn, module in enumerate((symopt.torch, torch.optim, symopt.torch)):
        optimizer = module.Adafactor(
            [{"params": params[:1], "d": 2.0}, {"params": params[1:]}], **options
        )
        if saved:
            optimizer.load_state_dict(saved)
        train(optimizer, range(3 * turn, 3 * turn + 3))
        saved = through_a_file(optimizer.state_dict())
    expected = parameters()
    theirs = torch.optim.Adafactor(
        [{"params": expected[:1], "d": 2.0}, {"params": expected[1:]}], **options
    )
    assert_same_change(params, train(theirs, range(9)), parameters(), steps=9)
    for number, entry in theirs.state_dict()["state"].items():
        assert_same_change(saved["state"][number], entry, steps=9)
    assert saved["param_groups"] == theirs.state_dict()["param_groups"]


def test_signature_and_refusals_are_torchs():
    expected = list(inspect.signature(torch.optim.Adafactor).parameters.values())
    assert list(inspect.signature(symopt.torch.Adafactor).parameters.values())[:8] == expected
    with pytest.raises(ValueError, match="beta2_decay should be <= 0"):
        symopt.torch.Adafactor(parameters(), beta2_decay=1)
    with pytest.raises(RuntimeError, match="does not support complex"):
        symopt.torch.Adafactor([nn.Parameter(torch.ones(2, dtype=torch.cfloat))])
