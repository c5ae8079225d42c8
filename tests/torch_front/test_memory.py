"""Memory as users bring it, and as they change it between steps."""

import gc
import os
import signal
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import symopt as so
import symopt.torch
from symopt.runtime.process import available_cores
from tests.closeness import assert_same_change


def test_channels_last_is_stepped_where_it_lies():
    conv = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    optimizer = symopt.torch.AdamW(conv.parameters())
    conv(torch.randn(1, 3, 4, 4)).sum().backward()
    optimizer.step()
    assert optimizer.state[conv.weight]["exp_avg"].stride() == conv.weight.stride()
    assert not optimizer._binding.step.runtime.store.staged


def read_only_map(path):
    np.ones(4, np.float32).tofile(path)
    return torch.from_numpy(np.memmap(path, np.float32, "r"))


def freed(path):
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize(
    ("target", "make", "message"),
    [
        ("data", read_only_map, "read-only"),
        ("data", lambda path: torch.ones(1).expand(4), "share one place"),
        ("data", freed, "storage was freed"),
        ("grad", freed, "storage was freed"),
        ("grad", lambda path: torch.ones(3), r"has shape \(3,\), not \(4,\)"),
        ("grad", lambda path: torch.ones(4, dtype=torch.int32), "dtype torch.int32"),
    ],
)
def test_unusable_memory_is_refused_before_any_write(target, make, message, tmp_path, require):
    require(sys.platform == "linux", "read-only maps are known on Linux only")
    good, bad = torch.ones(4), torch.ones(4)
    optimizer = symopt.torch.SGD([good, bad], 0.25)
    good.grad, bad.grad = torch.ones(4), torch.ones(4)
    optimizer.step()
    optimizer.step()
    (bad if target == "data" else bad.grad).data = make(tmp_path / "file")
    for _ in range(2):
        with pytest.raises(so.InputError, match=message):
            optimizer.step()
    bad.data, bad.grad.data = torch.ones(4), torch.ones(4)
    optimizer.step()
    assert (good.tolist(), bad.tolist()) == ([0.25] * 4, [0.75] * 4)


def test_state_outlives_the_optimizer_and_gradients_do_not():
    w = torch.zeros(1 << 18)
    optimizer, w.grad = symopt.torch.SGD([w], momentum=0.5), torch.ones_like(w)
    optimizer.step()
    grad, gone, entry = weakref.ref(w.grad), weakref.ref(optimizer), optimizer.state[w]
    optimizer.zero_grad()
    assert grad() is None
    del optimizer
    gc.collect()
    assert gone() is None
    assert (entry["momentum_buffer"] == 1).all()


def test_frozen_parameters_of_any_kind_get_no_state():
    w, frozen = nn.Parameter(torch.ones(2)), [torch.ones(2, dtype=torch.int8), torch.ones(2)]
    optimizer, w.grad = symopt.torch.AdamW([w, *frozen, frozen[1][:1]]), torch.ones(2)
    optimizer.step()
    assert list(optimizer.state_dict()["state"]) == [0]


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_ctrl_c_leaves_a_whole_step_or_none():
    params = [torch.zeros(1 << 12), torch.zeros(1 << 13)[::2]]
    optimizer = symopt.torch.Adam(params, 1.0, betas=(0.0, 0.0), eps=0.0)
    for param in params:
        param.grad = torch.ones(param.shape)
    optimizer.step()
    for attempt in range(100):
        timer = threading.Timer(attempt * 1e-5, os.kill, (os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            while True:
                optimizer.step()
        count = optimizer.state[params[0]]["step"]
        assert all((p == -count).all() and optimizer.state[p]["step"] == count for p in params)


@pytest.mark.parametrize("has_compiler", [True, False])
def test_a_change_after_many_plain_steps_is_seen(has_compiler, monkeypatch):
    if not has_compiler:
        monkeypatch.setattr(symopt.torch.layouts, "_built_reader", lambda: None)

    def to_double(w, one, entry):
        w.grad, w.data, entry["momentum_buffer"] = (
            None,
            w.double(),
            entry["momentum_buffer"].double(),
        )
        w.grad = torch.ones_like(w)

    changes = [
        lambda w, one, entry: setattr(w, "data", w.clone()),
        lambda w, one, entry: w.t_(),
        lambda w, one, entry: w.share_memory_(),
        lambda w, one, entry: w.grad.t_(),
        lambda w, one, entry: setattr(w, "grad", None),
        lambda w, one, entry: setattr(w, "grad", torch.arange(4.0).view(2, 2)),
        lambda w, one, entry: setattr(one, "grad", torch.tensor([1j]).conj().imag[0]),
        lambda w, one, entry: entry["momentum_buffer"].t_(),
        lambda w, one, entry: entry["momentum_buffer"].share_memory_().mul_(2),
        to_double,
    ]

    def run(module, **options):
        w, one, empty = torch.zeros(2, 2), torch.zeros(()), torch.zeros(0)
        w.grad, one.grad, empty.grad = torch.tensor([[1.0, 2], [4, 8]]), one + 1, empty + 1
        optimizer = module.SGD([w, one, empty], 0.5, momentum=0.5, **options)
        for change in changes:
            for _ in range(5):
                optimizer.step()
            if module is symopt.torch and change is changes[0]:
                reads_in_c = has_compiler and hasattr(w, "__dlpack_c_exchange_api__")
                assert (optimizer._binding._gradients._read is not None) == reads_in_c
            change(w, one, optimizer.state[w])
        optimizer.step()
        return [w, one]

    assert_same_change(run(symopt.torch, device="numpy"), run(torch.optim), tolerance=1e-6)


def test_the_step_honours_torchs_number_of_threads():
    w, before = torch.zeros(3), torch.get_num_threads()
    optimizer, w.grad = symopt.torch.SGD([w]), torch.ones(3)
    try:
        for count in (1, min(2, available_cores()), 1):
            torch.set_num_threads(count)
            optimizer.step()
            assert optimizer._binding.step.runtime.threads == count
    finally:
        torch.set_num_threads(before)
