"""`symopt.torch.Optimizer`, which runs any symopt optimizer."""

import copy
import io

import pytest
import sympy
import torch
from torch import nn

import symopt as so
import symopt.torch
from tests.closeness import assert_same_change


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))


def close(actual, expected):
    assert_same_change(actual, expected, list(network().parameters()), steps=5)


def train(model, optimizer, steps, before=lambda: None, after=lambda: None):
    for step in steps:
        optimizer.zero_grad()
        model(
            torch.randn(5, 3, generator=torch.Generator().manual_seed(step))
        ).square().sum().backward()
        before()
        optimizer.step()
        after()
    return list(model.parameters())


def test_a_chain_matches_torchs_clipping_scheduler_and_average():
    ours, theirs, ema = network(), network(), so.EMA(0.5)
    rule = so.chain(so.ClipByGlobalNorm(0.1), so.AdamW(0.1), ema)
    optimizer = symopt.torch.Optimizer(ours.parameters(), rule)
    reference = torch.optim.AdamW(theirs.parameters(), 0.1)
    ours_next, theirs_next = (
        torch.optim.lr_scheduler.OneCycleLR(each, 0.1, 9).step for each in (optimizer, reference)
    )
    utilities, norms = torch.optim.swa_utils, []
    average = utilities.AveragedModel(theirs, multi_avg_fn=utilities.get_ema_multi_avg_fn(0.5))
    expected = train(
        theirs,
        reference,
        range(5),
        lambda: norms.append(nn.utils.clip_grad_norm_(theirs.parameters(), 0.1).item()),
        lambda: (theirs_next(), average.update_parameters(theirs)),
    )
    weights = train(ours, optimizer, range(5), after=ours_next)
    with ema.apply(optimizer):
        close(weights, list(average.parameters()))
        ours.share_memory()
    close(weights, expected)
    assert optimizer.report["grad_norm"] == pytest.approx(norms[-1], rel=1e-5)
    assert not rule.groups


def lion():
    w, g, m, lr = sympy.symbols("w g m lr", real=True)
    steps = [(w, w - lr * sympy.sign(m + g)), (m, (m + g) / 2)]
    return so.Rule(weight=w, grad=g, state={m: 0}, hyper={lr: so.Warmup(0.1, 5)}, steps=steps)


@pytest.mark.parametrize(
    "make", [lion, lambda: so.chain(so.SGD(so.Warmup(0.1, 5), momentum=0.5), so.EMA())]
)
def test_schedules_resume_from_a_state_dict_or_a_copy(make):
    model, file = network(), io.BytesIO()
    optimizer = symopt.torch.Optimizer(model.named_parameters(), make(), device="numpy")
    train(model, optimizer, range(2))
    torch.save(optimizer.state_dict(), file)
    twin = copy.deepcopy(model)
    loaded = symopt.torch.Optimizer(twin.parameters(), make(), device="numpy")
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    others = [(twin, loaded), copy.deepcopy((model, optimizer))]
    expected = train(model, optimizer, range(2, 4))
    for other in others:
        torch.testing.assert_close(train(*other, range(2, 4)), expected, rtol=0, atol=0)


def test_groups_and_the_rule_itself_can_both_be_changed():
    a, b, c = (torch.zeros(1) for _ in range(3))
    rule = so.SGD(1.0)
    groups = [{"params": [("a", a), ("b", b)], "lr_mult": 2}, {"params": [("c", c)], "lr": 3}]
    optimizer = symopt.torch.Optimizer(groups, rule)

    def moves():
        for param in (a, b, c):
            param.zero_().grad = -torch.ones(1)
        optimizer.step()
        return [a.item(), b.item(), c.item()]

    assert moves() == [2, 2, 3]
    rule.lr = 0.5
    assert moves() == [1, 1, 3]
    rule.configure("b", frozen=True)
    assert moves() == moves() == [1, 0, 3]
    del optimizer.param_groups[0]["lr_mult"]
    optimizer.param_groups[1]["transforms"] = [so.ClipByValue(0.5)]
    assert moves() == moves() == [0.5, 0, 1.5]
    optimizer.param_groups[1]["lr"] = float("nan")
    with pytest.raises(so.SettingError, match="lr of the group of 'c'"):
        moves()


