"""The addresses of NumPy arrays, read from the fields that NumPy's C API makes public.

Asking each of a thousand arrays for its address and traits takes longer than stepping them.
"""

import ctypes
from collections.abc import Collection, Iterable, Sequence
from operator import attrgetter, is_
from types import SimpleNamespace
from typing import Any

import numpy as np

from symopt.graph.node import DType, Shape
from symopt.graph.tensor import Array

WORD = 8
_MANY = 32  # fewer arrays are asked one by one
_C_CONTIGUOUS, _WRITEABLE = 1, 0x400
# Words from an object's start: its type, then data, nd, dimensions, descr and flags.
_TYPE, _DATA, _NDIM, _LENGTHS, _DTYPE, _FLAGS = (
    object.__basicsize__ // WORD + k for k in (-1, 0, 1, 2, 5, 6)
)

_traits = attrgetter("__class__", "shape", "dtype", "flags.c_contiguous")
_writeable = attrgetter("flags.writeable")
_word_at = ctypes.c_size_t.from_address
# Only `take` is kept, as printing this array would crash.
_ALL_MEMORY = {"version": 3, "data": (WORD, True), "shape": (2**54,), "typestr": "=i8"}
_take = np.asarray(SimpleNamespace(__array_interface__=_ALL_MEMORY)).take


def words_at(addresses: Array, offset: int = 0) -> Array:
    """The word that lies `offset` words past each address."""
    return _take((addresses >> 3) + (offset - 1))


def identities(objects: tuple[object, ...]) -> bytes:
    """The `id` of each, as words."""
    return ctypes.string_at(id(objects) + tuple.__basicsize__, WORD * len(objects))


def addresses_of(arrays: Iterable[Array]) -> list[int]:
    return [_word_at(id(array) + _DATA * WORD).value for array in arrays]


class PlainArrays:
    """A test that values are contiguous NumPy arrays of given shapes and dtypes. None fits None."""

    def __init__(self, wanted: Sequence[tuple[Shape, DType] | None]) -> None:
        self._traits = [each and (np.ndarray, *each, True) for each in wanted]
        known = list(filter(None, wanted))
        self._at_once = len(known) == len(wanted) >= _MANY
        if self._at_once:
            self._ranks = np.array([len(shape) for shape, _ in known])
            self._dtypes = np.array([id(dtype) for _, dtype in known])
            self._lengths = np.array([n for shape, _ in known for n in shape], np.int64)
            self._axes = np.array([k * WORD for shape, _ in known for k in range(len(shape))], int)

    def fits(self, position: int, value: Any) -> bool:
        return type(value) is np.ndarray and _traits(value) == self._traits[position]

    def addresses(self, values: list[Any]) -> list[int] | None:
        """None, if some of them may not fit."""
        if self._at_once:
            return self._read(tuple(values)) if len(values) == len(self._traits) else None
        try:
            return addresses_of(values) if list(map(_traits, values)) == self._traits else None
        except AttributeError:
            return None

    def _read(self, values: tuple[Any, ...]) -> list[int] | None:
        """Each test makes it safe to read what the next one does."""
        arrays = np.frombuffer(identities(values), np.int64)
        fit = (
            (words_at(arrays, _TYPE) == id(np.ndarray)).all()
            and (words_at(arrays, _DTYPE) == self._dtypes).all()
            and (words_at(arrays, _FLAGS) & _C_CONTIGUOUS).all()
            and (words_at(arrays, _NDIM).astype(np.int32) == self._ranks).all()
        )
        if not fit:
            return None
        lengths = words_at(words_at(arrays, _LENGTHS).repeat(self._ranks) + self._axes)
        return words_at(arrays, _DATA).tolist() if (lengths == self._lengths).all() else None


class WriteableArrays:
    """A test that these are still the arrays given, and that NumPy has locked none of them."""

    def __init__(self, arrays: Iterable[Any]) -> None:
        self._arrays = tuple(arrays)
        self._identities = identities(self._arrays)
        self._on_host = [array for array in self._arrays if isinstance(array, np.ndarray)]
        self._places = np.array([id(array) for array in self._on_host], np.int64)

    def are(self, arrays: Collection[Any]) -> bool:
        if len(self._arrays) < _MANY:
            same = len(arrays) == len(self._arrays) and all(map(is_, arrays, self._arrays))
            return same and all(map(_writeable, self._on_host))
        same = identities(tuple(arrays)) == self._identities
        return same and bool((words_at(self._places, _FLAGS) & _WRITEABLE).all())
