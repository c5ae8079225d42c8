"""Memory that a step writes must be no other operand's."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from symopt.errors import InputError
from symopt.graph.node import Node
from symopt.graph.tensor import Array
from symopt.runtime.addresses import address_of
from symopt.runtime.device_array import AddressedArray
from symopt.runtime.feeds import float_arrays

_FEW = 8  # for which a loop is faster than calls to NumPy


class Spans:
    """The address ranges of the caller's arrays that a step writes."""

    def __init__(self, arrays: Mapping[Node, Any]) -> None:
        found = sorted(
            (
                (*span_of(array), node.index, node, array)
                for node, array in arrays.items()
                if node.size
            )
        )
        self._entries = [each[3:] for each in found]
        self._starts, self._ends = [each[0] for each in found], [each[1] for each in found]
        self._reach = list(accumulate(self._ends, max))
        on_host = bisect_left(self._starts, 0)
        self._host = [np.array(each[on_host:], np.int64) for each in (self._starts, self._reach)]
        for node, array in self._entries:
            if _overlaps_itself(array):
                raise InputError(f"Several elements of {node!r} share one place in memory.")

    def __bool__(self) -> bool:
        return bool(self._entries)

    def may_overlap(self, starts: memoryview | Array, sizes: Array) -> bool:
        """A quick test of many ranges of host memory at once."""
        if len(starts) <= _FEW:
            for start, size in zip(starts.tolist(), sizes.tolist(), strict=True):
                if bisect_left(self._starts, start + size) > bisect_right(self._reach, start):
                    return True
            return False
        first, reach = self._host
        before_end = first.searchsorted(sizes + starts)
        return bool(np.count_nonzero(before_end > reach.searchsorted(starts, "right")))

    def refuse_overlap(self, node: Node, value: Any) -> None:
        for array in float_arrays(value):
            if array.size:
                self._refuse_array(node, array)

    def _refuse_array(self, node: Node, array: Any) -> None:
        start, end = span_of(array)
        for k in range(bisect_right(self._reach, start), bisect_left(self._starts, end)):
            other, written = self._entries[k]
            if other is node or self._ends[k] <= start:
                continue
            on_host = isinstance(array, np.ndarray) and isinstance(written, np.ndarray)
            if not on_host or np.shares_memory(array, written):
                raise InputError(f"{node!r} shares memory with {other!r}, which the step writes.")


def span_of(array: Any) -> tuple[int, int]:
    if isinstance(array, np.ndarray):
        if not array.flags.c_contiguous:
            return byte_bounds(array)
        start = address_of(array)  # in a fraction of the time
        return start, start + array.nbytes
    if isinstance(array, AddressedArray):
        return array.byte_bounds()
    buffer, offset = array.base_data, array.offset
    parent = getattr(buffer, "associated_memobject", None)
    if parent is not None:
        buffer, offset = parent, offset + buffer.offset
    # Each device buffer gets a range of its own, below all host addresses.
    start = -(buffer.int_ptr << 64) + offset
    return start, start + array.nbytes


def _overlaps_itself(array: Any) -> bool:
    if array.flags.c_contiguous:
        return False
    reach = array.dtype.itemsize
    for stride, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if length > 1 and stride < reach:
            return True
        reach += stride * (length - 1)
    return False


def refuse_shared_memory(written: Mapping[Node, Any]) -> None:
    spans = Spans(written)
    for node, array in written.items():
        spans.refuse_overlap(node, array)
