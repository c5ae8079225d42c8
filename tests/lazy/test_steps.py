"""Steps on factors, and steps during backward, against torch's optimizers on plain gradients."""

import copy
import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

import symopt as so
import symopt.torch
from symopt.torch import step_in_backward
from symopt.torch.binding import Binding
from tests.lazy.models import (
    WIDTH,
    WORDS,
    assert_near,
    is_factored,
    language_model,
    loss_of,
    twins,
)

OPTIONS = {"lr": 0.01, "eps": 1e-3}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def builds(monkeypatch):
    made, original = [], Binding.__init__
    monkeypatch.setattr(Binding, "__init__", lambda *args: made.append(1) or original(*args))
    return made


def assert_same_change(ours, theirs, start, tolerance=1e-9):
    for a, b, first in zip(*(m.parameters() for m in (ours, theirs, start)), strict=True):
        assert_near(a - first, b - first, tolerance)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("in_chain", [False, True])
def test_steps_follow_torch_and_alternating_forms_build_once(tied, in_chain, builds):
    ours, theirs = twins(language_model(["linear", "transposed"], tied).double(), 8)
    start, reference = copy.deepcopy(theirs), torch.optim.AdamW(theirs.parameters(), **OPTIONS)
    optimizer = symopt.torch.AdamW(ours.parameters(), **OPTIONS)
    if in_chain:
        rule = so.chain(so.ClipByGlobalNorm(0.5), so.AdamW(**OPTIONS))
        optimizer = symopt.torch.Optimizer(ours.parameters(), rule)
    for tokens in (3, 20, 5, 30, 1, 8, 0, 9, 2):
        words = torch.randint(WORDS, (1, tokens))
        for model, each in (ours, optimizer), (theirs, reference):
            each.zero_grad(set_to_none=tokens > 0)
            if tokens:
                loss_of(model, words).backward()
            if tokens == 2:
                model[0].weight.grad = None
            if not (in_chain and model is ours):
                norm = clip_grad_norm_(model.parameters(), 0.5)
            each.step()
        assert is_factored(ours[1].layer.weight.grad) == (tokens <= 8)
        assert not in_chain or optimizer.report["grad_norm"] == pytest.approx(norm.item(), 1e-9)
        assert_same_change(ours, theirs, start)
    assert len(builds) == 2


def test_layers_that_each_choose_for_themselves_stop_building(builds):
    ours, theirs = twins(nn.ModuleList(nn.Linear(4, 4, bias=False) for _ in range(7)).double(), 2)
    start, chance = copy.deepcopy(theirs), random.Random(0)
    optimizers = [
        package.SGD(model.parameters(), 0.01, 0.9)
        for package, model in ((symopt.torch, ours), (torch.optim, theirs))
    ]
    for _ in range(60):
        batches = [torch.randn(chance.choice([1, 2, 3]), 4).double() for _ in ours]
        for model, optimizer in zip((ours, theirs), optimizers, strict=True):
            optimizer.zero_grad()
            sum(f(x).sin().sum() for f, x in zip(model, batches, strict=True)).backward()
            optimizer.step()
    assert_same_change(ours, theirs, start)
    assert len(builds) <= 15


def test_a_sparse_table_keeps_its_unlisted_rows():
    table, _ = twins(nn.Embedding(WORDS, WIDTH, sparse=True))
    before = table.weight.detach().clone()
    table(torch.tensor([2, 2, 5])).sum().backward()
    symopt.torch.AdamW(table.parameters()).step()
    assert (table.weight != before).any(1).nonzero().flatten().tolist() == [2, 5]


@pytest.mark.parametrize("case", ["mask", "permuted", "narrow"])
def test_a_step_on_factors_is_the_step_on_their_product(case):
    model = nn.Linear(64, 96, bias=False)
    if case == "permuted":
        model.weight = nn.Parameter(model.weight.detach().T.contiguous().T)
    options = {"state_dtype": "8bit", "rounding": "nearest"} if case == "narrow" else {}
    dtype = torch.bfloat16 if case == "narrow" else torch.float32
    ours, theirs = twins(model.to(dtype))
    # Small whole numbers, whose products no dtype rounds.
    start, x, slope = copy.deepcopy(theirs), torch.randint(4, (3, 64)), torch.randint(4, (3, 96))
    for model in ours, theirs:
        optimizer = symopt.torch.AdamW(model.parameters(), **OPTIONS, **options)
        model(x.to(dtype)).backward(slope.to(dtype))
        optimizer.step(masks={model.weight: torch.arange(96) < 9} if case == "mask" else None)
    assert is_factored(ours.weight.grad) == (case == "narrow")
    assert_same_change(ours, theirs, start, 1e-5)


