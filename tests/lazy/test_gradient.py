"""Whatever is done with a lazy gradient gives what plain torch gives."""

import copy
import io
import pickle
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import symopt as so
from symopt.torch import lazy_gradients
from tests.lazy.models import (
    LAYERS,
    WIDTH,
    WORDS,
    assert_near,
    is_factored,
    language_model,
    loss_of,
    twins,
)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def after_backward(kinds=("linear",), **options):
    models, words = twins(language_model(kinds, **options).double()), torch.randint(WORDS, (2, 3))
    for model in models:
        loss_of(model, words).backward()
    return models


def assert_same_gradients(ours, theirs, tolerance=1e-11):
    for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert (a.grad is None) == (b.grad is None)
        if b.grad is not None:
            assert_near(a.grad.clone(), b.grad, tolerance)


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("tied", [False, True])
def test_layers_stay_factored_through_accumulation_and_clipping(kind, tied):
    ours, theirs = models = after_backward([kind], tied=tied, padding_idx=3)
    norms, words = [], torch.tensor([[3, 5, 5]])
    for model in models:
        loss_of(model, words).backward()
        norms.append(clip_grad_norm_(model.parameters(), 0.01, foreach=tied))
    written_out = [p for p in ours.parameters() if p.ndim == 2 and not is_factored(p.grad)]
    assert len(written_out) == (kind == "penalty")
    assert_near(*norms)
    assert_same_gradients(ours, theirs)


