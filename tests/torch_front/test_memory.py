"""Memory as users bring it, and as they change it between steps."""

import gc
import os
import signal
import sys
import threading
import weakref
from collections import defaultdict

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import symopt as so
import symopt.torch
from symopt.torch import places


def misaligned(tensor):
    raw = bytearray(tensor.nbytes + 1)
    return torch.frombuffer(raw, dtype=tensor.dtype, offset=1).view(tensor.shape).copy_(tensor)


def set_data(change):
    def edit(optimizer, param):
        param.data = change(param.data)

    return edit


def set_state(change):
    def edit(optimizer, param):
        entry = optimizer.state[param]
        entry.update({key: change(value) for key, value in entry.items()})

    return edit


def move_state(optimizer, param):
    for value in optimizer.state[param].values():
        value.data = value.data * 2


def grow(optimizer, param):
    """As Gaussian splatting adds points."""
    entry = optimizer.state.pop(param, {})
    grown = {k: torch.cat([v, v[:1]]) if v.ndim else v for k, v in entry.items()}
    optimizer.param_groups[0]["params"][0] = new = nn.Parameter(torch.cat([param, param[:1]]).data)
    optimizer.state[new] = grown


def swap(optimizer, param):
    param.grad = None
    torch.utils.swap_tensors(param, nn.Parameter(param.detach() + 1))


def slide(optimizer, param):
    """To another place in the same storage."""
    param.data = param.data.as_strided(param.shape, param.stride(), 0)


def to_double(optimizer, param):
    param.grad, param.data = None, param.data.double()
    set_state(lambda value: value.double() if value.ndim else value)(optimizer, param)


EDITS = [
    set_data(torch.clone),
    set_data(misaligned),
    set_data(lambda t: t.t().contiguous().t()),
    set_data(lambda t: t.repeat_interleave(2, 0)[::2]),
    set_data(lambda t: t.t() if t.shape[0] == t.shape[1] else t),
    set_state(torch.clone),
    set_state(torch.zeros_like),
    set_state(lambda t: t.t().contiguous().t()),
    move_state,
    swap,
    set_data(lambda t: torch.cat([t, t])[len(t) :]),
    slide,
    grow,
    to_double,
    lambda optimizer, param: param.share_memory_(),
    lambda optimizer, param: param.requires_grad_(not param.requires_grad),
    lambda optimizer, param: [value.zero_() for value in optimizer.state[param].values()],
    lambda optimizer, param: [value.share_memory_() for value in optimizer.state[param].values()],
    lambda optimizer, param: optimizer.state.pop(param, None),
    lambda optimizer, param: setattr(optimizer, "state", defaultdict(dict)),
    lambda optimizer, param: None,
]
GRADIENTS = [
    torch.clone,
    torch.clone,
    misaligned,
    lambda g: g.t().contiguous().t(),
    lambda g: g[:1].expand_as(g),
    lambda g: (g * 1j).conj().imag,
    lambda g: None,
]


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(EDITS), st.sampled_from(GRADIENTS)), max_size=5))
def test_any_series_of_changes_gives_torchs_result(changes):
    def others():  # many tensors are watched in another way than a few
        return [torch.randn(2).requires_grad_() for _ in range(16 if len(changes) == 1 else 1)]

    def run(module):
        torch.manual_seed(0)
        optimizer = module.AdamW([nn.Parameter(torch.randn(3, 3)), *others()], 0.1)
        params = optimizer.param_groups[0]["params"]
        for edit, layout in [(EDITS[-1], torch.clone), *changes, (EDITS[-1], torch.clone)]:
            edit(optimizer, params[0])
            gc.collect(0)
            for _ in range(2):  # the second step takes the fast path, if there is one
                params[0].grad = layout(torch.randn(params[0].shape).to(params[0].dtype))
                optimizer.step()
            params[1].grad = torch.randn(2)
        return params, {k: v for k, v in optimizer.state_dict()["state"].items() if v}

    torch.testing.assert_close(run(symopt.torch), run(torch.optim), rtol=2e-5, atol=2e-6)


@pytest.mark.parametrize("others", [1, 100])
def test_every_way_of_moving_data_is_seen(others):
    for move in (set_data(torch.clone), slide, swap, lambda _, param: param.share_memory_()):
        param = nn.Parameter(torch.ones(8)[4:])
        watched = places.Places([*map(torch.ones, range(others)), param])
        param.data.add_(1)
        assert watched.hold()
        move(None, param)
        assert not watched.hold()


def test_channels_last_is_stepped_where_it_lies():
    conv = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    optimizer = symopt.torch.AdamW(conv.parameters())
    conv(torch.randn(1, 3, 4, 4)).sum().backward()
    optimizer.step()
    assert optimizer.state[conv.weight]["exp_avg"].stride() == conv.weight.stride()
    assert not optimizer._link.plan.runtime.store.staged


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