def train(model, optimizer, batches, accumulate=1, calls_step=True):
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    for number, words in enumerate(batches, 1):
        loss_of(model, words).backward()
        if number % accumulate == 0:
            if calls_step:
                optimizer.step()
                optimizer.zero_grad()
            scheduler.step()


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
@pytest.mark.parametrize("accumulate, calls_step, is_lazy", [(1, 1, 0), (2, 1, 1), (2, 0, 0)])
def test_steps_in_backward_follow_torch_through_a_checkpoint(accumulate, calls_step, is_lazy):
    ours, theirs = twins(language_model(["checkpoint"]).double(), 8 * is_lazy)
    start, batches = copy.deepcopy(theirs), torch.randint(WORDS, (4, 1, 3))
    reference, saved = torch.optim.AdamW(theirs.parameters(), **OPTIONS), None
    for _ in range(2):
        optimizer = symopt.torch.AdamW(ours.parameters(), **OPTIONS)
        with step_in_backward(optimizer, accumulate):
            if saved:
                optimizer.load_state_dict(saved)
            train(ours, optimizer, batches, accumulate, calls_step)
            assert all(p.grad is None for p in ours.parameters())
            saved = optimizer.state_dict()
        train(theirs, reference, batches, accumulate)
        assert_same_change(ours, theirs, start)
    for model, each in (ours, optimizer), (theirs, reference):  # and once the handle is removed
        train(model, each, batches)
    assert_same_change(ours, theirs, start)


def test_a_rule_has_one_step_count_whichever_tensors_have_gradients():
    start = nn.ModuleList(nn.Linear(3, 3, bias=False) for _ in range(3)).double()
    x, runs = torch.randn(2, 3).double(), []
    for in_backward in True, False:
        model, ema = copy.deepcopy(start), so.EMA(0.5)
        adam = so.Adam(lr=lambda step: 0.1 / (1 + step), eps=1e-3)
        adam.configure(["0", "2"], lr_mult=0.5)
        model[2].requires_grad_(False)
        optimizer = symopt.torch.Optimizer(model.parameters(), so.chain(adam, ema))
        if in_backward:
            step_in_backward(optimizer)
        for number, used in enumerate([[0], [0, 1], [1], [0, 1, 2], [2], [0, 1]]):
            model[2].requires_grad_(number >= 3)
            sum(model[k](x).sin().sum() for k in used).backward()
            optimizer.step()
            optimizer.zero_grad()
            if number == 3:
                with ema.apply(optimizer):
                    averaged = copy.deepcopy(model)
        assert {int(entry["global_step"]) for entry in optimizer.state.values()} == {6}
        runs.append((model, averaged))
    for ours, theirs in zip(*runs, strict=True):
        assert_same_change(ours, theirs, start)


def test_what_cannot_step_in_backward_is_refused():
    model = nn.Linear(2, 2)
    make = partial(symopt.torch.Optimizer, list(model.parameters()))
    for stage in so.ClipByGlobalNorm(1.0), so.SkipNonFinite():
        with pytest.raises(so.SettingError, match=f"{type(stage).__name__} needs all gradients"):
            step_in_backward(make(so.chain(stage, so.SGD(0.1))))
    group = {"params": list(model.parameters()), "transforms": [so.ClipByGlobalNorm(1.0)]}
    with pytest.raises(so.SettingError, match="needs all gradients"):
        step_in_backward(symopt.torch.Optimizer([group], so.SGD(0.1)))
    with pytest.raises(so.SettingError, match=r"symopt\.torch, not torch"):
        step_in_backward(torch.optim.SGD(model.parameters()))
    with pytest.raises(so.SettingError, match="accumulate"):
        step_in_backward(make(so.SGD(0.1)), 0)
    step_in_backward(optimizer := make(so.SGD(0.1)))
    with pytest.raises(so.SettingError, match="already"):
        step_in_backward(optimizer)
    for _ in range(2):
        model(torch.ones(2)).sum().backward()
    with pytest.raises(so.StructureError, match="more than once"):
        optimizer.step()
