"""The wrappers that people use, from their own packages, over our classes and over torch's."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler, swa_utils
from torch.optim.optimizer import register_optimizer_step_post_hook

import symopt as so
import symopt.torch
from tests.closeness import assert_same_change
from tests.torch_front.test_dropins import through_a_file


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double()


def loss_of(model, step):
    data = torch.randn(5, 3, generator=torch.Generator().manual_seed(step), dtype=torch.float64)
    return model(data).square().mean()


def backward(model, step):
    model.zero_grad()
    loss_of(model, step).backward()


def assert_same_under_both(run):
    ours, theirs = (
        list(run(module, network()).parameters()) for module in (symopt.torch, torch.optim)
    )
    assert_same_change(ours, theirs, list(network().parameters()), tolerance=1e-9)


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_sam_with_a_resume(name):
    from pytorch_optimizer import SAM

    def run(module, model):
        options = {"lr": 0.1} | ({"momentum": 0.9} if name == "SGD" else {})
        sam = SAM(model.parameters(), getattr(module, name), **options)
        for step in range(6):
            if step == 3:
                saved = through_a_file(sam.state_dict())
                sam = SAM(model.parameters(), getattr(module, name), **options)
                sam.load_state_dict(saved)
            backward(model, step)
            sam.step(lambda step=step: loss_of(model, step).backward())
        return model

    assert_same_under_both(run)


def test_sam_resumes_8bit_state_though_it_casts_the_codes():
    from pytorch_optimizer import SAM

    def start():
        w = torch.zeros(64, 64, requires_grad=True)
        return w, SAM([w], symopt.torch.AdamW, state_dtype="8bit", device="numpy")

    def step(w, sam):
        w.grad = torch.linspace(-1, 1, 4096).view(64, 64)
        sam.step(lambda: (w * torch.arange(64)).sum().backward())

    (w, sam), (twin, resumed) = start(), start()
    step(w, sam)
    twin.data.copy_(w)
    resumed.load_state_dict(through_a_file(sam.state_dict()))
    resumed.state[twin]["storage/draws"] = sam.state[w]["storage/draws"].clone()  # cast too
    step(w, sam)
    step(twin, resumed)
    assert torch.equal(w, twin)


@pytest.mark.parametrize("pullback", ["none", "reset", "pullback"])
def test_lookahead_with_a_resume(pullback):
    from pytorch_optimizer import Lookahead

    def run(module, model):
        def start():
            inner = module.SGD(model.parameters(), 0.1, momentum=0.9)
            return Lookahead(inner, k=2, pullback_momentum=pullback)

        optimizer = start()
        for step in range(7):
            if step == 3:
                saved, optimizer = copy.deepcopy(optimizer.state_dict()), start()
                optimizer.load_state_dict(saved)
            backward(model, step)
            optimizer.step()
        return model

    assert_same_under_both(run)


def test_accelerate_with_accumulation_clipping_and_a_resume(tmp_path):
    from accelerate import Accelerator

    def run(module, model):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        optimizer = module.AdamW(model.parameters(), 0.1)
        scheduler = lr_scheduler.StepLR(optimizer, 1, 0.8)
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
        for step in range(10):
            if step in (4, 8):  # the steps between these are undone
                (accelerator.save_state if step == 4 else accelerator.load_state)(tmp_path)
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, step))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        return model

    assert_same_under_both(run)


SCHEDULERS = {
    "below zero": lambda o: lr_scheduler.LambdaLR(o, lambda t: 1 - t / 3),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, 0.01, [0.1, 0.2], 2),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.1, 9),
    "restarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 2),
    "sequence": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.PolynomialLR(o, 3)], [2]
    ),
    "swa": lambda o: swa_utils.SWALR(o, 0.02, anneal_epochs=3),
}


@pytest.mark.parametrize("kind", SCHEDULERS)
@pytest.mark.parametrize("is_generic", [False, True])
def test_schedulers_and_weight_averaging(kind, is_generic):
    def run(module, model):
        groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.2}]
        if is_generic and module is symopt.torch:
            optimizer = module.Optimizer(groups, so.AdamW(0.1))
        else:
            optimizer = module.AdamW(groups, 0.1)
        scheduler, average = SCHEDULERS[kind](optimizer), swa_utils.AveragedModel(model)
        for step in range(7):
            backward(model, step)
            optimizer.step()
            scheduler.step()
            average.update_parameters(model)
        return average

    assert_same_under_both(run)


def test_one_optimizer_for_each_parameter_in_backward_hooks():
    def run(module, model):
        optimizers = {param: module.AdamW([param], 0.1) for param in model.parameters()}

        def step(param):
            optimizers[param].step()
            optimizers[param].zero_grad()

        for param in optimizers:
            param.register_post_accumulate_grad_hook(step)
        for number in range(4):
            loss_of(model, number).backward()
        assert all(param.grad is None for param in optimizers)
        return model

    assert_same_under_both(run)


def test_a_step_inside_a_compiled_function():
    def run(module, model):
        optimizer = module.AdamW(model.parameters(), 0.1)
        step = lambda: optimizer.step()  # noqa: E731
        step = torch.compile(step, backend="eager") if module is symopt.torch else step
        for number in range(3):
            backward(model, number)
            step()
        return model

    assert_same_under_both(run)


def test_global_hooks_run_and_a_large_step_is_labelled():
    w, calls = torch.zeros(1 << 20), []
    for param in (torch.zeros(1), w):
        optimizer, param.grad = symopt.torch.SGD([param], 0.5), torch.ones_like(param)
        optimizer.step()
        with register_optimizer_step_post_hook(lambda *_: calls.append(1)):
            optimizer.step()
    assert len(calls) == 2
    with torch.autograd.profiler.profile() as profile:
        optimizer.step()
    assert "Optimizer.step#SGD.step" in [event.name for event in profile.function_events]
