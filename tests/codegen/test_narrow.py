"""Narrow storage: kernels against the evaluator, and what each mode promises."""

import ml_dtypes
import numpy as np
import pytest

import symopt as so
from symopt.graph.coding import decode, encode, noise
from symopt.graph.storage import Storage
from tests.reference import assert_matches_evaluator, random_feeds

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
SHAPES = [(1,), (7,), (17,), (65,), (), (0, 3), (4096,), (20001,), (300, 16), (130, 37), (2000, 3)]


def build(opt, shapes, dtype="float32", fill=None, sparse=False):
    graph, rng = so.Graph(), np.random.default_rng(1)
    values = [rng.standard_normal(s) if fill is None else np.full(s, fill) for s in shapes]
    weights = [graph.variable(np.asarray(value).astype(dtype)) for value in values]
    grads = [(graph.sparse_input if sparse else graph.input)(shape, dtype) for shape in shapes]
    return graph, weights, grads, opt.make_multiple(weights, grads, graph)


def train(backend, opt, size, dtype, start, grad, steps, tensors=1):
    graph, weights, grads, updates = build(opt, [(size,)] * tensors, dtype, start)
    runtime = so.Runtime(graph, **backend)
    step = runtime.compile(updates)
    for _ in range(steps):
        step.execute({g: np.full(size, grad, dtype) for g in grads})
    return runtime, [runtime.read(w).astype(np.float64) for w in weights]


def same_bits(actual, expected, what):
    assert actual.dtype == expected.dtype, what
    np.testing.assert_array_equal(actual.astype(np.float64), expected.astype(np.float64), what)


class Moments(so.Optimizer):
    """Only operations that every device rounds alike, so that the codes must agree exactly."""

    def make(self, weight, grad, graph):
        m = graph.state(self, weight, "m")
        v = graph.state(self, weight, "v", kind="square", initial=0.3)
        new_m, new_v = m * 0.9 + grad, v * 0.99 + grad * grad
        return graph.update(weight, weight - new_m * new_v * 1e-3, {m: new_m, v: new_v})


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("bfloat16", {}),
        ("float16", {"state_dtype": "bfloat16"}),
        ("bfloat16", {"rounding": "kahan", "state_dtype": "8bit"}),
        ("float16", {"rounding": "master"}),
        ("float16", {"rounding": "nearest"}),
        ("float32", {"state_dtype": "8bit", "seed": 5}),
    ],
)
def test_kernels_give_the_bits_of_the_evaluator(schedule, dtype, options, sparse):
    shapes = [shape for shape in SHAPES if shape or not sparse]
    graph, _, grads, updates = build(Moments(0.1, **options), shapes, dtype, sparse=sparse)
    feeds = [random_feeds(graph, np.random.default_rng(seed)) for seed in range(3)]
    feeds[1] |= dict.fromkeys(grads[::2])
    assert_matches_evaluator(graph, updates, feeds=feeds, close=same_bits, **schedule)


@pytest.mark.parametrize("dtype", [BFLOAT16, np.dtype(np.float16)], ids=str)
def test_every_code_loads_and_rounds_as_numpy_does(schedule, dtype):
    codes = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        wide = codes.astype(np.float32)
        wide = np.where(np.abs(wide) < 1e-37, 0, wide)  # float32 subnormals may be flushed
        between = np.stack([wide * np.float32(1 + k * 2.0**-12) for k in (0, 1, 2, 3, 16, 17)])
        expected = between.astype(dtype)
    graph = so.Graph()
    narrow, given = graph.zeros(between.shape, dtype), graph.input(between.shape)
    update = graph.update(graph.store_as(narrow, Storage(rounding="nearest")), given)
    runtime = so.Runtime(graph, **schedule)
    runtime.compile(update).execute({given: between})
    same_bits(runtime.read(narrow), expected, "stored")
    (loaded,) = runtime.compile([], [narrow]).execute()
    same_bits(loaded, expected.astype(np.float32), "loaded")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_every_element_moves_at_every_length(backend, dtype):
    shapes = [(size,) for size in (1, 7, 8, 9, 17, 64, 65)]
    graph, weights, grads, updates = build(so.SGD(0.5, momentum=0.5), shapes, dtype, 1)
    runtime = so.Runtime(graph, **backend)
    step = runtime.compile(updates)
    for expected in (0.75, 0.375):
        step.execute({g: np.full(g.shape, 0.5, dtype) for g in grads})
        assert all((runtime.read(w) == expected).all() for w in weights)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("rounding", ["stochastic", "kahan", "master"])
def test_weight_decay_is_not_rounded_away(backend, dtype, rounding):
    opt = so.AdamW(0.01, weight_decay=0.01, rounding=rounding)
    _, (weight,) = train(backend, opt, 4096, dtype, 1, 0, 1000)
    assert weight.mean() == pytest.approx(0.9999**1000, abs=0.004)