def reloaded(grad):
    torch.save(grad, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def in_inference_mode(grad):
    with torch.inference_mode():
        return grad.detach().t().sum(0) + grad.norm()


def set_data(grad):
    grad.data = grad.data * 3


USES = {
    "numpy": lambda g: torch.tensor(g.numpy()),
    "asarray": lambda g: torch.tensor(np.asarray(g)),
    "dlpack": lambda g: torch.from_dlpack(g).clone(),
    "tolist": lambda g: torch.tensor(g.tolist(), dtype=g.dtype),
    "repr": lambda g: torch.tensor(list(repr(g).encode())),
    "save": reloaded,
    "pickle": lambda g: pickle.loads(pickle.dumps(g)),
    "deepcopy": copy.deepcopy,
    "inference mode": in_inference_mode,
    "norms": lambda g: torch.stack([g.norm(), g.norm(1), g.norm(dim=1)[0], g.norm(torch.inf)]),
    "kept norm": lambda g: torch.linalg.matrix_norm(g, keepdim=True),
    "arithmetic": lambda g: (2 * g + g / 4 - g).add(g, alpha=-0.5) * torch.full((1, 1, 1), 2.0),
    "plus dense": lambda g: torch.ones_like(g).add_(g, alpha=3) + g,
    "clone": lambda g: g.clone().mul_(5).t(),
    "narrowed": lambda g: g.bfloat16().double(),
    "floor": lambda g: g.div(0.01, rounding_mode="floor"),
    "scale": lambda g: g.mul_(torch.tensor(0.5)).div_(4).neg_(),
    "scale by zero": lambda g: g.mul_(0),
    "scale a view": lambda g: g.detach().t().mul_(3),
    "add itself": lambda g: g.add_(g),
    "zero": lambda g: g.zero_(),
    "write a row": lambda g: g[1].fill_(7),
    "write an item": lambda g: g.__setitem__((0, 1), 2.0),
    "write a view": lambda g: g.t().view(-1, g.shape[0])[0].add_(1),
    "write data": lambda g: g.data.clamp_(-0.01, 0.01),
    "write numpy": lambda g: g.numpy().__setitem__(0, 4),
    "out": lambda g: torch.neg(torch.ones(g.shape, dtype=g.dtype), out=g),
    "set data": set_data,
    "transpose in place": lambda g: g.t_().clone() + g.t_().sum(),
}


@pytest.mark.parametrize("use", USES)
def test_any_use_sees_the_true_gradient_and_its_edits_last(use):
    ours, theirs = after_backward(["linear", "transposed"])
    for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
        if a.ndim == 2:
            assert is_factored(a.grad)
            results = USES[use](a.grad), USES[use](b.grad)
            if results[1] is not None:
                assert_near(*results)
            a.grad.mul_(2), b.grad.mul_(2)
    assert_same_gradients(ours, theirs)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_torchs_own_optimizers(options):
    ours, theirs = after_backward()
    for model in ours, theirs:
        torch.optim.AdamW(model.parameters(), eps=1e-3, **options).step()
    for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_near(a, b)


def test_random_models_and_calls(effort):
    for seed in range(25 * effort):
        chance = random.Random(seed)
        table = chance.choice([{}, {"padding_idx": 0}, {"scale_grad_by_freq": True}])
        model = language_model(chance.sample(list(LAYERS), 2), chance.random() < 0.5, **table)
        models = twins(model.double(), chance.choice([6, 24]))
        for call in [
            "backward",
            *chance.choices(["backward", "clip", "use", "zero", "value"], k=6),
        ]:
            words = torch.randint(WORDS, (chance.randint(1, 3), chance.randint(1, 4)))
            use = USES[chance.choice([name for name in USES if name not in ("floor", "repr")])]
            for model in models:
                if call == "backward":
                    loss_of(model, words).backward()
                elif call == "clip":
                    clip_grad_norm_(model.parameters(), 0.3)
                elif call == "value":
                    clip_grad_value_(model[1].parameters(), 0.01)
                elif call == "zero":
                    model.zero_grad(set_to_none=False)
                else:
                    use(model[0].weight.grad)
            assert_same_gradients(*models)


def test_hooks_autograd_grad_and_higher_derivatives():
    words, results = torch.randint(WORDS, (1, 4)), []
    for model in twins(language_model(["twice"]).double()):
        seen, weight = [], model[1].layer.layer.weight
        hook = weight.register_hook(lambda grad, seen=seen: seen.append(grad) or grad.tanh())
        loss_of(model, words).backward()
        hook.remove()
        (first,) = torch.autograd.grad(loss_of(model, words), weight)
        (slope,) = torch.autograd.grad(loss_of(model, words), weight, create_graph=True)
        slope.square().sum().backward()
        rows = torch.eye(WORDS, dtype=torch.float64)
        (jacobian,) = torch.autograd.grad(model(words)[0, 0], weight, rows, is_grads_batched=True)
        results.append([*seen, first, slope, jacobian, *(p.grad for p in model.parameters())])
    for a, b in zip(*results, strict=True):
        assert_near(a, b)


def test_no_gradient_shares_memory_with_what_the_caller_holds():
    layer = nn.Linear(WIDTH, WIDTH)
    layer.bias, kept = nn.Parameter(torch.zeros(1, WIDTH)), []
    layer.weight.register_hook(kept.append)
    with lazy_gradients(layer, max_tokens=4):
        layer(torch.ones(1, WIDTH)).backward(slope := torch.ones(1, WIDTH))
    clip_grad_norm_(layer.parameters(), 0.1)
    assert (slope == 1).all() and (kept[0] == 1).all() and (layer.weight.grad < 1).all()


def test_buffers_may_be_overwritten_after_backward():
    table, layer = nn.Embedding(9, WIDTH), nn.Linear(WIDTH, 5)
    ours, theirs = twins(nn.ModuleList([table, layer]).float())
    given = [np.array([1, 4]), *(np.random.default_rng(0).random((2, n), "f") for n in (12, 12, 5))]
    for table, layer in ours, theirs:
        words, slope, x, other = map(torch.from_numpy, given)
        torch.autograd.backward([table(words), layer(x)], [slope, other])
    for array in given:
        array[...] = 0
    assert is_factored(ours[0].weight.grad) and is_factored(ours[1].weight.grad)
    assert_same_gradients(ours, theirs, 1e-6)


@pytest.mark.parametrize("gap", [1, 1e-1, 1e-2, 1e-3, 1e-5, 0])
@pytest.mark.parametrize("size", [1, 1e-12, 1e10])
def test_the_norm_where_tokens_nearly_cancel(gap, size):
    layer, _ = twins(nn.Linear(64, 48, bias=False))
    x, slope = torch.randn(4, 64), torch.randn(4, 48) * size
    x, slope = torch.cat([x, x + gap * torch.randn(4, 64)]), torch.cat([slope, -slope])
    layer(x).backward(slope)
    norm, exact = layer.weight.grad.norm().item(), (slope.double().T @ x.double()).norm().item()
    if gap >= 1e-3:
        assert is_factored(layer.weight.grad) and norm == pytest.approx(exact, rel=3e-6, abs=0)
    else:  # float32 itself has lost it, and the norm is that of what `.grad` holds
        assert norm == layer.weight.grad.data.norm().item()


def test_the_norm_where_rows_cancel_a_product():
    model, _ = twins(nn.Embedding(5, 8))
    x = torch.randn(1, 8)
    root = nn.Module()
    root.table = model
    root.forward = lambda: (x @ model.weight.T)[0, 2] - (model(torch.tensor([2])) * x).sum() * 0.999
    with lazy_gradients(root, max_tokens=8):
        root().backward()
    assert is_factored(model.weight.grad)
    exact = (x.double() - (x * 0.999).double()).norm().item()
    assert model.weight.grad.norm().item() == pytest.approx(exact, rel=1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_and_a_scaler(dtype):
    words, models = torch.randint(WORDS, (1, 4)), twins(language_model(["twice", "transposed"]))
    for scale in 256.0, torch.inf:
        found = []
        for model in models:
            model.zero_grad()
            optimizer, scaler = torch.optim.SGD(model.parameters(), 0), torch.amp.GradScaler("cpu")
            with torch.autocast("cpu", dtype):
                scaler.scale(loss_of(model, words) * scale / 2**16).backward()
                scaler.unscale_(optimizer)
                found.append(clip_grad_norm_(model.parameters(), 1e9))
            scaler.update()
            assert (scaler.get_scale() < 2**16) == (scale == torch.inf)
        if scale == 256:
            assert all(is_factored(p.grad) for p in models[0].parameters() if p.ndim == 2)
            assert_near(*found, torch.finfo(dtype).eps)
            assert_same_gradients(*models, 2 * torch.finfo(dtype).eps)


def test_a_model_changes_dtype_with_its_gradients():
    ours, theirs = after_backward()
    assert_same_gradients(ours.float(), theirs.float(), 1e-6)


@pytest.mark.parametrize("views", [False, True])
def test_ddp_sees_and_writes_the_gradients(tmp_path, views, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist = torch.distributed
    dist.init_process_group("gloo", (tmp_path / "store").as_uri(), world_size=1, rank=0)

    def tripled(state, bucket):
        (future := torch.futures.Future()).set_result(bucket.buffer() * 3)
        return future

    try:
        models, words = twins(language_model(["linear"]).double()), torch.randint(WORDS, (2, 3))
        for model in models:
            wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=views)
            wrapped.register_comm_hook(None, tripled)
            with wrapped.no_sync():
                loss_of(wrapped, words).backward()
            loss_of(wrapped, words).backward()
            dist.all_reduce(model[0].weight.grad)
        assert_same_gradients(*models)
    finally:
        dist.destroy_process_group()


def test_the_choice_goes_by_cost_and_ends_with_the_handle():
    model = nn.Sequential(nn.Linear(1024, 1024), nn.Linear(1024, 8))

    def factored(model, tokens):
        model.zero_grad()
        x = torch.randn(tokens, 1024)
        model(x).sum().backward()
        found = [is_factored(layer.weight.grad) for layer in model]
        assert_near(model[0].weight.grad, model[1].weight.sum(0).outer(x.sum(0)), 1e-5)
        return found

    with lazy_gradients(model):
        assert factored(model, 32) == [True, False]
        assert factored(model, 300) == factored(copy.deepcopy(model), 32) == [False, False]
        assert factored(pickle.loads(pickle.dumps(model)), 32) == [False, False]
    assert factored(model, 32) == [False, False]


def test_bad_arguments():
    with pytest.raises(so.InputError, match="Module, not generator"):
        lazy_gradients(nn.Linear(2, 2).parameters())
    with pytest.raises(so.SettingError, match="max_tokens"):
        lazy_gradients(nn.Linear(2, 2), max_tokens=-1)
