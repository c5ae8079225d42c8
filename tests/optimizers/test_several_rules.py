"""Several rules in one optimizer, and rules that wrap a rule. torch.optim is the reference."""

import copy
import io
import json

import numpy as np
import pytest
import torch

import symopt as so
import symopt.torch
from tests.closeness import assert_same_change

SHAPES = {"table": (6, 3), "kernel": (4, 5), "bias": (5,)}
RANDOM = np.random.default_rng(0)
START, *STEPS = (
    {name: RANDOM.normal(size=shape).astype("float32") for name, shape in SHAPES.items()}
    for _ in range(7)
)


class Damped(so.Wrapper):
    """Goes part of the way that the inner rule would go."""

    share = so.Hyper(0.5)

    def make(self, weight, grad, graph):
        new = self.inner.make(weight, grad, graph)
        return graph.update(new, weight + self.hyper(weight, graph).share * (new - weight))


def parameters():
    return {name: torch.tensor(value, requires_grad=True) for name, value in START.items()}


def give(params, grads):
    for name, param in params.items():
        param.grad = torch.tensor(grads[name])


def reference(factor, share=1.0, **keywords):
    """Two optimizers of torch's with one clip, and both rates times `factor(step)`."""
    params = parameters()
    adagrad = torch.optim.Adagrad([params["table"]], 0.5, **keywords)
    groups = [{"params": [params["kernel"]]}, {"params": [params["bias"]], "weight_decay": 0}]
    optimizers = [adagrad, torch.optim.AdamW(groups, 0.1, weight_decay=0.2, **keywords)]
    schedulers = [torch.optim.lr_scheduler.LambdaLR(each, factor) for each in optimizers]
    for grads in STEPS:
        give(params, grads)
        torch.nn.utils.clip_grad_norm_(params.values(), 2.0)
        before = copy.deepcopy(params)
        for each in optimizers + schedulers:
            each.step()
        for name, param in params.items():
            param.data = before[name].data.lerp(param.data, share)
    return params


def mixed(wrap=lambda rule: rule, **keywords):
    adamw = so.AdamW(so.ExponentialDecay(0.1, 0.8), weight_decay=0.2, **keywords)
    adamw.configure(["table"], eps=5.0)  # made for AdamW, so Adagrad does not take it
    adamw.configure(["table"], optimizer=so.Adagrad(so.ExponentialDecay(0.5, 0.8)))
    optimizer = so.chain(so.ClipByGlobalNorm(2.0), wrap(adamw))
    optimizer.configure(["bias"], weight_decay=0)
    return optimizer


@pytest.mark.parametrize(("wrap", "share"), [(lambda rule: rule, 1.0), (Damped, 0.5)])
def test_one_step_one_norm_and_one_checkpoint(wrap, share, tmp_path):
    weights = copy.deepcopy(START)
    stepper = so.bind(mixed(wrap, maximize=True), weights)
    for number, grads in enumerate(STEPS):
        if number == 3:
            stepper.save(tmp_path / "saved")
            config = json.loads(json.dumps(stepper.optimizer.config()))
            stepper = so.bind(so.create(config), weights)
            stepper.load(tmp_path / "saved")
            assert stepper.optimizer.config() == config
        stepper.step(grads)
    expected = reference(lambda step: 0.8**step, share, maximize=True)
    assert_same_change(weights, expected, START, steps=12)
    assert "table/adagrad/sum" in stepper.graph.variables
    assert "table/adamw/exp_avg" not in stepper.graph.variables


def test_values_reach_the_rule_of_a_group_without_a_new_step():
    weights = {"a": np.zeros(1), "b": np.zeros(1), "c": np.zeros(1)}
    optimizer, other = so.Adam(0.0), so.SGD(1.0)
    group = optimizer.configure(["a", "b"], optimizer=other, nesterov=False, lr_mult=2)
    other.configure("b", lr=10)
    stepper = so.bind(optimizer, weights)
    ones = dict.fromkeys(weights, np.ones(1))
    stepper.step(ones)
    graph, other.lr = stepper.graph, 3
    stepper.step(ones)
    assert stepper.graph is graph and group.lr == 3
    assert [w.item() for w in weights.values()] == [-8, -40, 0]
    del group.nesterov
    group.optimizer = None
    stepper.step(ones)
    assert [w.item() for w in weights.values()] == [-8, -40, 0]


@pytest.mark.parametrize(("wrap", "share"), [(lambda rule: rule, 1.0), (Damped, 0.5)])
def test_a_torch_scheduler_drives_every_group_and_state_dict_resumes(wrap, share):
    params = parameters()

    def make():
        groups = [
            {"params": [params["table"]], "optimizer": wrap(so.Adagrad(0.5))},
            {"params": [params["kernel"]]},
            {"params": [params["bias"]], "weight_decay": 0},
        ]
        rule = so.chain(so.ClipByGlobalNorm(2.0), wrap(so.AdamW(0.1, weight_decay=0.2)))
        optimizer = symopt.torch.Optimizer(groups, rule)
        return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)

    optimizer, scheduler = make()
    for number, grads in enumerate(STEPS):
        if number == 3:
            torch.save(optimizer.state_dict(), file := io.BytesIO())
            optimizer, scheduler = make()
            optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        give(params, grads)
        optimizer.step()
        scheduler.step()
    assert_same_change(params, reference(lambda step: 0.8**step, share), START, steps=12)
    assert "sum" in optimizer.state[params["table"]]
    assert "exp_avg" in optimizer.state[params["bias"]]


def test_each_rule_under_torch_sets_only_its_own_groups():
    a, b = (torch.zeros(1, requires_grad=True) for _ in range(2))
    main, other = so.SGD(1.0), so.SGD(1.0)
    groups = [{"params": [a], "maximize": True}, {"params": [b], "optimizer": other}]
    optimizer = symopt.torch.Optimizer(groups, main)
    main.lr, other.lr = 2, 5
    a.grad, b.grad = torch.ones(1), torch.ones(1)
    optimizer.step()
    assert (a.item(), b.item()) == (2, -5)
    plain = symopt.torch.Optimizer([{"params": [a]}, {"params": [b]}], main)
    with pytest.raises(so.InputError, match="a rule of its own"):
        plain.load_state_dict(optimizer.state_dict())


def test_refusals():
    optimizer = so.Adam()
    for value, message in [
        (so.chain(so.L2(1), so.SGD()), "one rule, not a chain"),
        (so.SGD, "must be a rule"),
        (Damped(optimizer), "is being configured"),
    ]:
        with pytest.raises(so.SettingError, match=message):
            optimizer.configure("0", optimizer=value)
    with pytest.raises(so.SettingError, match="SGD has no setting 'betas'"):
        optimizer.configure("0", optimizer=so.SGD(), betas=(0.5, 0.5))
    with pytest.raises(so.SettingError, match="both use the name 'share'"):
        Damped(Damped(so.SGD()))
    assert not optimizer.groups
    optimizer.configure("0", optimizer=so.AdEMAMix())
    with pytest.raises(so.SettingError, match="schedulers would not reach"):
        symopt.torch.Optimizer([torch.zeros(1)], optimizer)
    optimizer.configure("0", betas=(0.5, 0.5))
    with pytest.raises(so.SettingError, match=r"3 numbers.*use AdEMAMix"):
        so.bind(optimizer, [np.zeros(1)])
