"""Creation by name, from a config and from SINGA's messages."""

import copy
import json

import numpy as np
import pytest
import sympy
from hypothesis import given, settings
from hypothesis import strategies as st

import symopt as so
from symopt.optimizers.config import DEEPEST, MOST_VALUES
from symopt.symbolic import functions
from tests.optimizers.driver import Trainer, assert_near
from tests.optimizers.table import TABLE, sympy_novograd

n, w, c = sympy.symbols("n w c", real=True)


def elaborate(rule=None):
    penalty = so.Penalty(c * sympy.log(1 + w**2) + functions.norm(w), 0.1, hyper={c: 0.3})
    rule = rule or so.AdamW(
        so.Warmup(so.CosineDecay(0.1, 5), 2),
        betas=(sympy.Piecewise((0.5, n < 2), (1 - 1 / sympy.sqrt(n + sympy.pi), True)), 0.8),
    )
    optimizer = so.chain(so.SkipNonFinite(), penalty, so.ClipByGlobalNorm(2), rule, so.EMA(0.5))
    shared = so.ClipByGlobalNorm(0.5)
    optimizer.configure("a", lr_mult=2, constraint=shared)
    optimizer.configure("b", transforms=[so.L1(0.1), shared])
    return optimizer


def trained(optimizer):
    rng = np.random.default_rng(0)
    trainer = Trainer(optimizer, {name: rng.standard_normal((2, 3), np.float32) for name in "abc"})
    for _ in range(4):
        trainer.step(**{name: rng.standard_normal((2, 3), np.float32) for name in "abc"})
    return trainer.snapshot()


@pytest.mark.parametrize("make", [elaborate, *(c.make for c in TABLE.values())], ids=["", *TABLE])
def test_a_config_gives_the_same_bits_after_json(make):
    optimizer = make()
    config = json.loads(json.dumps(optimizer.config()))
    twin = so.create(config)
    assert twin.config() == config == optimizer.config()
    assert trained(twin) == trained(optimizer)


@pytest.mark.parametrize("name", ["adamw", "ADAMW", "Adam_W", " AdamW\n"])
def test_names_in_any_letter_case(name):
    assert so.create(name, lr=0.5).config() == so.AdamW(0.5).config()
    assert so.create({"type": name, "lr": 1}, lr=0.5).config() == so.AdamW(0.5).config()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("adamm", "Did you mean 'Adam'"),
        ({"type": "adam", "beta": 0.9}, "Did you mean 'betas'"),
        ({"type": "adam", "lr": {"schedule": "cosinedecy"}}, "Did you mean 'CosineDecay'"),
        ({"type": "sgd", "lr": {"schedule": "StepDecay", "inital": 1}}, "Did you mean 'initial'"),
        ({"type": "chain", "stage": []}, "stages"),
        ({"type": "sgd", "groups": [{"weights": "w", "type": "adam"}]}, "no setting 'type'"),
        ({"type": "ftrl"}, "lr"),
        ("ftrl", "lr"),
        ({"lr": 1}, "'type'"),
        ({"type": "sgd", "lr": {"sympy": ["Add", *[["Constant", "True"]] * 2]}}, "takes numbers"),
        ({"type": "rule", "definition": {"hyper": [1]}}, "config of Rule is wrong"),
        ({"type": "sgd", "lr": {"sympy": "__import__('os')"}}, "no supported function"),
    ],
)
def test_a_wrong_config_names_the_cause(config, message):
    with pytest.raises(so.SettingError, match=message):
        so.create(config)


def test_loading_keeps_references_and_compiled_steps_live():
    optimizer = so.chain(so.ClipByValue(1), so.SGD(1))
    group = optimizer.configure("w", lr_mult=1)
    trainer, config = Trainer(optimizer, {"w": [0]}), optimizer.config()
    config["stages"][0]["limit"], config["stages"][1]["groups"][0]["lr_mult"] = 2, 3
    optimizer.load_config(config)
    trainer.step(w=[-9])
    assert (trainer["w"], group.lr_mult) == (6, 3)


def test_another_optimizer_or_other_equations_are_not_loaded():
    with pytest.raises(so.SettingError, match="is for SGD, not for Adam"):
        so.Adam().load_config(so.SGD().config())
    with pytest.raises(so.SettingError, match="other equations"):
        TABLE["sympy_adam"].make().load_config(TABLE["sympy_novograd"].make().config())


def test_a_python_schedule_must_be_passed_again():
    def halving(step):
        return 0.5**step

    optimizer = so.SGD(so.Warmup(halving, 2))
    config = json.loads(json.dumps(optimizer.config()))
    for load in (so.create, so.SGD(0.1).load_config, so.SGD(so.Warmup(0.1, 2)).load_config):
        with pytest.raises(so.SettingError, match=r"halving.*Pass it again"):
            load(config)
    assert so.create(config, lr=halving).lr is halving
    optimizer.load_config(config)
    assert optimizer.lr.then is halving


def test_limits_of_size_and_depth():
    cycle, doubled, nested = [], [0], 0.1
    cycle.append(cycle)
    for _ in range(60):
        doubled = [doubled, doubled]
    for _ in range(DEEPEST - 3):
        nested = {"schedule": "Warmup", "then": nested, "steps": 1}
    assert so.create({"type": "sgd", "lr": nested}).lr(1000) == 0.1
    for load in (so.create, so.SGD().load_config):
        for value, message in [(cycle, "deep"), (doubled, "values"), ([0] * MOST_VALUES, "values")]:
            with pytest.raises(so.SettingError, match=f"at most .* {message}"):
                load({"type": "sgd", "lr": value})


