"""Hyperparameters and options: what is refused, and what a compiled step follows."""

import math

import ml_dtypes
import numpy as np
import pytest

import symopt as so
from tests.optimizers.driver import Trainer, assert_near
from tests.optimizers.table import TABLE

INVALID = [
    (so.SGD, "momentum", -0.1),
    (so.SGD, "weight_decay", -1),
    (so.SGD, "nesterov", "yes"),
    (so.Adam, "betas", (0.9, 1.0)),
    (so.Adam, "betas", (-0.1, 0.9)),
    (so.Adam, "betas", 0.9),
    (so.Adam, "betas", (0.9, 0.9, 0.9)),
    (so.Adam, "eps", -1e-8),
    (so.Adam, "lr", "1e-3"),
    (so.Adam, "lr", True),
    (so.Adam, "lr", None),
    (so.Adam, "lr", 10**400),
    (so.Adam, "lr", np.ones(2)),
    (so.Adam, "lr", so.CosineDecay(-1, 10)),
    (so.Adam, "lr", so.CosineDecay),
    (so.Adam, "state_dtype", "int4"),
    (so.Adam, "state_dtype", np.float16),
    (so.Adam, "rounding", "up"),
    (so.Adam, "seed", 0.5),
    (so.Adam, "seed", -1),
    (so.Adam, "step_variable", 3),
    (so.Adagrad, "accumulator_decay", 1.5),
    (so.Adagrad, "initial_accumulator_value", -1),
    (so.RMSprop, "alpha", 1.5),
    (so.Adadelta, "rho", -0.5),
    (so.RowWiseAdagrad, "counter_halflife", 0),
    (so.Rprop, "etas", (1.2, 0.5)),
    (so.Rprop, "step_sizes", (2, 1)),
    (so.ScheduleFreeAdamW, "betas", (0, 0.9)),
    (so.EMA, "decay", 1.1),
]


@pytest.mark.parametrize(("cls", "name", "value"), INVALID, ids=lambda value: f"{value!s:.20}")
def test_an_invalid_value_is_refused_when_set(cls, name, value):
    with pytest.raises(so.SettingError, match=name):
        cls(**{name: value})
    component = cls()
    with pytest.raises(so.SettingError, match=name):
        setattr(component, name, value)
    assert component.values() == cls().values()


@pytest.mark.parametrize("name", TABLE)
def test_no_hyperparameter_takes_nan(name):
    optimizer = TABLE[name].make()
    for key, declaration in optimizer.declared.items():
        if isinstance(declaration, so.Hyper):
            value = (math.nan,) * declaration.length if declaration.length else math.nan
            with pytest.raises(so.SettingError, match=key):
                optimizer.set(**{key: value})
            with pytest.raises(so.SettingError, match=key):
                optimizer.configure("w", **{key: value})
    assert not len(optimizer.groups)


@pytest.mark.parametrize(
    "make",
    [
        lambda: so.SGD(-0.1),
        lambda: so.SGD(nesterov=True),
        lambda: so.Nesterov(dampening=0.1),
        lambda: so.FTRL(0),
        lambda: so.FTRL(0.1, lr_power=0.5),
        lambda: so.ProximalGD(0.1, l1=-1),
        lambda: so.ModelAverage(0.1, min_window=5, max_window=4),
        lambda: so.ClipByValue(-1),
        lambda: so.ClipByValue(1, low=2),
        lambda: so.ClipByGlobalNorm(-1),
        lambda: so.Unscale(0),
        lambda: so.L2(-1),
    ],
)
def test_invalid_constructions(make):
    with pytest.raises(so.SettingError):
        make()


def test_several_values_are_set_together_or_not_at_all():
    optimizer = so.chain(so.ClipByGlobalNorm(1), so.Adam(0.5))
    with pytest.raises(so.SettingError):
        optimizer.set(max_norm=2, lr=0.1, betas=(2, 2))
    assert (optimizer.max_norm, optimizer.lr) == (1, 0.5)


def test_unknown_names_list_near_matches():
    with pytest.raises(so.SettingError, match="Did you mean 'weight_decay'"):
        so.Adam(weightdecay=0.1)
    for optimizer in (so.Adam(), so.chain(so.L2(0), so.Adam())):
        with pytest.raises(so.SettingError, match="Did you mean 'betas'"):
            optimizer.beta = 0.5
        assert not hasattr(optimizer, "beta")


def test_only_the_rate_is_positional():
    with pytest.raises(TypeError, match="momentum"):
        so.SGD(0.1, 0.9)


