"""Averages, and swapping them in."""

import numpy as np
import pytest

import symopt as so
from tests.optimizers.driver import Many, Trainer, assert_near
from tests.optimizers.table import TABLE

AVERAGED = {
    "ema": lambda: so.chain(so.SGD(0.1), so.EMA(0.5)),
    "model average": lambda: so.chain(so.SGD(0.1), so.ModelAverage(0.5, 2, 4)),
    "schedule-free": lambda: so.ScheduleFreeAdamW(0.1),
}


def windowed_mean(history, rate, least, most):
    """The mean over the last finished window and the current one."""
    ends = [0, 0]
    for count in range(1, len(history) + 1):
        if count - ends[-1] >= max(least, min(most, int(count * rate))):
            ends.append(count)
    return np.mean(history[ends[-2] :], axis=0)


def test_model_average_keeps_its_windows(backend):
    windows = {"growing": (0.4, 2, 7), "fixed": (0.1, 3, 3), "single": (0, 1, 1)}
    optimizers = {k: so.chain(so.SGD(1), so.ModelAverage(*v)) for k, v in windows.items()}
    many, rng, history = Many(optimizers, np.zeros(3), backend), np.random.default_rng(0), []
    for _ in range(40):
        many.step(rng.standard_normal(3))
        history.append(many["fixed"])
        for name, optimizer in optimizers.items():
            with optimizer.apply(many.runtime):
                assert_near(many[name], windowed_mean(history, *windows[name]), what=name)


@pytest.mark.parametrize("window", [2, 3, 10])
def test_model_average_loses_nothing_when_it_moves_its_sum_aside(window):
    optimizer = so.chain(so.SGD(1), so.ModelAverage(1, window, window))
    trainer = Trainer(optimizer, {"w": [0]})
    for count in range(1, 9):
        if count % 3 == 1:  # the sum is moved aside every 16,384 updates
            trainer.runtime.write("w/modelaverage/num_updates", 16382)
        trainer.step(w=[-1])
        with optimizer.apply(trainer.runtime):
            assert_near(trainer["w"], windowed_mean(range(1, count + 1), 1, window, window))


def test_schedule_free_evaluates_at_the_weighted_mean_of_its_iterates():
    case, rng = TABLE["schedule_free"], np.random.default_rng(0)
    optimizer, initial = so.chain(so.L2(0), case.make()), rng.standard_normal(4)
    trainer, reference = Trainer(optimizer, {"w": initial}), case.reference(initial)
    iterates, votes = [], []
    for t in range(1, 9):
        grad = rng.standard_normal(4)
        trainer.step(w=grad)
        reference.step(grad)
        iterates.append(reference.state["z"])
        votes.append(t**0.5 * min(t / 3, 1) ** 2)
        optimizer.eval(trainer.runtime)
        assert_near(trainer["w"], np.average(iterates, 0, votes))
        optimizer.train(trainer.runtime)
        assert_near(trainer["w"], reference.weight)


@pytest.mark.parametrize("name", AVERAGED)
def test_apply_and_restore_lose_nothing(name):
    optimizer, rng = AVERAGED[name](), np.random.default_rng(0)
    initial = rng.standard_normal(9, np.float32)
    trainer = Trainer(optimizer, {"w": initial})
    optimizer.restore(trainer.runtime)
    with optimizer.apply(trainer.runtime):
        assert (trainer["w"] == initial).all()
    for _ in range(5):
        trainer.step(w=rng.standard_normal(9, np.float32))
    before = trainer.snapshot()

    optimizer.apply(trainer.runtime)
    applied = trainer.snapshot()
    optimizer.apply(trainer.runtime)
    assert trainer.snapshot() == applied != before
    with pytest.raises(so.StructureError, match="restore"):
        trainer.step(w=initial)
    optimizer.restore(trainer.runtime)
    assert trainer.snapshot() == before

    with pytest.raises(KeyError), optimizer.apply(trainer.runtime):
        raise KeyError
    assert trainer.snapshot() == before


def test_leaving_an_inner_block_keeps_the_outer_average():
    fast, slow = so.EMA(0.5), so.EMA(0.75)
    optimizer = so.chain(so.SGD(1), fast, slow)
    trainer = Trainer(optimizer, {"w": [0]})
    trainer.step(w=[0])
    trainer.step(w=[-8])
    with fast.apply(trainer.runtime):
        with slow.apply(trainer.runtime):
            assert trainer["w"] == 2
        assert trainer["w"] == 4
        with fast.apply(trainer.runtime):
            pass
        assert trainer["w"] == 4
    assert trainer["w"] == 8
    with pytest.raises(so.SettingError, match="EMA and EMA"):
        optimizer.apply(trainer.runtime)


def test_an_average_follows_a_weight_that_has_no_gradient():
    trainer = Trainer(so.chain(so.SGD(1), so.EMA(0.5)), {"w": [0]})
    for grad in ([0], [-8], None):
        trainer.step(w=grad)
    assert trainer["w/ema/average"] == 6


def test_apply_needs_the_holder_of_its_weights():
    trainer = Trainer(so.SGD(), {"w": [0]})
    with pytest.raises(so.GraphError, match="averages no weight"):
        so.EMA().apply(trainer.runtime)
    with pytest.raises(so.GraphError, match=r"a stepper or .* not Graph"):
        so.EMA().apply(trainer.graph)
