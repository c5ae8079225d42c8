"""Every rule on dense gradients."""

import copy
import pickle

import numpy as np
import pytest

import symopt as so
from tests.closeness import assert_same_change
from tests.optimizers.driver import Many, Trainer, assert_near
from tests.optimizers.table import RULES, TABLE, TESTED_APART, with_defaults

SHAPE = (9, 21)


def problem(dtype, steps):
    """Gradients shrink and grow, so that a maximum or a decayed sum differs from a plain one."""
    rng = np.random.default_rng(3)
    grads = [rng.standard_normal(SHAPE) * (2, 1, 0.1, 0.3)[i % 4] for i in range(steps)]
    return rng.standard_normal(SHAPE).astype(dtype), [grad.astype(dtype) for grad in grads]


def expected_weights(name, initial, grads):
    reference = TABLE[name].reference(initial)
    return [reference.step(grad) for grad in grads]


@pytest.fixture(scope="module")
def runs(backend):
    """Every variable after each step, and after zero gradients on zero state."""
    initial, grads = problem(np.float32, 20)
    many = Many({name: case.make() for name, case in TABLE.items()}, initial, backend)
    start = {name: many[name] for name in many.graph.variables}
    history = []
    for grad in grads:
        many.step(grad)
        history.append({name: many[name] for name in start})
    for name, value in start.items():
        many.runtime.write(name, value * 0 if name in TABLE else value)
    for _ in range(3):
        many.step(np.zeros_like(initial))
    return history, {name: many[name] for name in start}


@pytest.mark.every_schedule
@pytest.mark.parametrize("name", TABLE)
def test_float32_follows_the_reference(runs, name):
    initial, grads = problem(np.float32, 20)
    reference = TABLE[name].reference(initial)
    for steps, (grad, values) in enumerate(zip(grads, runs[0], strict=True), 1):
        assert_same_change(values[name], reference.step(grad), initial, name, steps=steps)
        ours = {key.split("/")[-1]: v for key, v in values.items() if key.startswith(f"{name}/")}
        for slot, expected in reference.state.items() if TABLE[name].torch else ():
            if np.ndim(expected):
                assert_same_change(ours[slot], expected, what=slot, steps=steps)


def test_zero_gradients_on_zero_state_leave_zero_weights(runs):
    for name, value in runs[1].items():
        assert np.isfinite(value).all(), name
        assert name not in TABLE or not value.any(), name


@pytest.mark.parametrize("name", TABLE)
def test_float64_follows_the_reference_for_many_steps(name):
    initial, grads = problem(np.float64, 60)
    trainer = Trainer(TABLE[name].make(), {"w": initial})
    for grad, expected in zip(grads, expected_weights(name, initial, grads), strict=True):
        trainer.step(w=grad)
        assert_same_change(trainer["w"], expected, initial, tolerance=1e-11)


def test_the_table_has_every_rule_and_tells_them_apart():
    assert set(RULES) - set(TESTED_APART) <= {type(case.make()) for case in TABLE.values()}
    initial, grads = problem(np.float64, 8)
    ends = np.array([expected_weights(name, initial, grads)[-1].ravel() for name in TABLE])
    distances = abs(ends[:, None] - ends).max(axis=2) + np.eye(len(ends))
    assert distances.min() > 1e-3


@pytest.mark.parametrize("cls", RULES)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_zero_gradient_moves_nothing_even_with_no_epsilon(cls, dtype):
    options = {name: 0 for name in ("eps", "weight_decay", "lambd") if name in cls.declared}
    if cls is so.Adafactor:
        options["eps"] = (0, 0)
    trainer = Trainer(with_defaults(cls, **options), {"w": np.array([1, -2], dtype)})
    for _ in range(8):
        trainer.step(w=np.zeros(2, dtype))
    assert trainer["w"].tolist() == ([0, 0] if cls is so.FTRL else [1, -2])
    assert all(np.isfinite(trainer[name]).all() for name in trainer.graph.variables)


@pytest.mark.parametrize("name", sorted({case.torch for case in TABLE.values()} - {None}))
def test_defaults_are_those_of_torch(name):
    import torch

    ours = getattr(so, name)().values()
    defaults = getattr(torch.optim, name)([torch.zeros(1)]).defaults
    about_torch = {"foreach", "fused", "capturable", "differentiable"}
    shared = defaults.keys() - about_torch
    assert {key: ours[key] for key in shared} == {key: defaults[key] for key in shared}


@pytest.mark.parametrize("name", TABLE)
def test_scalars_vectors_and_empty_tensors(name):
    rng = np.random.default_rng(0)
    weights = {"scalar": np.array(0.7), "vector": rng.standard_normal(5), "none": np.zeros((0, 3))}
    trainer = Trainer(TABLE[name].make(), weights)
    references = {key: TABLE[name].reference(np.ravel(weights[key])) for key in list(weights)[:2]}
    for _ in range(3):
        grads = {key: rng.standard_normal(value.shape) for key, value in weights.items()}
        trainer.step(**grads)
        for key, reference in references.items():
            assert_near(trainer[key].ravel(), reference.step(grads[key].ravel()))


