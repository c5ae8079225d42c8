"""Sparse gradients reach a step as addresses, which must lose none of its checks."""

import pytest
import torch

import symopt as so
import symopt.torch


def gradient(indices, values):
    return torch.sparse_coo_tensor(torch.tensor([indices]), values, (4, 2), check_invariants=False)


@pytest.mark.parametrize("device", ["host", "numpy"])
def test_rows_are_checked_and_may_lie_in_any_way(device):
    table = torch.zeros(4, 2, requires_grad=True)
    optimizer = symopt.torch.Optimizer([table], so.SGD(1.0), device=device)
    values = torch.tensor([[1.0, 2], [3, 4]])
    for each in (values, values, values.T):
        table.grad = gradient([3, 1], each)
        optimizer.step()
    table.grad = gradient([0, 4], values)
    with pytest.raises(so.InputError, match="Index 4 at position 1 is outside the 4 rows"):
        optimizer.step()
    assert table.tolist() == [[0, 0], [-8, -12], [0, 0], [-3, -7]]
