"""A test that thousands of tensors still have their data where they had it.

Calling `data_ptr` on each would cost as much as a step on small tensors, so the words that decide
its result are read where they lie, all at once.
"""

import ctypes
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from symopt.runtime.addresses import WORD, words_at

_MANY = 16  # fewer tensors are asked one by one


class _Fields(NamedTuple):
    """Offsets in bytes."""

    tensor: int  # in the Python object
    storage: int  # in the C++ tensor
    offset: int  # in the C++ tensor
    data: int  # in the storage; the data's deleter follows, which changes if writing must copy


@functools.cache
def _fields() -> _Fields | None:
    """Found in a tensor whose values are known. None if this torch keeps them in another way."""
    probe = torch.empty(1000, device="cpu")[377:]
    storage = probe.untyped_storage()
    searches = (
        (id(probe), probe._cdata, 4),
        (probe._cdata, storage._cdata, 4),
        (probe._cdata, 377, 22),
        (storage._cdata, storage.data_ptr(), 4),
    )
    found = []
    for base, value, length in searches:
        words = (ctypes.c_uint64 * length).from_address(base)[:]
        if value not in words:
            return None
        found.append(words.index(value) * WORD)
    return _Fields(*found)


class Places:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = list(tensors)
        self._addresses = [tensor.data_ptr() for tensor in tensors]
        self._storages = [tensor.untyped_storage() for tensor in tensors]
        self._readings: list[tuple[np.ndarray, bytes]] = []
        fields = _fields()
        if fields is not None and len(tensors) >= _MANY:
            # Holding a Python tensor keeps alive only the C++ tensor that it has at present,
            # so those are compared first.
            outer = [id(tensor) + fields.tensor for tensor in tensors]
            inner = [t._cdata + field for t in tensors for field in (fields.storage, fields.offset)]
            inner += [s._cdata + fields.data + k for s in self._storages for k in (0, WORD)]
            for addresses in (outer, inner):
                places = np.array(addresses, np.int64)
                self._readings.append((places, words_at(places).tobytes()))

    def hold(self) -> bool:
        if not self._readings:
            return [tensor.data_ptr() for tensor in self._tensors] == self._addresses
        (outer, outer_words), (inner, inner_words) = self._readings
        return words_at(outer).tobytes() == outer_words and words_at(inner).tobytes() == inner_words