def test_numpy_values_and_letter_case_are_ordinary():
    optimizer = so.Adam(
        np.float32(0.5), betas=np.array([0.5, 0.25]), amsgrad=np.True_, state_dtype="BFloat16"
    )
    plain = so.Adam(0.5, betas=[0.5, 0.25], amsgrad=True, state_dtype="bfloat16")
    assert repr(optimizer) == repr(plain)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16)])
def test_a_dtype_stands_for_its_name(dtype):
    assert so.Adam(state_dtype=dtype).config() == so.Adam(state_dtype="bfloat16").config()


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda: so.Adam([np.ones(2)], lr=0.1), r"so\.bind\(rule, arrays\)"),
        (lambda: so.Adam({"w": np.ones(2)}), "takes no parameters"),
        (lambda: so.Adam(iter([np.ones(2)])), "takes no parameters"),
        (lambda: so.Adam([{"params": []}]), "takes no parameters"),
        (lambda: so.Adam([0.1, 0.2]), "lr must be a number"),
        (lambda: so.chain([so.L2(0.1), so.Adam()]), r"so\.chain\(\*stages\)"),
        (lambda: so.chain(so.SkipNonFinite, so.Adam()), "the class SkipNonFinite: call it"),
        (lambda: so.bind(so.Adam, []), r"call it, as in Adam\(\)"),
        (lambda: so.bind("adam", []), r"so\.create"),
        (lambda: so.bind([np.ones(2)], so.Adam()), "first argument .* of type list"),
    ],
)
def test_a_habit_from_another_library_gets_advice(call, advice):
    with pytest.raises(so.SettingError, match=advice):
        call()


def test_a_compiled_step_follows_numbers_and_refuses_a_new_structure(backend):
    optimizer = so.SGD(1)
    trainer = Trainer(optimizer, {"w": [8]}, backend)
    trainer.step(w=[1])
    optimizer.set(lr=0.5, weight_decay=1)
    trainer.step(w=[1])
    assert trainer["w"] == 3
    optimizer.momentum = 0.9
    with pytest.raises(so.StructureError, match="momentum"):
        trainer.step(w=[1])
    optimizer.momentum = 0
    trainer.step(w=[1])
    assert trainer["w"] == 1


class SignSGD(so.Optimizer):
    lr = so.Hyper(0.5)
    beta = so.Hyper(0.75, "[0, 1)")

    def make(self, weight, grad, graph):
        h = self.hyper(weight, graph)
        m = graph.state(self, weight, "m")
        new_m = h.beta * m + grad
        return graph.update(weight, weight - h.lr * so.sign(new_m), {m: new_m})


def test_a_subclass_gets_what_a_built_in_gets():
    optimizer = so.chain(so.ClipByValue(2), so.create("sign_sgd", maximize=True), so.EMA(0.5))
    optimizer.configure("b", lr_mult=4)
    trainer = Trainer(so.create(optimizer.config()), {"a": [0], "b": [0]})
    for grad in (8, -1, -1):
        trainer.step(a=[grad], b=[grad])
    assert_near([trainer["a"], trainer["b"], trainer["a/ema/average"]], [[0.5], [2], [0.625]])
    assert "m' = beta*m + clipped" in str(optimizer.equations())


def test_a_rule_that_reads_an_attribute_never_ignores_a_change():
    class Direct(so.Optimizer):
        def make(self, weight, grad, graph):
            return graph.update(weight, weight - self.lr * grad)

    optimizer = Direct(0.5)
    trainer = Trainer(optimizer, {"w": [0]})
    optimizer.lr = 1
    with pytest.raises(so.StructureError, match="lr"):
        trainer.step(w=[1])
    optimizer.configure("w", lr_mult=2)
    with pytest.raises(so.GraphError, match=r"self\.hyper"):
        Trainer(optimizer, {"w": [0]})


def test_wrong_arguments_of_make_are_named():
    graph = so.Graph()
    w, g = graph.zeros(3, name="w"), graph.input(3, name="g")
    for weights, grads, message in [
        ([w], [], "1 weights but 0 gradients"),
        ([w, w], [g, g], "listed twice"),
        ([w], [graph.input(4)], "shape of 'w'"),
        ([w], [np.zeros(3)], "ndarray"),
        ([g], [g], "not a variable"),
        ([w], [so.Graph().input(3)], "another graph"),
        (w, g, "lists"),
    ]:
        with pytest.raises(so.GraphError, match=message):
            so.Adam().make_multiple(weights, grads, graph)
