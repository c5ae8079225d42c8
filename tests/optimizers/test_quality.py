"""8-bit state against float32 state, on problems and seeds that the coding was not adjusted to.

Never tune the coding on these. If it must change because of one, write a new problem in its place.
`pytest -s` prints the rows of the table in docs/precision.md, and `--effort` adds seeds.
"""

import numpy as np
import pytest

import symopt as so

SHAPE, STEPS, FIRST_SEED = (64, 64), 300, 7001


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def rare_features(rng):
    """Logistic regression on 4,096 words with Zipf's frequencies: most gradients are zero."""
    truth, frequency = normal(rng, 4096), rng.permutation(1 / np.arange(1, 4097))
    words = rng.choice(4096, (STEPS + 32, 64, 8), p=frequency / frequency.sum())
    labels = rng.logistic(size=words.shape[:2]) < truth[words].sum(-1)

    def gradient(w, step):
        errors = 1 / (1 + np.exp(-w.ravel()[words[step]].sum(-1))) - labels[step]
        return np.bincount(words[step].ravel(), errors.repeat(8), 4096) / 64

    def loss(w):
        scores = w.ravel()[words[STEPS:]].sum(-1)
        return np.logaddexp(0, np.where(labels[STEPS:], -scores, scores)).mean()

    return np.zeros(SHAPE), gradient, loss


def heavy_tails(rng):
    """A mean under Student's noise with no variance: one spike often sets the scale of a block."""
    truth, noise = normal(rng, *SHAPE), rng.standard_t(1.5, 4096 * 32)
    starts = rng.integers(0, 4096 * 31, STEPS)
    return (
        np.zeros(SHAPE),
        lambda w, step: w - truth + noise[starts[step] :][:4096].reshape(SHAPE),
        lambda w: np.mean((w - truth) ** 2),
    )


def narrow_valley(rng):
    """A rotated quadratic of condition 1,000 with exact gradients: rounding is the only noise."""
    axes = np.linalg.qr(normal(rng, 64, 64))[0]
    hessian, truth = axes * np.geomspace(1e-3, 1, 64, dtype="f") @ axes.T, normal(rng, *SHAPE)
    return (
        np.zeros(SHAPE),
        lambda w, step: (w - truth) @ hessian,
        lambda w: np.mean((w - truth) @ hessian * (w - truth)),
    )


def matrix_completion(rng):
    """Factors of a noisy matrix, from a start near the saddle at zero and a few entries a step."""
    factor = normal(rng, 64, 8) / 8**0.5
    truth, noise = factor @ factor.T, normal(rng, 32, *SHAPE) * 0.3
    seen = rng.random((37, *SHAPE)) < 0.1

    def gradient(w, step):
        errors = (w @ w.T - truth + noise[step % 32]) * seen[step % 37]
        return (errors + errors.T) @ w

    return normal(rng, *SHAPE) * 0.01, gradient, lambda w: np.mean((w @ w.T - truth) ** 2)


def changing_scale(rng):
    """A layer of tanh units learns from a teacher, and gradients shrink 100-fold midway."""
    teacher, x = normal(rng, *SHAPE) / 8, normal(rng, 1024, 64)
    targets = np.tanh(x @ teacher) + 0.1 * normal(rng, 1024, 64)

    def gradient(w, step):
        rows = slice(step % 64 * 16, step % 64 * 16 + 16)
        y = np.tanh(x[rows] @ w)
        return x[rows].T @ ((y - targets[rows]) * (1 - y * y)) * (1 if step < 100 else 0.01)

    return normal(rng, *SHAPE) / 8, gradient, lambda w: np.mean((np.tanh(x @ w) - targets) ** 2)


RUNS = {
    "rare features, Adam": (rare_features, so.Adam, 0.03, {}),
    "heavy tails, Adam": (heavy_tails, so.Adam, 0.1, {}),
    "heavy tails, Lion": (heavy_tails, so.Lion, 0.02, {}),
    "narrow valley, Adam": (narrow_valley, so.Adam, 0.1, {}),
    "narrow valley, momentum": (narrow_valley, so.SGD, 0.5, {"momentum": 0.9}),
    "matrix completion, Adam": (matrix_completion, so.Adam, 0.01, {}),
    "changing scale, Adam": (changing_scale, so.Adam, 0.01, {"betas": (0.9, 0.95)}),
}


def final_loss(problem, optimizer):
    start, gradient, loss = problem
    weight = start.astype(np.float32)
    stepper = so.bind(optimizer, [weight], device="host")
    for step in range(STEPS):
        stepper.step([gradient(weight, step).astype(np.float32).reshape(SHAPE)])
    assert loss(weight) < 0.9 * loss(start), "the run learned too little to judge by"
    return loss(weight)


@pytest.mark.parametrize("name", RUNS)
def test_8_bit_state_ends_within_the_spread_of_float32(name, effort):
    make_problem, rule, rate, options = RUNS[name]
    losses = []
    for seed in range(FIRST_SEED, FIRST_SEED + 16 * effort):
        problem, lr = make_problem(np.random.default_rng(seed)), so.CosineDecay(rate, STEPS)
        optimizers = (rule(lr, state_dtype=d, seed=seed, **options) for d in ("float32", "8bit"))
        losses.append([final_loss(problem, optimizer) for optimizer in optimizers])
    wide, narrow = np.transpose(losses)
    spread, excess = wide.std(ddof=1) / wide.mean(), narrow / wide - 1
    error = excess.std(ddof=1) / len(excess) ** 0.5
    print(f"\n| {name} | {wide.mean():.3g} | {spread:.1%} | {excess.mean():+.2%} ± {error:.2%} |")
    assert excess.mean() < max(spread, 0.01)
