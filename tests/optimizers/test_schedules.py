"""Schedules and the global step."""

import numpy as np
import pytest
import sympy

import symopt as so
from tests.optimizers.driver import Many, Trainer, assert_near

n = sympy.Symbol("n", real=True)


def schedules():
    import optax

    return {
        "step": (so.StepDecay(2, 3, 0.5), optax.exponential_decay(2, 3, 0.5, staircase=True)),
        "exponential": (so.ExponentialDecay(2, 0.5, 3), optax.exponential_decay(2, 3, 0.5)),
        "polynomial": (so.PolynomialDecay(2, 8, 0.5, 2), optax.polynomial_schedule(2, 0.5, 2, 8)),
        "cosine": (so.CosineDecay(2, 8, 0.5), optax.cosine_decay_schedule(2, 8, 0.25)),
        "warmup": (so.Warmup(2, 4, 0.5), optax.linear_schedule(0.5, 2, 4)),
        "no warmup": (so.Warmup(2, 0), lambda step: 2),
        "warmup, cosine": (
            so.Warmup(so.CosineDecay(2, 6), 3),
            optax.warmup_cosine_decay_schedule(0, 2, 3, 9),
        ),
        "python": (lambda step: [3, 1][step % 2], lambda step: 1 if step % 2 else 3),
        "warmup, python": (so.Warmup(lambda step: 2 + step, 2), lambda step: step),
        "sympy": (
            sympy.Piecewise((n / 4, n < 4), (2 / sympy.sqrt(n), True)),
            lambda step: step / 4 if step < 4 else 2 / step**0.5,
        ),
        "constant": (sympy.sqrt(2), lambda step: 2**0.5),
    }


def test_every_kind_of_schedule_gives_the_rate_of_each_step(backend):
    cases = schedules()
    many = Many({name: so.SGD(ours) for name, (ours, _) in cases.items()}, np.zeros(1), backend)
    for step in range(12):
        many.step(-np.ones(1))
        for name, (_, reference) in cases.items():
            assert_near(many[name], [reference(step)], 1e-6, f"{name} at {step}")
            many.runtime.write(name, [0.0])


def test_a_ready_schedule_can_be_called():
    assert [so.Warmup(so.StepDecay(8, 2, 0.5), 2)(step) for step in range(5)] == [0, 4, 8, 8, 4]


def test_momentum_and_one_beta_follow_schedules_as_in_torch():
    import torch

    def rising(step):
        return 0.5 + step / 20

    cases = [
        (so.SGD(0.1, momentum=rising), "SGD", lambda step: {"momentum": rising(step)}),
        (so.Adam(0.1, betas=(0.5 + n / 20, 0.8)), "Adam", lambda s: {"betas": (rising(s), 0.8)}),
    ]
    for optimizer, name, values in cases:
        trainer, parameter = Trainer(optimizer, {"w": [1]}), torch.ones(1, dtype=torch.float64)
        reference = getattr(torch.optim, name)([parameter], 0.1)
        for step, grad in enumerate([1.0, -2, 0.5, 3, 1]):
            reference.param_groups[0].update(values(step))
            parameter.grad = torch.full_like(parameter, grad)
            reference.step()
            trainer.step(w=[grad])
        assert_near(trainer["w"], parameter)


def test_transforms_and_multipliers_follow_schedules():
    optimizer = so.chain(so.ClipByValue(n + 1), so.SGD(1))
    optimizer.configure("w", lr_mult=10**n)
    trainer = Trainer(optimizer, {"w": [0]})
    for _ in range(3):
        trainer.step(w=[-9])
    assert_near(trainer["w"], [321])


def test_the_global_step_can_be_read_and_set(backend):
    optimizer = so.SGD(lambda step: step)
    trainer = Trainer(optimizer, {"a": [0], "b": [0]}, backend)
    step = optimizer.global_step(trainer.graph)
    trainer.step(a=[-1], b=[-1])
    assert trainer[step] == 1
    trainer.runtime.write(step, 2**40)
    trainer.step(a=[-1])
    assert (trainer["a"], trainer[step]) == (2**40, 2**40 + 1)


def test_the_global_step_can_be_a_variable_of_the_user():
    graph = so.Graph()
    step = graph.variable(5, "clock")
    optimizer = so.chain(so.L2(0), so.SGD(n, step_variable=step))
    trainer = Trainer(optimizer, {"w": [0]}, graph=graph)
    trainer.step(w=[-1])
    assert (trainer["w"], trainer["clock"]) == (5, 6)
    assert "clock' = clock + 1" in str(optimizer.equations())
    with pytest.raises(so.GraphError, match="integer scalar"):
        Trainer(so.SGD(step_variable="w"), {"w": [0]})


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (1 - 2 * n, r"scheduled Adam\.lr must be in \[0, inf\), but is -1"),
        (1 / (1 - n), "but is inf"),
        (lambda step: [1, None][step], "must return a number"),
        (lambda step: [1, np.nan][step], "but is nan"),
    ],
)
def test_a_bad_scheduled_value_is_refused_and_changes_nothing(backend, schedule, message):
    trainer = Trainer(so.Adam(schedule), {"w": [0]}, backend)
    trainer.step(w=[1])
    before = trainer.snapshot()
    with pytest.raises(so.SettingError, match=message):
        trainer.step(w=[1])
    assert trainer.snapshot() == before


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: so.CosineDecay(1, 0), "steps must be positive"),
        (lambda: so.Warmup(1, -1), "steps must not be negative"),
        (lambda: so.StepDecay(1, 2, np.nan), "factor must be a finite number"),
        (lambda: so.Warmup("cosine", 3), "then must be a number or a schedule"),
        (lambda: so.SGD(n * sympy.Symbol("m")), "one symbol"),
        (lambda: so.SGD(sympy.gamma(n)), "gamma is not supported"),
        (lambda: so.SGD(sympy.asin(2)), "asin is not supported"),
        (lambda: so.SGD((-2) ** sympy.pi), "complex"),
    ],
)
def test_a_bad_schedule_is_refused_when_set(make, message):
    with pytest.raises(so.SettingError, match=message):
        make()
