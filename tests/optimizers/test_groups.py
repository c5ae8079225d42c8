"""`configure`."""

import numpy as np
import pytest

import symopt as so
from tests.optimizers.driver import Trainer, assert_near
from tests.optimizers.table import TABLE


def changes(optimizer, names="ab", weight=2, grad=3):
    trainer = Trainer(optimizer, {name: [weight] for name in names})
    trainer.step(**{name: [grad] for name in names})
    return [weight - trainer[name].item() for name in names]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({}, 4.5),
        ({"lr_mult": 2}, 9),
        ({"lr": 0.5, "lr_mult": 4}, 9),
        ({"decay_mult": 0}, 3),
        ({"decay_mult": 0.5}, 4),
        ({"weight_decay": 0}, 3.5),
        ({"maximize": True}, -1),
        ({"frozen": True}, 0),
        ({"regularizer": None}, 4),
        ({"regularizer": so.L1(0.25)}, 4.25),
        ({"constraint": None}, 5),
        ({"constraint": so.ClipByValue(1)}, 2),
        ({"transforms": []}, 4),
        ({"transforms": [so.ClipByValue(1), so.L2(2)]}, 6),
    ],
)
def test_a_group_changes_its_weights_alone(values, expected):
    # Alone: clip(3 + 0.5 * 2, 3.5) + 0.5 * 2.
    optimizer = so.chain(so.L2(0.5), so.ClipByValue(3.5), so.SGD(1, weight_decay=0.5))
    optimizer.configure("b", **values)
    assert_near(changes(optimizer), [4.5, expected])


@pytest.mark.parametrize("name", TABLE)
def test_a_multiplier_is_the_same_as_another_rate(name):
    optimizer = TABLE[name].make(lr=0.05)
    optimizer.configure("b", lr_mult=4)
    expected = [changes(TABLE[name].make(lr=lr), "a")[0] for lr in (0.05, 0.2)]
    assert_near(changes(optimizer), expected)


def test_later_groups_take_precedence_for_what_they_set():
    optimizer = so.SGD(1)
    optimizer.configure(["a", "b"], lr=2, weight_decay=1)
    optimizer.configure("b", lr=3)
    assert changes(optimizer, "abc") == [10, 15, 3]


def test_groups_with_other_structures_and_live_values(backend):
    optimizer = so.SGD(1)
    group = optimizer.configure("b", momentum=0.5, lr_mult=1)
    trainer = Trainer(optimizer, {"a": [0], "b": [0]}, backend)
    trainer.step(a=[1], b=[1])
    optimizer.lr, group.lr_mult, group.momentum = 2, 3, 0.25
    trainer.step(a=[1], b=[1])
    assert (trainer["a"], trainer["b"], group.lr) == (-3, -8.5, 2)
    assert "a/sgd/momentum_buffer" not in trainer.graph.variables


@pytest.mark.parametrize(
    "change",
    [
        lambda optimizer, group: optimizer.configure("w", lr=5),
        lambda optimizer, group: setattr(group, "weight_decay", 1),
        lambda optimizer, group: setattr(group, "frozen", True),
        lambda optimizer, group: delattr(group, "lr"),
    ],
)
def test_a_change_that_a_compiled_step_cannot_follow_is_never_ignored(change):
    optimizer = so.SGD(1)
    group = optimizer.configure("w", lr=2, frozen=False)
    trainer = Trainer(optimizer, {"w": [0]})
    change(optimizer, group)
    with pytest.raises(so.StructureError):
        trainer.step(w=[1])


def test_a_frozen_weight_has_no_state_and_no_part_in_the_norm():
    optimizer = so.chain(so.SkipNonFinite(), so.ClipByGlobalNorm(1), so.Adam(), so.EMA())
    optimizer.configure("b", frozen=True)
    trainer = Trainer(optimizer, {"a": [0], "b": [7]}, outputs=["grad_norm"])
    assert trainer.step(a=[3], b=[np.nan]) == [3]
    with optimizer.apply(trainer.runtime):
        assert trainer["b"] == 7
    assert not [name for name in trainer.graph.variables if name.startswith("b/")]


def test_own_transforms_keep_those_of_the_whole_step():
    optimizer = so.chain(so.Unscale(2), so.L2(1), so.SGD(1))
    optimizer.configure("b", transforms=None)
    assert changes(optimizer) == [3.5, 1.5]
    with pytest.raises(so.SettingError, match="whole step"):
        optimizer.configure("a", transforms=[so.SkipNonFinite()])


def test_a_constraint_that_groups_share_takes_one_norm():
    optimizer, clip = so.SGD(1), so.ClipByGlobalNorm(1, eps=0)
    optimizer.configure("a", constraint=clip)
    optimizer.configure("b", constraint=clip)
    for each in (optimizer, so.create(optimizer.config())):
        assert_near(changes(each, "abc"), [0.5**0.5, 0.5**0.5, 3])


def test_weights_are_given_by_node_or_name_and_a_misspelt_one_is_refused():
    graph, optimizer = so.Graph(), so.SGD()
    bias = graph.zeros(1, name="bias")
    assert optimizer.configure([bias, "bias", "biass"], lr=1).weights == ("bias", "biass")
    update = optimizer.make(bias, graph.input(1), graph)
    with pytest.raises(so.SettingError, match="Did you mean 'bias'"):
        so.Runtime(graph, "numpy").compile([update])
    with pytest.raises(so.SettingError, match="Did you mean 'lr_mult'"):
        optimizer.configure(bias, lrmult=2)
    with pytest.raises(so.SettingError, match="must be a regularizer"):
        optimizer.configure(bias, regularizer=so.ClipByValue(1))
