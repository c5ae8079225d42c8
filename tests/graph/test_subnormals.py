"""When a step may flush subnormal numbers."""

import numpy as np
import pytest

import symopt as so
from symopt.graph.evaluate import evaluate
from symopt.graph.step import select_step
from tests.optimizers.table import TABLE

ORDINARY = [
    *(so.SGD, so.Nesterov, so.Adam, so.AdamW, so.NAdam, so.RAdam, so.Adamax, so.AdEMAMix),
    *(so.Adagrad, so.RMSprop, so.Adadelta, so.ASGD, so.ScheduleFreeAdamW, so.LAMB, so.LARS),
]
VARIANTS = [
    so.Adam(amsgrad=True, weight_decay=0.1, state_dtype="8bit", rounding="kahan"),
    so.Adam(eps_before_correction=True, rounding="master"),
    so.Adamax(eps_on_history=True),
    so.RMSprop(centered=True, momentum=0.9, eps_inside_root=True),
    TABLE["sympy_adam"].make(),
]


def step_of(optimizer, dtype="float32"):
    graph = so.Graph()
    weights = [graph.zeros(shape, dtype) for shape in ((50257, 768), (3,))]
    grads = [graph.input(weight.shape) for weight in weights]
    return select_step(graph, optimizer.make_multiple(weights, grads, graph))


@pytest.mark.parametrize("rule", [cls(0.1) for cls in ORDINARY] + VARIANTS, ids=lambda r: r.stage)
def test_ordinary_settings_may_flush(rule):
    before = [so.SkipNonFinite(), so.ClipByGlobalNorm(1), so.ClipByNorm(1), so.ClipByValue(1)]
    assert step_of(rule).may_flush_subnormals()
    assert step_of(so.chain(*before, rule, so.EMA()), "bfloat16").may_flush_subnormals()


def test_a_model_under_minimize_may_flush():
    graph = so.Graph()
    hidden = so.relu(graph.input((None, 4)) @ graph.zeros((4, 4)))
    logits = so.sigmoid(so.gelu(hidden)) @ graph.zeros((4, 3))
    loss = so.cross_entropy(logits, graph.input((None,), "int64"))
    assert select_step(graph, so.AdamW().minimize(loss), loss).may_flush_subnormals()


def test_the_answer_follows_the_eps_of_every_group():
    optimizer = so.Adam()
    group = optimizer.configure("variable_1", eps=1e-6)
    step = step_of(optimizer)
    assert len(step.flush_floors) == 2
    for owner in (optimizer, group):
        for eps, allowed in ((0, False), (1e-20, False), (1e-15, False), (1e-10, True)):
            owner.eps = eps
            assert step.may_flush_subnormals() == allowed


@pytest.mark.parametrize(
    "rule",
    [
        so.Rprop(),
        so.Lion(),
        so.Adam(cautious=True),
        so.Adam(eps=so.CosineDecay(1e-8, 10)),
        so.ProximalAdagrad(0.1),
        so.chain(so.ClipByGlobalNorm(1e-20, eps=0), so.SGD()),
    ],
    ids=lambda rule: rule.stage,
)
def test_signs_and_bare_divisors_keep_subnormals(rule):
    assert not step_of(rule).may_flush_subnormals()


FORMULAS = [
    (lambda g: g / (abs(g) + 1e-8), True),
    (lambda g: g / so.maximum(so.sqrt(g * g), 1e-8), True),
    (lambda g: so.where(abs(g) < 1e-3, 0, g), True),
    (lambda g: so.log(g * g + 1), True),
    (lambda g: g / so.sqrt(g * g), False),
    (lambda g: g / (so.sqrt(g * g) + 1e-20), False),
    (lambda g: g / (so.sqrt(g * g) * 1e12 + 1e-8), False),
    (lambda g: 1 / (so.sqrt(so.sqrt(g * g)) + 1e-10), False),
    (lambda g: g / so.maximum(g * g, -1), False),
    (lambda g: g / so.norm(g), False),
    (lambda g: g * (g * g) ** -0.3, False),
    (lambda g: so.log(g * g), False),
    (lambda g: so.ceil(g * g), False),
    (lambda g: so.arctan2(g, so.sqrt(g * g)), False),
    (lambda g: so.where(g * g > 0, 1, 0), False),
]


@pytest.mark.parametrize(("formula", "allowed"), FORMULAS)
def test_the_answer_agrees_with_what_flushing_does(formula, allowed):
    """A gradient of 1e-20 has a subnormal square, which is flushed here by hand."""
    graph = so.Graph()
    g = graph.input(1)
    step = select_step(graph, (), formula(g))
    assert step.may_flush_subnormals() == allowed
    square = g * g
    flushed = so.where(square < 1.2e-38, 0, square)
    graph.nodes[next(key for key, node in graph.nodes.items() if node is square)] = flushed
    both = select_step(graph, (), [*step.outputs, formula(g)])
    kept, lost = evaluate(both, None, {g: np.float32([1e-20])})[1]
    assert np.allclose(kept, lost, rtol=1e-6, atol=1e-16) == allowed