@pytest.mark.parametrize("name", TABLE)
def test_a_missing_gradient_and_a_skipped_step_change_nothing(name):
    initial, grads = problem(np.float64, 3)
    optimizer = so.chain(so.SkipNonFinite(), TABLE[name].make())
    trainer = Trainer(optimizer, {"a": initial, "b": initial})
    trainer.step(a=grads[0], b=grads[0])
    before = trainer.snapshot()
    trainer.step(a=grads[1], b=grads[1] * np.inf)
    assert trainer.snapshot() == before
    trainer.step(a=grads[1])
    changed = {key.split("/")[0] for key, old in before.items() if trainer.snapshot()[key] != old}
    assert changed == {"a", optimizer.stage}  # the second is the global step


@pytest.mark.parametrize("name", TABLE)
def test_a_copy_is_equal_and_independent(name):
    optimizer = TABLE[name].make()
    optimizer.configure("w", lr_mult=0.5)
    for twin in (copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        assert twin.config() == optimizer.config()
        twin.lr, twin.groups[0].lr_mult = 0.75, 2
        assert optimizer.lr != 0.75 and optimizer.groups[0].lr_mult == 0.5


def cost(optimizer):
    graph = so.Graph()
    update = optimizer.make(graph.zeros((1000, 1000)), graph.input((1000, 1000)), graph)
    tensors = sum(variable.size == 10**6 for variable in graph.variables.values())
    return so.lower(graph, [update], target="cpu").cost, tensors


@pytest.mark.parametrize("name", [name for name, case in TABLE.items() if case.elementwise])
def test_an_elementwise_rule_moves_each_byte_once(name):
    moved, tensors = cost(TABLE[name].make())
    assert moved.launches == 1
    assert moved.bytes_read == pytest.approx(4e6 * (tensors + 1), abs=1000)
    assert moved.bytes_written == pytest.approx(4e6 * tensors, abs=1000)


def test_adam_and_adamw_decay_differently():
    adam, adamw = (Trainer(cls(0.1, weight_decay=0.1), {"w": [1]}) for cls in (so.Adam, so.AdamW))
    adam.step(w=[0])
    adamw.step(w=[0])
    slots = ("exp_avg", "exp_avg_sq")
    assert_near([adam["w"], *(adam[f"w/adam/{s}"] for s in slots)], [[0.9], [0.01], [1e-5]], 1e-7)
    assert_near([adamw["w"], *(adamw[f"w/adamw/{s}"] for s in slots)], [[0.99], [0], [0]])


def test_each_weight_counts_its_own_steps():
    trainer = Trainer(so.Adam(0.1), {"a": [0], "b": [0]})
    for b in (None, None, [1]):
        trainer.step(a=[1], b=b)
    assert_near([trainer["a"], trainer["b"]], np.array([[-0.3], [-0.1]]) / (1 + 1e-8))
    assert (trainer["a/adam/step"], trainer["b/adam/step"]) == (3, 1)


def test_adagrad_exposes_the_outputs_of_caffe2():
    outputs = ["effective_lr of w", "update of w"]
    trainer = Trainer(so.Adagrad(0.5, eps=1), {"w": [1, 1]}, outputs=outputs)
    assert_near(trainer.step(w=[3, -1]), [[0.125, 0.25], [-0.375, 0.25]])


def test_asgd_averages_from_t0():
    trainer = Trainer(so.ASGD(1.0, lambd=0, t0=2), {"w": [0]})
    for _ in range(8):
        trainer.step(w=[-1])
    assert_near(trainer["w/asgd/ax"], [np.mean([4, 5, 6, 7, 8])])


@pytest.mark.parametrize("cls", [so.LAMB, so.LARS])
def test_a_layerwise_rule_without_adapting_is_the_plain_rule(cls):
    options = {"lr": 0.1, "weight_decay": 0.2}
    plain = so.AdamW(**options, eps=1e-6) if cls is so.LAMB else so.Momentum(**options)
    initial, grads = problem(np.float64, 5)
    many = Many({"a": cls(**options, adapt=False), "b": plain}, initial, {"device": "numpy"})
    for grad in grads:
        many.step(grad)
    assert_near(many["a"], many["b"])


def test_the_graph_grows_in_step_with_the_tensors():
    def nodes(tensors):
        graph = so.Graph()
        weights = [graph.zeros(3) for _ in range(tensors)]
        optimizer = so.chain(so.SkipNonFinite(), so.ClipByGlobalNorm(1), so.AdamW(), so.EMA())
        optimizer.make_multiple(weights, [graph.input(3) for _ in weights], graph)
        return sum(1 + len(node.args) for node in graph.nodes.values())

    assert nodes(200) <= 10 * nodes(20)