def test_nearest_rounding_is_what_it_says(backend):
    _, (weight,) = train(backend, so.SGD(1, rounding="nearest"), 64, "bfloat16", 1, 2**-10, 5)
    assert (weight == 1).all()


def test_noise_differs_by_tensor_step_and_seed_and_repeats(backend):
    def moved(steps, **options):
        _, weights = train(backend, so.SGD(1, **options), 4096, "bfloat16", 1, 2**-9, steps, 2)
        return [(1 - weight) * 2**8 for weight in weights]

    first, second = moved(1)
    assert set(first) == {0, 1}
    assert first.mean() == pytest.approx(0.5, abs=0.03)
    for other in (second, moved(2)[0] - first, moved(1, seed=1)[0], np.roll(first, 1)):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.06
    np.testing.assert_array_equal(moved(1)[0], first)


@pytest.mark.parametrize("rounding", ["kahan", "master"])
def test_a_written_weight_wins_over_its_companion(backend, rounding):
    runtime, _ = train(backend, so.SGD(1, rounding=rounding), 8, "bfloat16", 100, 0.2, 1)
    runtime.write("variable_0", np.full(8, 2**-6))
    graph = runtime.graph
    (seen,) = runtime.compile([], [n for n in graph.nodes.values() if n.op == "refined"]).execute()
    assert (seen == 2**-6).all()


@pytest.mark.parametrize("state_dtype", ["bfloat16", "8bit"])
def test_a_slow_decay_does_not_stall(schedule, state_dtype):
    graph, _, (grad,), updates = build(so.Adam(0, state_dtype=state_dtype), [(8192,)])
    runtime = so.Runtime(graph, **schedule)
    step = runtime.compile(updates)
    runtime.write("variable_0/adam/exp_avg_sq", np.ones(8192))
    for _ in range(1000):
        step.execute({grad: np.zeros(8192, np.float32)})
    assert runtime.read("variable_0/adam/exp_avg_sq").mean() == pytest.approx(0.999**1000, rel=0.05)


@pytest.mark.parametrize("state_dtype", ["bfloat16", "8bit"])
def test_gradients_six_decades_apart_in_one_block(schedule, state_dtype):
    rng = np.random.default_rng(0)
    decade = np.arange(7168) % 7
    grads = (rng.standard_normal((200, 7168)) + 1) * 10.0**-decade
    moves = []
    for kind in ("float32", state_dtype):
        graph, (w,), (g,), updates = build(so.Adam(1e-3, state_dtype=kind), [(7168,)], fill=0)
        runtime = so.Runtime(graph, **schedule)
        step = runtime.compile(updates)
        for grad in grads.astype(np.float32):
            step.execute({g: grad})
        moves.append(runtime.read(w))
    ratio = moves[1] / moves[0]
    assert ratio.min() > 0.25
    assert ratio.max() < 4
    for k in range(7):
        assert ratio[decade == k].mean() == pytest.approx(1, abs=0.1), k


def test_what_must_keep_its_bits_stays_float32():
    opt = so.chain(so.Adagrad(0.1, state_dtype="8bit"), so.EMA())
    graph, *_ = build(opt, [(100, 64)])
    small, *_ = build(so.Adam(state_dtype="8bit"), [(100,)])
    states = [v for g in (graph, small) for v in g.variables.values() if "/" in v.name and v.shape]
    assert len(states) == 4
    assert {v.tensor.storage.name for v in states} == {"float32"}


def test_eight_bit_state_takes_little_over_a_byte():
    graph, *_ = build(so.AdamW(state_dtype="8bit"), [(256, 64)])
    store = so.Runtime(graph, "numpy").store
    moments = [v for v in graph.variables.values() if v.tensor.role.startswith("exp_avg")]
    assert sum(store.read(v).nbytes for v in moments) == 256 * 64 * 2.125


@pytest.mark.parametrize("kind", ["signed", "square"])
def test_codes_are_fixed_points_and_a_small_square_is_never_zero(kind):
    graph, *_ = build(Moments(0.1, state_dtype="8bit"), [(300, 37)])
    variable = graph.lookup(f"variable_0/moments/{'m' if kind == 'signed' else 'v'}")
    rng = np.random.default_rng(0)
    values = rng.standard_normal((300, 37)) * 10.0 ** rng.uniform(-20, 3, (300, 37))
    values = (values if kind == "signed" else abs(values)).astype(np.float32)
    once = decode(variable, encode(variable, values))
    twice = decode(variable, encode(variable, once, noise(1, 2, 3, values.shape)))
    np.testing.assert_allclose(twice, once, 0.13)
    assert kind == "signed" or (once > 0).all()


def test_float64_weights_refuse_narrow_state():
    with pytest.raises(so.GraphError, match=r"state_dtype='8bit'.*variable_0"):
        build(so.Adam(state_dtype="8bit"), [(5,)], "float64")
