"""Steps on torch's own OpenMP threads, and on the driver's where that cannot be."""

import numpy as np
import torch

import symopt as so
import symopt.torch
from symopt.runtime.devices import Device


def train(threads):
    torch.manual_seed(0)
    params = [torch.randn(size, requires_grad=True) for size in (1_300_001, 5, 70_000)]
    rule = so.chain(so.ClipByGlobalNorm(1.0), so.AdamW(0.1))
    opt = symopt.torch.Optimizer(params, rule, threads=threads)
    for _ in range(3):
        for param in params:
            param.grad = torch.randn_like(param)
        opt.step()
    return [param.detach().numpy().tobytes() for param in params], opt.program.target.entry_points


def test_the_bits_do_not_depend_on_whose_threads_run_the_step(monkeypatch):
    before = torch.get_num_threads()
    on_team, has_entries = train(2)
    assert has_entries == so.Runtime(so.Graph(), "cpu").device.lends_kernels
    assert train(1)[0] == on_team
    assert np.float32(1e-38) / np.float32(100) > 0  # subnormals are not left flushed
    monkeypatch.setattr(Device, "lends_kernels", False)
    assert train(2) == (on_team, False)
    assert torch.get_num_threads() == before