@pytest.mark.parametrize("top", [["Rational", 10**15, 1], ["Pow", *[["Rational", 999, 1]] * 2]])
def test_a_tower_of_powers_is_refused_before_it_is_computed(top):
    with pytest.raises(so.SettingError, match="cannot be read"):
        so.create({"type": "sgd", "lr": {"sympy": ["Pow", ["Rational", 9, 1], top]}})


def places(data):
    """Each container within `data`, with each of its keys."""
    keys = data if isinstance(data, dict) else range(len(data)) if isinstance(data, list) else ()
    for key in keys:
        yield data, key
        yield from places(data[key])


ORIGINALS = [elaborate(), elaborate(sympy_novograd(0.1))]
SINGA = {
    "conf": {"type": "sgd", "regularizer": {"coefficient": 1}, "constraint": {"threshold": 1}},
    "params": [{"name": "w", "lr_mult": 2, "constraint": {"type": "l2", "threshold": 2}}],
}
PARTS = list(places([SINGA, *(optimizer.config() for optimizer in ORIGINALS)]))
WORDS = st.sampled_from(sorted({x for d, k in PARTS for x in (k, d[k]) if isinstance(x, str)}))
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=4,
) | st.sampled_from(range(len(PARTS))).map(lambda i: copy.deepcopy(PARTS[i][0][PARTS[i][1]]))


def damaged(config, data):
    for _ in range(data.draw(st.integers(1, 2))):
        spots = list(places(config))
        container, key = spots[data.draw(st.sampled_from(range(len(spots))))]
        if data.draw(st.integers(0, 4)):
            container[key] = data.draw(JSON)
        else:
            del container[key]
    return config


@settings(max_examples=80)
@given(st.sampled_from(range(len(ORIGINALS))), st.data())
def test_a_damaged_config_is_read_or_refused_with_nothing_changed(number, data):
    optimizer = copy.deepcopy(ORIGINALS[number])
    before = optimizer.config()
    config = damaged(optimizer.config(), data)
    try:
        created = so.create(config)
    except so.SymoptError:
        pass
    else:
        json.dumps(created.config())
    try:
        commit = optimizer.prepare_config(config)
    except so.SymoptError:
        commit = None
    assert optimizer.config() == before
    if commit:
        commit()


@given(st.data())
def test_damaged_messages_of_singa_are_read_or_refused(data):
    messages = damaged(copy.deepcopy(SINGA), data)
    try:
        optimizer = so.from_singa(messages.get("conf"), messages.get("params", ()), lr=0.1)
    except so.SettingError:
        return
    assert optimizer.lr == 0.1


@pytest.mark.parametrize(
    ("conf", "name"),
    [
        ({"momentum": 0.7}, "singa_sgd"),
        ({"type": "Nesterov", "momentum": 0.7}, "singa_nesterov"),
        ({"type": "AdaGrad", "delta": 0.1}, "singa_adagrad"),
        ({"type": "RMSProp", "rho": 0.7, "delta": 0.1}, "singa_rmsprop"),
        ({"type": "adam", "beta_1": 0.7, "beta_2": 0.8, "delta": 0.1}, "sympy_adam"),
    ],
)
def test_singa_gets_its_own_variants(conf, name):
    trainer = Trainer(so.from_singa(conf, lr=TABLE[name].make().lr), {"w": [1]})
    reference = TABLE[name].reference([1])
    for grad in (1, -2, 0.5, 3, 1):
        trainer.step(w=[grad])
        assert_near(trainer["w"], reference.step([grad]))


def test_singa_regularizes_then_clips_and_reads_each_param_spec():
    conf = {"momentum": 0, "regularizer": {"coefficient": 1}, "constraint": {"threshold": 4.5}}
    params = [
        {"name": "b", "lr_mult": 2, "decay_mult": 0.5, "filler": {"type": "gaussian"}},
        {"name": "c", "regularizer": {"type": "L2", "coefficient": 0.25}},
        {"name": "d", "constraint": {"type": "NotSet"}},
    ]
    trainer = Trainer(so.from_singa(conf, params, lr=1), dict.fromkeys("abcd", 2))
    trainer.step(**dict.fromkeys("abcd", 3))
    assert_near([2 - trainer[name] for name in "abcd"], [4.5, 8, 3.5, 5])


@pytest.mark.parametrize(
    ("conf", "params", "message"),
    [
        ({"type": "adagard"}, [], "Did you mean 'adagrad'"),
        ({"momentun": 0.5}, [], "Did you mean 'momentum'"),
        ({"type": "adagrad", "rho": 0.5}, [], "no use for 'rho'"),
        ({}, [{"name": "w"}, {"name": "w"}], "name of its own"),
        ({}, [{"name": "w", "lr_mul": 2}], "Did you mean 'lr_mult'"),
    ],
)
def test_wrong_messages_of_singa(conf, params, message):
    with pytest.raises(so.SettingError, match=message):
        so.from_singa(conf, params, lr=0.1)
