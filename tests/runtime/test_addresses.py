"""Many arrays are checked at once, by reading NumPy's own fields."""

import numpy as np
import pytest

from symopt.runtime.addresses import PlainArrays, WriteableArrays

SHAPES = [(), (3,), (2, 3), (0, 4), (1, 2, 3)] * 8


def arrays():
    return [np.zeros(shape, np.float32) for shape in SHAPES]


@pytest.fixture
def plain():
    return PlainArrays([(shape, np.dtype(np.float32)) for shape in SHAPES])


def test_addresses_are_numpys(plain):
    given = arrays()
    assert plain.addresses(given) == [array.ctypes.data for array in given]


@pytest.mark.parametrize(
    "other",
    [
        None,
        1.5,
        np.zeros((3, 2), np.float32),
        np.zeros((3, 2), np.float32).T,
        np.zeros(6, np.float32),
        np.zeros((2, 3), np.int32),
        np.zeros((2, 3), ">f4"),
        np.ma.zeros((2, 3), np.float32),
    ],
    ids=repr,
)
def test_one_value_that_differs_is_noticed(plain, other):
    given = arrays()
    given[17] = other
    assert plain.addresses(given) is None
    assert not plain.fits(17, other)
    assert plain.fits(12, given[12])


@pytest.mark.parametrize("count", [3, len(SHAPES)])
def test_a_replaced_missing_or_locked_array_is_noticed(count):
    given = arrays()[:count]
    held = WriteableArrays(given)
    assert held.are(list(given))
    assert not held.are(given[:-1])
    assert not held.are([given[0].copy(), *given[1:]])
    given[1].flags.writeable = False
    assert not held.are(given)
