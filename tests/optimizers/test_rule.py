"""`so.Rule`, beyond the two that are in the table."""

import numpy as np
import pytest
import sympy

import symopt as so
from symopt.symbolic import functions as f
from tests.optimizers.driver import Trainer, assert_near
from tests.optimizers.table import TABLE

w, g, m, v, d, t, lr, b = sympy.symbols("w g m v d t lr b", real=True)


def rule(*steps, **arguments):
    return so.Rule(weight=w, grad=g, steps=steps, **arguments)


def test_a_rule_costs_what_the_built_in_does():
    def cost(optimizer):
        graph = so.Graph()
        update = optimizer.make(graph.zeros(10**6), graph.input(10**6), graph)
        return so.lower(graph, [update], target="cpu").cost

    ours, built_in = cost(TABLE["sympy_adam"].make()), cost(so.AdamW())
    assert ours.flops <= built_in.flops
    assert ours.bytes_read == pytest.approx(built_in.bytes_read, abs=100)


def test_hyperparameters_are_live_attributes_with_the_ranges_that_sympy_assumes():
    rate = sympy.Symbol("rate", positive=True)
    optimizer = rule((w, w - rate * g * t), hyper={rate: 1}, count=t)
    trainer = Trainer(optimizer, {"w": [0]})
    trainer.step(w=[1])
    optimizer.rate = 10
    trainer.step(w=[1])
    assert trainer["w"] == -21
    with pytest.raises(so.SettingError, match="rate must be in"):
        optimizer.rate = 0


def test_a_name_is_a_rounding_barrier(backend):
    y, total = sympy.symbols("y total", real=True)
    steps = (y, g - m), (total, w + y), (d, total - w), (m, d - y), (w, total)
    trainer = Trainer(rule(*steps, state={m: 0}), {"w": np.ones(1, np.float32)}, backend)
    for _ in range(200):
        trainer.step(w=np.float32([1e-8]))
    assert trainer["w"] == np.float32(1 + 2e-6)


def test_reductions_over_rows_and_all_tensors_and_temporaries(backend):
    steps = (v, v + f.row_mean(g**2)), (d, f.global_norm(g)), (w, w - v * g / d)
    optimizer = rule(*steps, state={v: so.State(1, per="row")})
    weights = {"a": np.zeros((2, 2)), "b": np.zeros((1, 2))}
    trainer = Trainer(optimizer, weights, backend, outputs=["d of a"])
    assert trainer.step(a=[[1, 1], [3, 3]], b=[[2, 1]]) == [5]
    assert_near(trainer["a"], [[-0.4, -0.4], [-6, -6]])
    assert_near(trainer["b"], [[-1.4, -0.7]])


@pytest.mark.parametrize("state_dtype", ["float32", "bfloat16", "8bit"])
def test_state_can_start_from_an_expression_at_the_first_step_of_each_row(state_dtype):
    steps = (m, b * m + (1 - b) * g), (w, w - m)
    optimizer = rule(*steps, state={m: 2 * g}, hyper={b: 0.5}, state_dtype=state_dtype)
    trainer = Trainer(optimizer, {"w": np.zeros((3, 2048), np.float32)}, sparse="w")
    for row in (0, 1):
        trainer.step(w=so.SparseRows(np.array([0, row]), np.full((2, 2048), 2, np.float32)))
    assert_near(trainer["w"], np.repeat([[-10], [-3], [0]], 2048, axis=1))


def test_state_can_start_from_the_weight():
    trainer = Trainer(rule((w, w - g + (m - w) / 2), (m, m), state={m: w}), {"w": [4]})
    for _ in range(2):
        trainer.step(w=[2])
    assert trainer["w"] == 1


@pytest.mark.parametrize(
    ("update", "options", "kind"),
    [
        (b * m + (1 - b) * g, {}, "signed"),
        (0.9 * m + sympy.sign(g), {}, "signed"),
        (b * m + (1 - b) * g**2, {}, "square"),
        (b * m + abs(d), {}, "square"),
        (m + g**2, {}, "exact"),
        (b * m + (1 - b) * w, {}, "exact"),
        (b * m + d, {}, "exact"),
        (b * m + g**2 / f.size(g), {}, "exact"),
        (b * m + g**2 - 1, {}, "exact"),
        (b * m + g**2, {"initial": -1}, "exact"),
        (b * m + t * g**2, {"t": -1}, "exact"),
        (sympy.Max(b * m, abs(g)), {}, "exact"),
    ],
    ids=str,
)
def test_state_is_narrowed_only_where_that_is_known_to_be_safe(update, options, kind):
    steps = (d, g**2), (m, update), (w, w - m)
    state, hyper = {m: options.get("initial", 0)}, {b: 0.9, t: options.get("t", 1)}
    graph = Trainer(rule(*steps, state=state, hyper=hyper), {"w": [0]}).graph
    assert graph.lookup("w/rule/m").tensor.kind == kind


def test_states_that_cancel_are_not_narrowed():
    means = (m, b * m + (1 - b) * g), (v, b * v + (1 - b) * g**2), (d, m**2)
    for root, kinds in ((v - d, ["exact", "exact"]), (v + d, ["signed", "square"])):
        optimizer = rule(*means, (w, w - m / sympy.sqrt(root)), state={m: 0, v: 0}, hyper={b: 0.9})
        graph = Trainer(optimizer, {"w": [0]}).graph
        assert [graph.lookup(f"w/rule/{name}").tensor.kind for name in "mv"] == kinds


@pytest.mark.parametrize(
    ("steps", "arguments", "message"),
    [
        ([(w, sympy.gamma(g))], {}, "gamma is not supported"),
        ([(w, w - lr * g)], {}, "uses lr"),
        ([(w, w - d), (d, g)], {}, "uses d"),
        ([(d, g)], {}, "No step of the rule assigns w"),
        ([(w, g)], {"state": {m: 0}}, "No step of the rule assigns m"),
        ([(lr, g), (w, g)], {"hyper": {lr: 1}}, "cannot assign lr"),
        ([(w, g)], {"hyper": {"lr": 1}}, "must be a sympy symbol"),
        ([(w, g)], {"hyper": {sympy.Symbol("make"): 1}}, "symopt uses it"),
        ([(w, g)], {"hyper": {sympy.Symbol("w"): 1}}, "two uses for 'w'"),
        ([(w, w - sympy.Symbol("g"))], {}, "another symbol of that name"),
        ([(sympy.Symbol("u", positive=True), g), (w, g)], {}, "assume nothing"),
        ([w - g], {}, "pair"),
        ([(m, g), (w, m)], {"state": [m]}, "`state` maps symbols to their first values"),
        ([(w, lr * g)], {"hyper": lr}, "`hyper` maps symbols to their first values"),
    ],
)
def test_a_wrong_rule_is_refused_when_it_is_written(steps, arguments, message):
    with pytest.raises(so.SymoptError, match=message):
        rule(*steps, **arguments)
