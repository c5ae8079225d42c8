"""Compares results with an independent reference, relative to how far they moved."""

import ml_dtypes
import numpy as np


def assert_same_change(actual, expected, before=0, what="", *, steps=1, tolerance=None):
    """`actual - before` is `expected - before`, relative to the size of that change.

    Pass a weight's starting value as `before`, and nothing for state or an output. Each may be an
    array, a torch tensor or a number, or a list or dict of arrays or tensors.

    The tolerance is 1e-5, or 1e-12 for float64. Terms cancel by chance, so an element that moved
    less than the median is allowed the median's error. A stored value is rounded in each of
    `steps`, which adds as many spacings of its dtype.
    """
    if isinstance(actual, dict):
        assert actual.keys() == expected.keys(), what
        keys = list(actual)
    elif isinstance(actual, list | tuple) and any(getattr(each, "ndim", 0) for each in actual):
        assert len(actual) == len(expected), what
        keys = range(len(actual))
    else:
        return _assert_same_change(actual, expected, before, what, steps, tolerance)
    for key in keys:
        start = before if np.isscalar(before) else before[key]
        options = {"steps": steps, "tolerance": tolerance}
        assert_same_change(actual[key], expected[key], start, f"{what}[{key!r}]", **options)


def _assert_same_change(actual, expected, before, what, steps, tolerance):
    dtype = _dtype_of(actual)
    actual, expected, before = map(_as_float64, (actual, expected, before))
    assert actual.shape == expected.shape or not expected.ndim, (what, actual.shape, expected.shape)
    if tolerance is None:
        tolerance = 1e-12 if dtype == np.float64 else 1e-5
    with np.errstate(invalid="ignore"):
        change = abs(expected - before)
    moved = change[np.isfinite(change) & (change > 0)]
    allowed = tolerance * np.maximum(change, np.median(moved) if moved.size else 0)
    allowed = allowed + steps * spacing(np.maximum(abs(expected), abs(before)), dtype)
    assert_within(actual, expected, allowed, what)


def spacing(values, dtype):
    """The distance from each value to the next one of `dtype`."""
    info = ml_dtypes.finfo(dtype)
    exponents = np.frexp(np.maximum(abs(values), float(info.smallest_normal)))[1]
    return np.ldexp(float(info.eps), exponents - 1)


def outside(actual, expected, allowed):
    """Which elements are further apart than allowed. Infinities and NaNs must be the same."""
    with np.errstate(invalid="ignore"):
        near = np.isfinite(actual) & np.isfinite(expected) & (abs(actual - expected) <= allowed)
    return ~(near | (actual == expected) | np.isnan(actual) & np.isnan(expected))


def assert_within(actual, expected, allowed, what):
    actual, expected, allowed = np.broadcast_arrays(actual, expected, allowed)
    wrong = np.argwhere(outside(actual, expected, allowed))
    if len(wrong):
        at = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{what}: {len(wrong)} of {actual.size} elements differ. At {at}, {actual[at]} should "
            f"be within {allowed[at]:.2g} of {expected[at]}."
        )


def _dtype_of(value):
    name = str(getattr(value, "dtype", "")).removeprefix("torch.")
    return np.dtype(name if "float" in name else "float64")


def _as_float64(value):
    return np.asarray(value.detach().double() if hasattr(value, "detach") else value, np.float64)
