"""The narrow formats against their description in docs/precision.md.

Kernels share their codecs with the evaluator, so comparing those two cannot show a fault in one.
"""

import ml_dtypes
import numpy as np
import pytest

import symopt as so
from symopt.graph.coding import decode, encode, noise, stream_of

SHAPE = (1024, 16)  # each row is a group
# Evenly spread in place of random, so that a mean over the rows is the expected value.
EVEN_NOISE = np.broadcast_to(np.arange(1 << 21, 1 << 32, 1 << 22, np.uint32)[:, None], SHAPE)
EIGHT_BIT = {"signed": (8, 127), "square": (16, 255)}  # codes in a fine binade, and in all


@pytest.fixture(scope="module")
def variables():
    graph = so.Graph()
    so.Adam(state_dtype="8bit").make(graph.zeros(SHAPE, name="w"), graph.input(SHAPE), graph)
    moments = {"signed": "w/adam/exp_avg", "square": "w/adam/exp_avg_sq"}
    weights = {dtype: graph.zeros(SHAPE, dtype) for dtype in ("bfloat16", "float16")}
    return weights | {kind: graph.lookup(name) for kind, name in moments.items()}


def rounded(variable, row, random=EVEN_NOISE):
    values = np.broadcast_to(np.float32(row), SHAPE)
    return decode(variable, encode(variable, values, random)).astype(np.float64)


def levels(kind):
    """The magnitudes in a group whose scale is 1, largest first."""
    fine, count = EIGHT_BIT[kind]
    binades = enumerate([fine] * 5 + [4] * 60, 1)
    below = [(1 + k / n) / 2**binade for binade, n in binades for k in reversed(range(n))]
    return np.array([1, *below][:count])


def between_levels(kind, start, share):
    """A group of 1 and fifteen values, each `share` of the way from one level up to the next."""
    high, low = levels(kind)[start:][:15], levels(kind)[start + 1 :][:15]
    return np.r_[1, low], np.r_[1, low + share * (high - low)], np.r_[1, high]


@pytest.mark.parametrize("kind", EIGHT_BIT)
def test_each_8_bit_code_has_its_value(variables, kind):
    codes = np.resize(np.arange(256, dtype=np.uint8), SHAPE).ravel()
    values = decode(variables[kind], np.r_[codes, np.full(SHAPE[0], 127 + 3, np.uint8)])
    rising = 8 * levels(kind)[::-1]
    expected = np.r_[0, rising, 0, -rising] if kind == "signed" else np.r_[rising, np.inf]
    np.testing.assert_array_equal(values.ravel()[:256], expected)


@pytest.mark.parametrize("kind", EIGHT_BIT)
@pytest.mark.parametrize("share", [0, 0.125, 0.45, 0.55, 0.875])
def test_8_bit_state_rounds_to_a_neighbour_in_proportion(variables, kind, share):
    for start in range(0, EIGHT_BIT[kind][1] - 15, 5):
        low, values, high = between_levels(kind, start, share)
        assert (rounded(variables[kind], values, None) == (high if share > 0.5 else low)).all()
        results = rounded(variables[kind], values)
        assert ((results == low) | (results == high)).all()
        excess = ((results == high).mean(axis=0) - share)[1:]
        leans = (kind == "square") & (low[1:] < 1 / 32) & (share > 0)
        assert (abs(excess[~leans]) <= 1 / 1024).all()
        assert ((excess[leans] > 1 / 256) & (excess[leans] < 1 / 16)).all()
        if kind == "signed":
            np.testing.assert_array_equal(rounded(variables[kind], -values), -results)


@pytest.mark.parametrize("bad", [np.inf, np.nan])
@pytest.mark.parametrize(("kind", "kept"), [("signed", 0), ("square", np.inf)])
def test_one_bad_element_spoils_no_neighbour(variables, kind, kept, bad):
    good = levels(kind)[:15] * 2**-20
    assert (rounded(variables[kind], [bad, *good]) == [kept, *good]).all()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("share", [0, 1 / 64, 0.5, 63 / 64])
def test_a_16_bit_weight_rounds_to_a_neighbour_in_proportion(variables, dtype, share):
    # From float16's subnormals to its largest values, and with either sign.
    codes = np.linspace(0x100, 0x7BFE, 16).astype(np.uint16) | np.tile(np.uint16([0, 0x8000]), 8)
    near, far = (each.view(dtype).astype(np.float64) for each in (codes, codes + 1))
    results = rounded(variables[dtype], near + share * (far - near))
    assert ((results == near) | (results == far)).all()
    assert ((results == far).mean(axis=0) == share).all()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_noise_never_makes_a_finite_weight_infinite(variables, dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    assert (rounded(variables[dtype], -largest * (1 + 2**-12)) == -largest).all()
    assert np.isnan(rounded(variables[dtype], np.nan)).all()


def test_a_weight_and_each_of_its_moments_have_unrelated_noise(variables):
    streams = [stream_of(variables[name]) for name in ("bfloat16", "signed", "square")]
    draws = [[noise(5, step, s, (64,)) for step in range(0, 6400, 32)] for s in streams]
    correlations = np.corrcoef(np.reshape(draws, (3, -1))) - np.eye(3)
    assert abs(correlations).max() < 0.04
