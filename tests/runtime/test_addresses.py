"""Many arrays are read at once through the buffer protocol, or in Python without a compiler."""

import ml_dtypes
import numpy as np
import pytest

from symopt.runtime import addresses
from symopt.runtime.addresses import ArrayLayouts

SHAPES = [(), (3,), (2, 3), (0, 4), (1, 2, 3)]


def arrays():
    return [np.zeros(shape, dtype) for dtype in ("f", ml_dtypes.bfloat16) for shape in SHAPES]


@pytest.fixture(params=["C", "Python"])
def layouts(request, monkeypatch):
    if request.param == "Python":
        monkeypatch.setattr(addresses, "_built_reader", lambda: None)
    layouts = ArrayLayouts([*arrays(), None])
    layouts.addresses([])  # the second use is the first in C
    return layouts


def test_addresses_are_numpys(layouts):
    given = arrays()
    found = np.frombuffer(layouts.addresses([*given, None]), np.int64)
    assert found.tolist() == [array.ctypes.data for array in given] + [0]


def test_arrays_like_the_first_need_no_python(monkeypatch):
    layouts = ArrayLayouts(arrays())
    layouts.addresses(arrays())
    monkeypatch.setattr(addresses, "address_of", None)
    assert layouts.addresses(arrays())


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
        np.frombuffer(bytes(24), np.float32).reshape(2, 3),
    ],
    ids=repr,
)
def test_one_value_that_differs_is_noticed(layouts, other):
    given = [*arrays(), None]
    assert layouts.addresses(given[:-1]) is None
    given[2] = other
    assert layouts.addresses(given) is None