def test_a_subclass_may_read_its_own_options():
    class Signs(so.Optimizer):
        signs = so.Option(False)

        def make(self, weight, grad, graph):
            direction = so.sign(grad) if self.signs else grad
            return graph.update(weight, weight - self.hyper(weight, graph).lr * direction)

    w, rule = torch.zeros(1), Signs(1.0)
    optimizer, w.grad = symopt.torch.Optimizer([w], rule, device="numpy"), torch.full((1,), 4.0)
    optimizer.step()
    optimizer.param_groups[0].update(signs=True, lr=0.5)
    optimizer.step()
    assert (w, rule.signs, rule.lr) == (-4.5, False, 1)


def test_schedule_free_is_reached_through_the_rule():
    model, rule = network(), so.ScheduleFreeAdamW(0.1)
    optimizer = symopt.torch.Optimizer(model.parameters(), rule, device="numpy")
    weights = train(model, optimizer, range(3))
    trained = copy.deepcopy(weights)
    rule.eval(optimizer)
    assert not torch.equal(weights[0], trained[0])
    rule.train(optimizer)
    torch.testing.assert_close(weights, trained, rtol=0, atol=0)


def test_masks_choose_rows():
    w = torch.zeros(3, 2)
    optimizer, w.grad = symopt.torch.Optimizer([w], so.SGD(1.0)), torch.ones(3, 2)
    for masks in (None, None, {w: torch.tensor([True, False, True])}, None):
        optimizer.step(masks=masks)
    assert w[:, 0].tolist() == [-4, -3, -4]
    with pytest.raises(so.InputError, match="not one of the optimizer's parameters"):
        optimizer.step(masks={torch.ones(1): torch.ones(1)})


def test_another_device_gives_the_same_result(backends):
    ours, theirs = network(), network()
    ours[0].weight.data = ours[0].weight.data.t().contiguous().t()
    device = backends["gpu"]["device"]
    optimizer = symopt.torch.Optimizer(
        ours.parameters(), so.AdamW(0.1), device=device, target="gpu"
    )
    expected = train(theirs, torch.optim.AdamW(theirs.parameters(), 0.1), range(3))
    close(train(ours, optimizer, range(3)), expected)


def test_a_step_with_nothing_to_train():
    optimizer = symopt.torch.Optimizer([torch.ones(1)], so.chain(so.ClipByGlobalNorm(1), so.SGD()))
    assert optimizer.step() is None
    assert not optimizer.state


def test_torchs_dtypes_and_devices_stand_for_their_names():
    options = {"state_dtype": torch.bfloat16, "device": torch.device("cpu")}
    for optimizer in (
        symopt.torch.SGD(network().parameters(), **options),
        symopt.torch.Optimizer(network().parameters(), so.SGD(), **options),
    ):
        optimizer.step()
        assert optimizer.state_dict()["param_groups"][0]["state_dtype"] == "bfloat16"


def test_a_rule_and_a_drop_in_are_told_apart():
    with pytest.raises(so.SettingError, match=r"symopt\.torch\.Optimizer\(parameters, rule\)"):
        so.AdamW(network().parameters(), lr=0.1)
    with pytest.raises(AttributeError, match=r"Optimizer\(parameters, symopt\.Lion"):
        symopt.torch.Lion(network().parameters())


def test_a_group_of_the_rule_can_be_removed_or_replaced():
    weight, rule = nn.Parameter(torch.zeros(1)), so.chain(so.ClipByValue(9), so.SGD(1.0))
    optimizer = symopt.torch.Optimizer([("w", weight)], rule, device="numpy")
    weight.grad = torch.ones(1)
    rule.configure("W", lr_mult=2)
    with pytest.raises(so.SettingError, match=r"del rule\.groups\[-1\]"):
        optimizer.step()
    for multiplier in (2, 4):
        del rule.groups[-1]
        rule.configure("w", lr_mult=multiplier)
        optimizer.step()
    assert weight.item() == -6
