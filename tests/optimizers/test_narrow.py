"""Every rule with 16-bit weights and narrow state."""

import ml_dtypes
import numpy as np
import pytest

import symopt as so
from tests.optimizers.driver import Many, Trainer
from tests.optimizers.table import TABLE, on_devices

SHAPE = (64, 72)  # enough elements to be narrowed, in rows that end within a block
BFLOAT16 = ml_dtypes.bfloat16
STEPS = 6

# The weights' dtype, the options, and the error allowed as a share of the distance moved. Where
# a weight is rounded with nothing kept, half its spacing in each step comes on top.
MODES = {
    "master": (BFLOAT16, {"rounding": "master"}, 1e-5),
    "kahan": (BFLOAT16, {"rounding": "kahan"}, 1e-3),
    "stochastic": (BFLOAT16, {}, 1e-5),
    "nearest": (np.float16, {"rounding": "nearest"}, 1e-5),
    "bfloat16 state": (np.float32, {"state_dtype": "bfloat16"}, 2**-5),
    "8bit state": (np.float32, {"state_dtype": "8bit"}, 2**-3),
    "8bit rows": (np.float16, {"state_dtype": "8bit"}, 2**-3),
}
ON_DEVICES = {
    "master": on_devices("adamw"),
    "8bit state": on_devices("amsgrad"),
    "8bit rows": on_devices("sympy_adam"),
}


def full_weight(many, name):
    extra = {slot: f"{name}/storage/{slot}" for slot in ("master", "compensation")}
    if extra["master"] in many.graph.variables:
        return many[extra["master"]]
    kept = extra["compensation"] in many.graph.variables
    return many[name].astype(np.float64) + (many[extra["compensation"]] if kept else 0)


def rules_for(device, mode):
    return list(TABLE) if device == "numpy" else ON_DEVICES.get(mode, on_devices())


@pytest.mark.parametrize(
    ("device", "mode"), [(d, m) for d in ("numpy", "host", "gpu") for m in MODES if rules_for(d, m)]
)
def test_rules_stay_near_their_references(backends, device, mode):
    names, backend = rules_for(device, mode), backends[device]
    dtype, options, tolerance = MODES[mode]
    rng = np.random.default_rng(2)
    initial = rng.standard_normal(SHAPE).astype(dtype)
    sparse = (lambda graph: graph.sparse_input(SHAPE, dtype, "g")) if "rows" in mode else None
    many = Many({name: TABLE[name].make(**options) for name in names}, initial, backend, sparse)
    references = {name: TABLE[name].reference(initial) for name in names}
    for step in range(STEPS):
        rows = rng.permutation(SHAPE[0])[:40] if sparse and step else ...
        # No two are as 7 to 10, which would cancel in a mean and leave its sign to rounding.
        grad = (rng.choice([-3, -1, 1, 3], SHAPE) * 2.0 ** rng.integers(-4, 1, SHAPE))[rows]
        grad = grad.astype(dtype)
        many.step(so.SparseRows(np.arange(SHAPE[0])[rows], grad) if sparse else grad)
        for reference in references.values():
            reference.step(grad, rows)
    for name, reference in references.items():
        error = abs(full_weight(many, name) - reference.weight).mean()
        rounded = options.get("rounding") not in ("master", "kahan")
        spacing = float(ml_dtypes.finfo(dtype).eps) * abs(reference.weight).mean() * rounded
        moved = abs(reference.weight - initial).mean()
        assert error < tolerance * moved + STEPS * spacing / 2, name
    for name, variable in many.graph.variables.items():
        assert variable.tensor.kind != "square" or many[name].min() >= 0, name


def test_only_running_means_are_narrowed():
    graph = so.Graph()
    for name, case in TABLE.items():
        optimizer = so.chain(case.make(state_dtype="8bit"), so.EMA(), so.ModelAverage(0.1))
        optimizer.make(graph.zeros(SHAPE, name=name), graph.input(SHAPE), graph)
    narrowed = {"signed": set(), "square": set()}
    for variable in graph.variables.values():
        if variable.tensor.storage == np.uint8:
            narrowed[variable.tensor.kind].add(variable.tensor.role)
    assert narrowed == {
        "signed": {"momentum_buffer", "exp_avg", "exp_avg_slow", "m"},
        "square": {"exp_avg_sq", "max_exp_avg_sq", "exp_inf", "square_avg", "acc_delta", "v"},
    }
    assert graph.lookup("rmsprop_centered/rmsprop/square_avg").tensor.storage == np.float32


@pytest.mark.parametrize("name", TABLE)
def test_gradients_of_six_decades_in_a_block_blow_nothing_up(name):
    rng = np.random.default_rng(4)
    small_eps = {"eps": 1e-12} if "eps" in TABLE[name].make.keywords else {}
    optimizers = {d: TABLE[name].make(state_dtype=d, **small_eps) for d in ("float32", "8bit")}
    many = Many(optimizers, np.zeros(SHAPE, np.float32), {"device": "numpy"})
    scales = 10 ** rng.uniform(-6, 0, SHAPE)
    for _ in range(STEPS):
        many.step((rng.standard_normal(SHAPE) * scales).astype(np.float32))
    assert abs(many["8bit"]).max() <= 1.5 * abs(many["float32"]).max()


@pytest.mark.parametrize("rounding", ["stochastic", "kahan", "master"])
def test_averages_of_16_bit_weights_are_float32_and_restore_exactly(rounding):
    optimizer = so.chain(so.SGD(2**-10, rounding=rounding), so.EMA(0.5))
    trainer = Trainer(optimizer, {"w": np.ones(4096, BFLOAT16)})
    for _ in range(40):
        trainer.step(w=np.ones(4096, BFLOAT16))
    average, before = trainer["w/ema/average"], trainer.snapshot()
    assert average.dtype == np.float32
    assert average.mean() == pytest.approx(1 - 39 * 2**-10, abs=5e-4)
    with optimizer.apply(trainer.runtime):
        assert (trainer["w"] == average.astype(BFLOAT16)).all()
    assert trainer.snapshot() == before
