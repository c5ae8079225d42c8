"""Keys for indices that are already on the device."""

import functools
from typing import Any

import numpy as np

from symopt.runtime.backends.opencl.driver import keeping_signal_handlers
from symopt.runtime.keys import HEADER

_PACK = """
const long row = indices[i];
if (i == 0) { keys[0] = count; keys[1] = shift; }
if (row < 0 || row >= rows) atomic_or(fault, 1);
keys[2 + i] = (ulong)row << shift | i
"""


class DeviceSorter:
    """`sorted_keys` for indices that are already on the device. They never leave it."""

    def __init__(self, queue: Any) -> None:
        from pyopencl.tools import ImmediateAllocator, MemoryPool

        self._queue = queue
        self._pool = MemoryPool(ImmediateAllocator(queue))

    def keys(self, indices: Any, rows: int) -> Any:
        """None if an index is out of range."""
        from pyopencl import array

        queue, count = self._queue, indices.size
        pack, sort = _algorithms(queue.context, indices.dtype)
        keys = array.empty(queue, HEADER + count, np.uint64, allocator=self._pool)
        fault = array.zeros(queue, 1, np.int32, allocator=self._pool)
        pack(indices, keys, fault, count, count.bit_length(), rows, queue=queue)
        (keys,), _ = sort(keys, key_bits=max(rows - 1, 1).bit_length(), queue=queue)
        return None if fault.get()[0] else keys


@functools.cache
def _algorithms(context: Any, dtype: Any) -> tuple[Any, Any]:
    from pyopencl.elementwise import ElementwiseKernel
    from pyopencl.tools import dtype_to_ctype

    arguments = "ulong *keys, int *fault, long count, long shift, long rows"
    pack = ElementwiseKernel(context, f"{dtype_to_ctype(dtype)} *indices, {arguments}", _PACK)
    return pack, _radix_sort(context)


@functools.cache
def _radix_sort(context: Any) -> Any:
    from pyopencl.algorithm import RadixSort

    # The sort is stable, so the header stays in front and the positions stay in order.
    row = f"(i < {HEADER} ? 0 : keys[i] >> keys[1])"
    with keeping_signal_handlers():
        return RadixSort(context, "ulong *keys", row, ["keys"], 3, key_dtype=np.uint64)
