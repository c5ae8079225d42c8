"""Lowering one weight for many, and printing one source for many programs, change no result."""

import gc
import random
import weakref

import ml_dtypes
import numpy as np
import pytest

import symopt as so
from symopt.codegen import source
from symopt.graph import repeats

SHAPES = [(3, 40), (7,)] * repeats.FEWEST_ALIKE + [(2, 2)]
COPIES = 2 * (repeats.FEWEST_ALIKE - 2)


class Coupled(so.Optimizer):
    """Every weight reads state that all share, and a value that only some steps need."""

    def make_multiple(self, weights, grads, graph):
        shared = graph.state(self, None, "shared")
        graph.update(shared, shared + 1)
        norm = so.norm(grads[0] + weights[0])
        return [
            graph.update(w, w - g * so.where(graph.count(self, w) > 2, norm, shared))
            for w, g in zip(weights, grads, strict=True)
        ]


def in_groups():
    rule = so.Adam()
    rule.configure("w4", lr=0.5)
    rule.configure("w6", amsgrad=True)
    return rule


def lowered(rule, dtype="float32"):
    graph = so.Graph()
    shapes = [(4,), *SHAPES]
    weights = [graph.zeros(shape, dtype, f"w{k}") for k, shape in enumerate(shapes)]
    updates = rule.make_multiple(weights, [graph.input(shape, dtype) for shape in shapes], graph)
    return lambda: so.lower(graph, updates, target="host")


def described(program):
    passes = [
        (kernel.body, b.stage, b.size, b.width, b.strides, b.places, b.scalars, b.count)
        for kernel in program.kernels
        for b in kernel.bindings
    ]
    arithmetic = {
        (batch.destination, batch.kernel, member): (batch.instructions, batch.results, leaves)
        for batch in program.host.batches
        for member, leaves in zip(batch.members, batch.leaves, strict=True)
    }
    members = sum(len(batch.members) for batch in program.host.batches)
    return passes, arithmetic, members, program.step.flush_floors, program.cost


@pytest.mark.parametrize(
    ("rule", "dtype", "copies"),
    [
        (so.AdamW(), "float32", COPIES),
        (so.NAdam(), "float64", COPIES),
        (so.AdamW(state_dtype="8bit"), ml_dtypes.bfloat16, COPIES),
        (so.SGD(momentum=0.9, rounding="kahan"), ml_dtypes.bfloat16, COPIES),
        (so.chain(so.ClipByGlobalNorm(1.0), so.RAdam(), so.EMA(0.9)), "float32", COPIES),
        (so.chain(so.SkipNonFinite(), so.Rprop()), "float32", COPIES),
        (so.Lion(), "float32", COPIES),
        (Coupled(1.0), "float32", COPIES),
        (in_groups(), "float32", COPIES // 2),
        (so.LAMB(), "float32", 0),
    ],
)
def test_copies_get_what_lowering_them_would_give(rule, dtype, copies, monkeypatch):
    lower = lowered(rule, dtype)
    program = lower()
    assert sum(each.count for each in program.step.repeats) == copies
    monkeypatch.setattr(repeats, "FEWEST_ALIKE", 1000)
    assert described(program) == described(lower())


@pytest.mark.parametrize(
    "unusual",
    [
        lambda w, g, other: w - 0.25 * g,
        lambda w, g, other: 0.5 * g - w,
        lambda w, g, other: w + 0.5 * g,
        lambda w, g, other: w - 0.5 * w,
        lambda w, g, other: other - 0.5 * g,
    ],
)
def test_a_weight_with_another_update_is_no_copy(unusual):
    graph, rng = so.Graph(), np.random.default_rng(0)
    values, grads = rng.integers(1, 99, (2, 12, 5)).astype(np.float32)
    weights, inputs = list(map(graph.variable, values)), [graph.input(5) for _ in grads]

    def new(w, g):
        return [unusual(w[k], g[k], w[5]) if k == 7 else w[k] - 0.5 * g[k] for k in range(12)]

    runtime = so.Runtime(graph, "host")
    step = runtime.compile(list(map(graph.update, weights, new(weights, inputs))))
    step.execute(dict(zip(inputs, grads, strict=True)))
    assert step.step.repeats
    np.testing.assert_array_equal(list(map(runtime.read, weights)), new(values, grads))


def random_step(seed):
    """Nine weights with one random rule, which may read values and state that all share."""
    graph, rule, choice = so.Graph(), so.SGD(1.0), random.Random(seed).choice
    shape = choice([(4, 5), (), (5, 5)])
    weights, grads = [graph.zeros(shape) for _ in range(9)], [graph.input(shape) for _ in range(9)]
    common, flag = graph.zeros(choice([shape, ()])), graph.input((), "bool")
    norm = so.norm([2 * grad for grad in grads])
    shared = [common, norm, so.norm(weights), so.sum(grads[0]), grads[3], so.sum(common)]
    if shape:
        shared += [graph.input(shape) @ graph.zeros((5, 5)), so.row_sum(graph.input(shape))]
    updates = [graph.update(common, common + norm)] if choice([True, False]) else []
    shared += updates
    for weight, grad in zip(weights, grads, strict=True):
        choice, count = random.Random(seed).choice, graph.count(rule, weight)
        state = graph.state(rule, weight, "state")
        values = [weight, grad, state, 2 * grad, choice(shared)]
        for _ in range(5):
            a, b = choice(values), choice(values)
            values.append(choice([a * b, a / (b + 1e-3), so.where(count > 2, a, b), so.sqrt(a)]))
        where = choice([None, None, flag, graph.input(shape[:1], "bool"), count > 1, norm > 0])
        new = graph.update(weight, values[-1] - values[-2], {state: values[-3]}, where=where)
        updates.append(graph.update(new, new / 2) if choice(range(5)) == 0 else new)
    return graph, updates, choice([[], [norm], [values[-1]], [so.norm(updates[-9:])]])


def test_copies_are_right_under_random_rules(effort, monkeypatch):
    with_copies = 0
    for step in map(random_step, range(25 * effort)):
        monkeypatch.setattr(repeats, "FEWEST_ALIKE", 4)
        program = so.lower(*step, target="host")
        with_copies += bool(program.step.repeats)
        monkeypatch.setattr(repeats, "FEWEST_ALIKE", 1000)
        assert described(program) == described(so.lower(*step, target="host"))
    assert with_copies > 15 * effort


def scaled(factor, label="plain", size=5):
    graph = so.Graph()
    weight = graph.zeros(size)
    update = graph.update(weight, graph.label(weight * factor, label) + 1)
    return so.lower(graph, update, target="host")


def test_a_source_is_printed_once_and_only_for_equal_kernels():
    variants = [(2.0,), (3.0,), (0.0,), (-0.0,), (2.0, "named")]
    cached = [scaled(*each).source for each in variants]
    assert len(set(cached)) == len(variants)
    assert scaled(2.0, size=999).source is cached[0]
    for each, text in zip(variants, cached, strict=True):
        source._slot.cache_clear()
        assert scaled(*each).source == text


def test_the_cache_of_sources_keeps_no_graph_alive():
    program = scaled(7.0)
    graph, _ = weakref.ref(program.step.graph), program.source
    del program
    gc.collect()
    assert graph() is None
